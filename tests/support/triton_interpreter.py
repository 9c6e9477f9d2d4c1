"""Runs a rendered Triton kernel on CPU tensors, passing what the launcher would pass to its cubin."""

import importlib.util
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language import core
from triton.runtime import interpreter

from autogemm.compiler import triton_aot
from autogemm.errors import UnsupportedError
from autogemm.runtime import abi, cubins

# numpy lacks these types. The interpreter holds their bits, truncates into them, and multiplies the bits.
_FOREIGN = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_TORCH = {**_FOREIGN, "fp16": torch.float16, "fp32": torch.float32, "i32": torch.int32}
_GUARD_BYTES = 4096
_BINARY_OP = interpreter.InterpreterBuilder.binary_op
_OPTIONS = interpreter.InterpreterOptions(sanitize_overflow=False)  # or it computes checks, and drops them


def _convert(data, source, target, rounding=None):
    raw = torch.from_numpy(np.array(data).reshape(-1).view(np.uint8))
    converted = raw.view(_TORCH[source.name]).to(_TORCH[target.name])
    return converted.view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}").reshape(data.shape)


def _dot(builder, a, b, acc, precision, _imprecise_steps):
    def widened(x):
        if x.dtype.scalar.name in _FOREIGN:
            return _convert(x.data, x.dtype.scalar, tl.float32).view(np.float32)
        if x.data.dtype == np.float32 and precision.name == "TF32":  # as tensor cores do
            return (x.data.view(np.int32) & -0x2000).view(np.float32)
        return x.data.astype(acc.data.dtype)

    return interpreter.TensorHandle(widened(a) @ widened(b) + acc.data, acc.dtype.scalar)


def _binary_op(builder, left, right, op):
    if left.dtype.scalar != tl.bfloat16:  # it gives a comparison the type of its operands
        result = _BINARY_OP(builder, left, right, op)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result
    wide = op(*(_convert(x.data, tl.bfloat16, tl.float32).view(np.float32) for x in (left, right)))
    return interpreter.TensorHandle(_convert(wide, tl.float32, tl.bfloat16), tl.bfloat16)


def _scan(scan, tensors):
    """Of one vector, in steps that double. Triton's own calls the function for each element."""
    (x,) = tensors
    data, step = x.handle.data.copy(), 1
    assert data.ndim == 1
    while step < len(data):
        before, own = (scan.to_tensor(each, x.dtype) for each in (np.roll(data, step), data))
        data[step:] = scan.combine_fn.fn(before, own).handle.data[step:]
        step *= 2
    return [scan.to_tensor(data, x.dtype)]


def _call(function, *arguments, **options):
    """Triton's library functions, such as `tl.sum`, were defined before the interpreter was turned on."""
    return function.fn(*arguments, **options)


def _index(tensor):
    """Triton's own calls int() on an array of one element, which numpy 2.4 refuses."""
    return int(tensor.handle.data.item())


def load(source, folder):
    path = folder / f"{source.symbol}.py"
    path.write_text(source.text)
    spec = importlib.util.spec_from_file_location(source.symbol, path)
    module = importlib.util.module_from_spec(spec)
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = True
        spec.loader.exec_module(module)
    return module


def bind(module, problem, knobs, operands, sm_count=3):
    """A function that runs the kernels; None where the launcher would decline."""
    plan, spec = abi.make_plan(problem, knobs, operands.placement()), triton_aot.description(module)
    try:
        grids, size = cubins.schedule(spec, plan, problem.signature, sm_count)
    except UnsupportedError:
        return None
    per_call, names = [*operands.tensors.values(), *operands.scalars], module.gemm.arg_names
    guarded = torch.empty(size + _GUARD_BYTES, dtype=torch.uint8)
    if "workspace" in names:
        per_call.append(guarded.view(_TORCH[module.PARAMETERS["workspace"][0][1:]]))
    assert all(per_call[names.index(name)].data_ptr() % step == 0 for name, step in module.ALIGNED.items())
    fixed = cubins.fields(plan, spec["parameters"][len(per_call) :])

    def run():
        guarded.fill_(0xFF)
        for name, grid in grids.items():
            _run(getattr(module, name)[grid], *per_call, *fixed)
        assert guarded[size:].min() == 0xFF, "it wrote past its workspace"

    return run


def _run(kernel, *arguments):
    """Puts the interpreter's builtins in place once. Triton would do so again at each call of a function.

    It patches the modules that a function's globals name: here `tl`, and `core`, which `tl.cumsum` calls.
    """
    scope = interpreter._patch_lang(_run)
    scope.set_attr(core.tensor, "__index__", _index)
    try:
        with (
            mock.patch.object(interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope()),
            mock.patch.object(interpreter.interpreter_builder, "options", _OPTIONS),
            mock.patch.object(interpreter, "_convert_float", _convert),
            mock.patch.object(interpreter.InterpreterBuilder, "create_dot", _dot),
            mock.patch.object(interpreter.InterpreterBuilder, "binary_op", _binary_op),
            mock.patch.object(interpreter.ScanOps, "generic_scan", _scan),
            mock.patch.object(triton.JITFunction, "__call__", _call),
            np.errstate(all="ignore"),
        ):
            kernel(*arguments)
    finally:
        scope.restore()
