"""Runs a rendered Triton kernel on CPU tensors, passing what the launcher would pass to its cubin."""

import functools
import importlib.util
import math
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from autogemm.runtime import abi
from autogemm.runtime.launchers import _field

# numpy lacks these types. The interpreter holds their bits, truncates into them, and multiplies the bits.
_FOREIGN = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_TORCH = {**_FOREIGN, "fp16": torch.float16, "fp32": torch.float32}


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


def bind(module, problem, knobs, operands):
    """A function that runs the kernel; None where the launcher would decline."""
    plan = abi.make_plan(problem, knobs, operands)
    if any(_field(plan, path) % step for path, step in module.MULTIPLES.items()):
        return None
    per_call = (*operands.tensors.values(), *operands.scalars)
    names = module.gemm.arg_names
    assert all(per_call[names.index(name)].data_ptr() % step == 0 for name, step in module.ALIGNED.items())
    fixed = [_field(plan, module.PARAMETERS[name][1]) for name in names[len(per_call) :]]
    blocks = plan.batch * math.ceil(plan.m / module.TILE[0]) * math.ceil(plan.n / module.TILE[1])
    return functools.partial(_run, module.gemm[(blocks,)], *per_call, *fixed)


def _run(kernel, *arguments):
    patch_tensor = interpreter._patch_lang_tensor

    def patch_index_too(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", _index)

    with (
        mock.patch.object(interpreter, "_convert_float", _convert),
        mock.patch.object(interpreter, "_patch_lang_tensor", patch_index_too),
        mock.patch.object(interpreter.InterpreterBuilder, "create_dot", _dot),
        np.errstate(all="ignore"),
    ):
        kernel(*arguments)
