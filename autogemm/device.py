"""The path by which families of other packages import these."""

from autogemm.hardware.device import Device

__all__ = ["Device"]
