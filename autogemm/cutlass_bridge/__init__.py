"""All that knows cutlass_library: where it is, how to run it, and what it generates."""

from autogemm.cutlass_bridge.catalog import Operation, mainloops, survey
from autogemm.cutlass_bridge.installation import Installation, locate
from autogemm.cutlass_bridge.process import GeneratorError

__all__ = ["GeneratorError", "Installation", "Operation", "locate", "mainloops", "survey"]
