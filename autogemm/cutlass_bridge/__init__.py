"""All that knows cutlass_library: where it is, how to run it, and what it generates."""

from autogemm.cutlass_bridge.catalog import GeneratorError, Operation, mainloops, survey
from autogemm.cutlass_bridge.installation import Installation, locate
from autogemm.cutlass_bridge.repository import Repository, is_url

__all__ = [
    "GeneratorError",
    "Installation",
    "Operation",
    "Repository",
    "is_url",
    "locate",
    "mainloops",
    "survey",
]
