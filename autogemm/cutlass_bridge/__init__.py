"""All that knows cutlass_library: where it is, how to run it, and what it generates."""

from autogemm.cutlass_bridge.catalog import GeneratorError, Operation, mainloops, survey
from autogemm.cutlass_bridge.installation import Installation, locate

__all__ = ["GeneratorError", "Installation", "Operation", "locate", "mainloops", "survey"]
