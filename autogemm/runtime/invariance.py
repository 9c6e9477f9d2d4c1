"""The errors of batch-invariant mode, in which nothing may fall back to torch."""

import torch

from autogemm import families, settings
from autogemm.device import Device
from autogemm.errors import NotTunedError
from autogemm.problem import Problem


def broken(cause: str, remedy: str) -> NotTunedError:
    return NotTunedError(
        f"batch invariance cannot be kept: {cause}; {remedy}, or unset AUTOGEMM_BATCH_INVARIANT"
    )


def forbid_torch(operand: object, cause: str, remedy: str) -> None:
    """Where torch is about to multiply `operand`. A CPU has no such promise, and a fake tensor no bits."""
    is_promised = settings.batch_invariant() and isinstance(operand, torch.Tensor) and operand.is_cuda
    if is_promised and not torch._subclasses.fake_tensor.is_fake(operand):
        raise broken(cause, remedy)


def untuned(problem: Problem, device: Device) -> NotTunedError:
    serving = families.select(device_kind=device.kind).values()
    if not any(family.offers(problem, device) for family in serving):
        return broken(
            f"no family that is allowed has a kernel for {problem} on {device.name}",
            "see AUTOGEMM_FAMILIES and `autogemm env`",
        )
    remedy = (
        "run `autogemm tune` with the same setting, "
        "or make the call once where it may tune and no graph is captured"
    )
    return broken(f"{problem} has no tuned kernel", remedy)
