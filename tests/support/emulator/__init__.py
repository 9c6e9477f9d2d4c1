"""Runs the hopper family's persistent kernels on a CPU: their own source, with each `asm` as a call.

It multiplies bf16, e4m3 and int8, and shows wrong indices, sums and barriers. Stores and MMAs finish at once,
so it misses most races.
"""

import ctypes
import re
import subprocess
from pathlib import Path

import torch

from autogemm import templates
from autogemm.runtime import abi

_HERE = Path(__file__).parent
_ASM = re.compile(r'\basm(?: volatile)?\(((?:\s*"[^"]*")+)(.*?)\);', re.S)
_OPERAND = re.compile(r'"[=+]?[a-z]"\((.*?)\)(?=\s*(?:,\s*"|:|$))', re.S)
_INSTRUCTION = re.compile(r"(?:^|[{;:]\s|@p\s)(?!setp|again)([a-z][\w.:]*)")
_WITHOUT_EFFECT = re.compile(
    r"$|setmaxnreg|griddepcontrol|fence|prefetch|wgmma.(fence|commit)|cp.async.bulk.(prefetch|commit|wait)"
)
_WGMMA = re.compile(r"m64n(\d+)k\d+\.\w+\.(bf16|e4m3|s8)\.\2 .*, p(?:, 1, 1)?(.*);")
_DEFINED = re.findall(r"^inline void (\w+)\(", (_HERE / "instructions.h").read_text(), re.M)
_SHARED = "extern __shared__ __align__(1024) uint8_t memory[];"
_FLAGS = ["-std=c++17", "-O1", "-w", "-Wno-psabi", "-shared", "-fPIC", "-fvisibility=hidden"]
_FLAGS += ["-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]  # the latter would refuse a jump to another stack
_GUARD_BYTES = 4096


def _as_call(found):
    text = "".join(re.findall(r'"([^"]*)"', found[1]))
    operands = ", ".join(_OPERAND.findall(found[2]))
    name = re.sub(r"\W", "_", each[1]) if (each := _INSTRUCTION.search(text)) else ""
    if _WITHOUT_EFFECT.match(name):
        return "void();"
    if shape := _WGMMA.search(text):
        return "ptx::wgmma<{}, ptx::{}{}>(d, left, right, accumulate);".format(*shape.groups())
    if name.startswith("stmatrix"):
        return f"ptx::stmatrix<{int('_trans' in name)}>({operands});"
    known = next((each for each in _DEFINED if f"{name}_".startswith(f"{each}_")), None)
    return f"ptx::{known}({operands});" if known else f'ptx::missing("{name}");'


def _translated(text):
    own = "uint8_t* memory = emulator::shared + emulator::self->rank * emulator::SHARED_BYTES;"
    return _ASM.sub(_as_call, text).replace(_SHARED, own)


def build(source, folder):
    for name, text in templates.own_headers(source.preamble).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(_translated(text))
    stem = folder / source.symbol
    stem.with_suffix(".cpp").write_text(source.preamble + _translated(source.text))
    paths = f"-I{folder}", f"-I{_HERE}", "-include", "instructions.h", f"{stem}.cpp", f"-o{stem}.so"
    subprocess.run(["g++", *_FLAGS, *paths], check=True)
    library = ctypes.CDLL(f"{stem}.so")
    return [library[f"{source.symbol}_{step}"] for step in ("prepare", "run")]


def bind(kernel, problem, knobs, operands):
    """A function that runs what `build` gave; None where the kernel declines."""
    (prepare, launch), plan = kernel, ctypes.pointer(abi.make_plan(problem, knobs, operands.placement()))
    pack, given = abi.call_packer(problem.signature), (*operands.addresses, *operands.scalars)
    if status := prepare(plan, pack(0, 0, *given)):
        assert status == abi.UNSUPPORTED
        return None
    size = plan.contents.workspace_bytes
    guarded = torch.empty(size + _GUARD_BYTES, dtype=torch.uint8)

    def run():
        assert launch(plan, pack(0, guarded.fill_(0xFF).data_ptr(), *given)) == 0
        assert guarded[size:].min() == 0xFF, "it wrote past its workspace"

    return run
