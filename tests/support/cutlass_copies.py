"""Copies of the installed CUTLASS with faults planted in them, and real wheels of other versions."""

import os
import shutil
from pathlib import Path

import pytest

from autogemm import Problem
from autogemm.cutlass_bridge import locate
from autogemm.errors import InputError
from autogemm.upgrade import sides

EVERY_LEAF = "s0 * acc * one0 + s1 * full1 + full2_fp32 * col3 + gelu(row4)"
# The family's tests and those of check-upgrade both take its best kernel for sm_90a, so they share a build.
BUILT_ONCE = Problem(16, 4096, 1024, epilogue=EVERY_LEAF)


def planted_copy(folder, *edits, generator="python/cutlass_library"):
    """A checkout. Each edit is a file's path below the generator or the headers, a text, and its stand-in."""
    original = locate()
    (folder / generator).mkdir(parents=True)
    for module in original.generator.glob("*.py"):
        shutil.copy(module, folder / generator)
    if all(name.endswith(".py") for name, _, _ in edits):
        (folder / "include").symlink_to(original.include)
    else:
        shutil.copytree(original.include, folder / "include")
    for name, before, after in edits:
        file = folder / (generator if name.endswith(".py") else "include") / name
        text = file.read_text()
        assert before in text, f"this CUTLASS has no {before!r} in {name}"
        file.write_text(text.replace(before, after))
    return folder


def relabelled_copy(folder, minor):
    """The installed generator, under another version. It has no other header, so it builds nothing."""
    planted_copy(folder)
    (folder / "include").unlink()
    (folder / "include/cutlass").mkdir(parents=True)
    numbers = {"MAJOR": 4, "MINOR": minor, "PATCH": 0}
    lines = [f"#define CUTLASS_{name} {number}\n" for name, number in numbers.items()]
    (folder / "include/cutlass/version.h").write_text("".join(lines))
    return folder


def release(version):
    """A wheel from the folder CUTLASS_WHEELS, or else the version itself, if pip can download it."""
    if folder := os.environ.get("CUTLASS_WHEELS"):
        (wheel,) = Path(folder).glob(f"nvidia_cutlass-{version}.*.whl")
        return wheel
    try:
        sides.resolve(version)
    except InputError as error:
        pytest.skip(f"{error}, through CUTLASS_WHEELS")
    return version
