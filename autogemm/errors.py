"""Every error that autogemm raises on purpose. A message is one line: the cause, then the fix."""


class AutogemmError(RuntimeError):
    """The base of all errors below."""


class InputError(AutogemmError, ValueError):
    """A shape, dtype, flag, setting or file that cannot be used."""


class ToolchainError(AutogemmError):
    """A GPU, nvcc, Triton or CUTLASS is missing or broken."""


class CacheError(AutogemmError):
    """The cache cannot be trusted, read or written."""


class ClusterError(AutogemmError):
    """A Ray cluster cannot be reached, or has no node left for the work."""


class CardLostError(ClusterError):
    """One GPU of a cluster can time no more. Another of its model can take up its work."""


class NotTunedError(AutogemmError):
    """AUTOGEMM_MODE forbids the tuning that a call would need, or batch invariance the use of torch."""


class LaunchError(AutogemmError):
    """A built kernel could not be launched."""


class LoadError(LaunchError):
    """This machine cannot load a built kernel: its driver or C library is too old, or the file is damaged."""


class MissingBinaryError(LoadError):
    """The cache lacks a kernel's binary, as it does for a bundle's runners-up."""


class UnsupportedError(LaunchError):
    """A kernel declines these sizes or strides. Nothing has run."""
