"""A built kernel, bound to one set of sizes and strides."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from autogemm import cache, families
from autogemm.cache import binaries
from autogemm.cache.binaries import Binary
from autogemm.cache.results import Trial
from autogemm.device import driver, gpus
from autogemm.errors import LaunchError, LoadError, MissingBinaryError, UnsupportedError
from autogemm.kernel import ABI_VERSION, Candidate, Knobs
from autogemm.problem import Problem
from autogemm.runtime import abi, cubins, host
from autogemm.runtime.operands import Placement

# Takes the addresses of the slots, and the scalars. Their device must be the current one.
Launch = Callable[[Sequence[int], Sequence[float]], None]

# cudaErrorInsufficientDriver, CallRequiresNewerDriver, UnsupportedPtxVersion, SystemDriverMismatch and
# CompatNotSupportedOnDevice.
_DRIVER_TOO_OLD = (35, 36, 222, 803, 804)


def bind(trial: Trial, problem: Problem, placement: Placement) -> Launch:
    """Raises UnsupportedError where the kernel declines, and LoadError where it is not to be had here."""
    if trial.binary is None:
        return _bind_ready(trial.candidate, problem, placement)
    key, binders = (trial.binary, trial.candidate.knobs), placement.binders
    if (binder := binders.get(key)) is None:
        binder = binders[key] = _binder(_stored(trial.binary), problem, trial.candidate.knobs, placement)
    return binder(problem)


@functools.cache
def _stored(key: str) -> Binary:
    if not isinstance(binary := binaries.load(key), Binary):
        raise MissingBinaryError("a kernel has left the cache")
    return binary


forget = _stored.cache_clear


def bind_binary(binary: Binary, problem: Problem, knobs: Knobs, placement: Placement) -> Launch:
    return _binder(binary, problem, knobs, placement)(problem)


def _binder(
    binary: Binary, problem: Problem, knobs: Knobs, placement: Placement
) -> Callable[[Problem], Launch]:
    """Binds at any M, K and batch. It works out the rest once, since each step may bring new sizes."""
    if binary.abi > ABI_VERSION:
        raise LoadError(f"a kernel has version {binary.abi} of the C interface; upgrade autogemm")
    model = abi.make_plan(problem, knobs, placement, binary.abi)
    is_library = binary.file.endswith(".so")
    bind_plan = (
        _library_binder(binary, placement)
        if is_library
        else functools.partial(_bind_cubin, binary, placement)
    )

    def binder(problem: Problem) -> Launch:
        plan = abi.Plan.from_buffer_copy(model)
        plan.m, plan.k, plan.batch = problem.m, problem.k, problem.batch
        return bind_plan(plan)

    return binder


def _bind_ready(candidate: Candidate, problem: Problem, placement: Placement) -> Launch:
    family = families.registry().get(candidate.kernel.family)
    if not isinstance(family, families.LibraryFamily):
        raise LoadError(f"the {candidate.kernel.family} family is not installed")
    if placement.device.type == "cuda":
        driver.use_device(placement.device.index)
    return bind_launcher(family.launcher(candidate, problem, placement.matrices_of(problem)), placement)


def bind_launcher(launcher: families.Launcher, placement: Placement) -> Launch:
    index, size = placement.device.index, launcher.workspace_bytes

    def launch(pointers: Sequence[int], scalars: Sequence[float]) -> None:
        workspace = _workspace(size, index) if size else None
        stream = 0
        if index is not None:
            driver.use_device(index)  # a library may need the context, and this may be a new thread
            stream = host.current_stream(index)
        launcher.run(stream, 0 if workspace is None else workspace.data_ptr(), pointers, scalars)

    return launch


def _workspace(size: int, device_index: int | None) -> torch.Tensor:
    """torch's allocator orders reuse by stream, so no two calls in flight share one."""
    return (host.empty_cpu if device_index is None else host.empty_cuda)((size,), (1,), torch.uint8)


def _require_private(path: Path) -> None:
    for part in (path.parent, path):
        cache.require_private(part)


@functools.cache
def _entry_points(file: str, symbol: str) -> list[Callable[..., int]]:
    """A file is named by its checksum, so one that is loaded serves whichever cache has it."""
    path = binaries.folder() / file
    try:
        _require_private(path)
        library = ctypes.CDLL(str(path))
        return [library[f"{symbol}_{step}"] for step in ("prepare", "run")]
    except (OSError, AttributeError) as error:
        cause = str(error).replace(str(path), "a kernel")  # the same for all, so that it is said once
        raise LoadError(f"{cause}; `autogemm env` checks this machine") from None


def _library_binder(binary: Binary, placement: Placement) -> Callable[[abi.Plan], Launch]:
    (prepare, run), signature = _entry_points(binary.file, binary.symbol), placement.signature
    pack, index = abi.call_packer(signature), placement.device.index
    rehearsal = pack(0, 0, *placement.addresses, *[1.0] * signature.expression.scalar_count)
    current_stream = host.current_stream if index is not None else lambda _: 0

    def bind_plan(plan: abi.Plan) -> Launch:
        if status := prepare(reference := ctypes.byref(plan), rehearsal):
            raise _error(status)
        size = plan.workspace_bytes

        def launch(pointers: Sequence[int], scalars: Sequence[float]) -> None:
            workspace = _workspace(size, index) if size else None
            address = 0 if workspace is None else workspace.data_ptr()
            if status := run(reference, pack(current_stream(index), address, *pointers, *scalars)):
                raise _error(status)

        return launch

    return bind_plan


def _error(status: int) -> LaunchError:
    if status == abi.UNSUPPORTED:
        return UnsupportedError("the kernel does not take these sizes or strides")
    if status == abi.WRONG_VERSION:
        return LaunchError("the kernel was built for another version of autogemm.h")
    if status in _DRIVER_TOO_OLD:
        return LoadError(f"the driver is too old for this kernel (CUDA error {status}); see `autogemm env`")
    return LaunchError(
        f"the kernel failed to launch: {driver.error_name(status) if status > 0 else 'no cause given'}"
    )


@functools.cache
def _function(file: str, offset: int, name: str, shared_bytes: int, _device_index: int) -> ctypes.c_void_p:
    _require_private(path := binaries.folder() / file)
    try:
        function = driver.load(path.read_bytes()[offset:], name)
    except LaunchError as error:
        raise LoadError(f"{error}; `autogemm env` checks this machine") from None
    try:
        driver.call("cuFuncSetAttribute", function, driver.MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
    except LaunchError:
        raise UnsupportedError(f"the kernel needs {shared_bytes} bytes of shared memory") from None
    return function


def _bind_cubin(binary: Binary, placement: Placement, plan: abi.Plan) -> Launch:
    """The parameters are the call's tensors, its scalars and any workspace, then fields of the plan."""
    spec = {"function": binary.symbol, **binary.launch}
    index = placement.device.index or 0
    grids, size = cubins.schedule(spec, plan, placement.signature, gpus()[index].sm_count)
    driver.use_device(index)
    launches = []
    for name, grid in grids.items():
        kernel = spec.get("helpers", {}).get(name, spec)
        shared = kernel["shared_bytes"]
        function = _function(binary.file, kernel.get("offset", 0), kernel["function"], shared, index)
        launches.append((function, *grid, 1, kernel["threads"], 1, 1, shared))

    # One 8-byte slot a parameter; a narrower one reads the low bytes.
    per_call = struct.Struct(
        f"={len(placement.matrices)}Q" + "f4x" * placement.signature.expression.scalar_count
    )
    given = per_call.size // 8
    values = [
        *[0] * given,
        *cubins.fields(plan, spec["parameters"][given:]),
        *[0] * spec["hidden_parameters"],
    ]
    slots, filling = (ctypes.c_int64 * len(values))(*values), threading.Lock()
    table = (ctypes.c_void_p * len(values))(
        *range(ctypes.addressof(slots), ctypes.addressof(slots) + 8 * len(values), 8)
    )

    def launch(pointers: Sequence[int], scalars: Sequence[float]) -> None:
        workspace = _workspace(size, placement.device.index) if size else None
        stream = ctypes.c_void_p(host.current_stream(index))
        with filling:
            per_call.pack_into(slots, 0, *pointers, *scalars)
            if workspace is not None:
                slots[given] = workspace.data_ptr()
            for each in launches:
                driver.launch(index, *each, stream, table, None)

    return launch
