import ctypes
import errno
import os
import shutil
import signal
import subprocess
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import children
import pytest
from fake_cuda import fake_nvcc

from autogemm import cache, templates
from autogemm.cache import binaries
from autogemm.cache.binaries import Binary
from autogemm.compiler import diagnostics
from autogemm.compiler.admission import Admission
from autogemm.compiler.backends import TRITON_CONTROL
from autogemm.compiler.builder import Builder
from autogemm.compiler.processes import Child, execute
from autogemm.device import CPU, REFERENCE
from autogemm.errors import CacheError, ToolchainError
from autogemm.kernel import BuildCost, Source

pytestmark = pytest.mark.usefixtures("empty_cache")

BUILD = """
from autogemm.compiler.builder import Builder
from autogemm.device import CPU
from autogemm.kernel import Source
with Builder(CPU) as builder:
    print(builder.submit([Source("one", "int one() { return 1; }")])[0].result().file)
"""
BATCHED = BuildCost(seconds=60, seconds_each=1)


def source(number, body=None, **fields):
    exported = 'extern "C" __attribute__((visibility("default")))'
    text = f"{exported} int kernel_{number}() {{ return {body or number}; }}"
    return Source(f"kernel_{number}", text, **fields)


def build(*sources):
    with Builder(CPU) as builder:
        return [job.result() for job in builder.submit(sources)]


def value_of(binary):
    return ctypes.CDLL(binary.path)[binary.symbol]()


def test_sixteen_processes_make_one_build(watched_nvcc):
    watched_nvcc.before_each("sleep 2")
    files = {children.output_of(process) for process in [children.start(BUILD) for _ in range(16)]}
    assert (len(files), watched_nvcc.builds) == (1, 1)


def test_a_bad_kernel_spoils_no_other_in_its_file_and_is_remembered(watched_nvcc):
    sources = [source(1, cost=BATCHED), source(2, "undefined_name", cost=BATCHED), source(3, cost=BATCHED)]
    first, bad, third = outcomes = build(*sources)
    assert (value_of(first), value_of(third), first.file) == (1, 3, third.file)
    assert bad.cause == "compile" and "undefined_name" in bad.detail
    builds = watched_nvcc.builds
    assert build(*sources) == outcomes
    assert watched_nvcc.builds == builds


def test_ptxas_blames_the_kernel_for_its_registers_and_the_machine_for_memory():
    registers = "ptxas fatal   : (C7602) Insufficient registers (168) to compile instruction in function gemm"
    assert diagnostics.first_error(f"ptxas info    : 0 bytes gmem\n{registers}\n") == registers
    assert not diagnostics.was_starved(registers, 255)
    assert diagnostics.was_starved("ptxas fatal   : Memory allocation failure", 255)


@pytest.mark.parametrize("damaged", ["library", "entry"])
def test_a_truncated_file_is_rebuilt(damaged, watched_nvcc):
    (binary,) = build(source(4))
    path = binary.path if damaged == "library" else binaries.entry_path(binary.key)
    path.write_bytes(path.read_bytes()[:50])
    assert value_of(*build(source(4))) == 4
    assert watched_nvcc.builds == 2


def test_an_entry_cannot_name_a_file_outside_the_cache(tmp_path):
    outside = tmp_path / f"{binaries.checksum(b'code')}.so"
    outside.write_bytes(b"code")
    binaries.save("key", Binary("key", f"../../{outside.name}", "symbol"))
    assert binaries.load("key") is None


def test_a_build_that_is_killed_for_memory_is_retried_in_smaller_files(watched_nvcc):
    watched_nvcc.before_each('[ "$build" = 1 ] && kill -KILL $$')
    first, second = build(source(5, cost=BATCHED), source(6, cost=BATCHED))
    assert (value_of(first), value_of(second)) == (5, 6)
    assert first.file != second.file


def test_running_out_of_memory_halves_the_jobs():
    admission = Admission(jobs=8, gigabytes=10)
    assert (admission.capacity(1), admission.capacity(4), admission.capacity(40)) == (8, 2, 1)
    with admission.take(1), admission.take(1), admission.take(1), admission.take(1):
        admission.shrink()
    assert admission.capacity(1) == 2


@pytest.mark.parametrize(
    "fault",
    [
        "kill -KILL $$",
        "echo 'kernels.cu(9): catastrophic error: out of memory'; exit 1",
        "echo 'kernels.cu:1:1: fatal error: error writing to x.ii: No space left on device'; exit 1",
        '[ "$build" = 1 ] && exit 139',
    ],
)
def test_a_passing_failure_is_never_stored(fault, watched_nvcc):
    watched_nvcc.before_each(fault)
    (failure,) = build(source(7))
    assert failure.is_transient
    assert not list(binaries.folder().glob("*.json"))


@pytest.mark.parametrize(
    "complaint",
    [
        "nvcc fatal   : Failed to preprocess host compiler properties.",
        "host_config.h:143:2: error: #error -- unsupported GNU version!",
        "cuda_fp16.h:4492:10: fatal error: nv/target: No such file or directory",
        "/usr/include/bits/floatn.h(86): error: invalid combination of type specifiers",
        "kernel_7.cu(1): error: of a kind that nobody has seen",
        "Segmentation fault",
    ],
)
def test_a_toolchain_that_builds_nothing_is_named_and_never_stored(complaint, watched_nvcc):
    watched_nvcc.before_each(f"echo '{complaint}'; exit 1")
    with pytest.raises(ToolchainError) as raised:
        build(source(7, cost=BATCHED), source(8, cost=BATCHED))
    assert complaint in str(raised.value)
    assert not list(binaries.folder().glob("*.json"))


@pytest.mark.parametrize("place", ["preamble", "text"])
def test_a_broken_include_path_is_forgotten_once_it_is_mended(place, tmp_path, monkeypatch):
    (tmp_path / "deque").write_text("#error not the real one")
    kernel = replace(source(9), **{place: "#include <deque>\n" + getattr(source(9), place)})
    with monkeypatch.context() as patch, pytest.raises(ToolchainError, match=r"real one; try without CPATH"):
        patch.setenv("CPATH", str(tmp_path))
        build(kernel)
    assert value_of(*build(kernel)) == 9


def test_a_failure_stored_without_a_control_is_retried(caplog):
    with Builder(CPU) as builder:
        entry = binaries.entry_path(builder.key(source(10)))
    with cache.writing(entry):
        entry.write_text('{"format": 1, "failure": {"cause": "compile", "detail": "math.h: No such file"}}')
    assert value_of(*build(source(10))) == 10
    assert not caplog.text


def test_triton_is_blamed_for_a_kernel_only_when_it_builds_another(tmp_path, monkeypatch):
    bad = replace(TRITON_CONTROL, text=TRITON_CONTROL.text.replace("out, 1", "out, undefined_name"))
    (tmp_path / "triton.py").write_text("raise SystemExit('rejected: everything')")
    with monkeypatch.context() as patch, Builder(REFERENCE["sm_90a"]) as builder:
        patch.setenv("PYTHONPATH", str(tmp_path))
        assert isinstance(builder.submit([bad])[0].exception(), ToolchainError)
    with Builder(REFERENCE["sm_90a"]) as builder:
        failure = builder.submit([bad])[0].result()
        assert (
            failure.detail.startswith("NameError('undefined_name")
            and binaries.load(builder.key(bad)) == failure
        )


@pytest.mark.parametrize(
    ("owner", "name", "expected"),
    [
        (templates, "own_headers", ToolchainError),
        (subprocess, "Popen", ToolchainError),
        (Path, "write_text", CacheError),
        (os, "fsync", CacheError),
    ],
)
def test_the_errors_of_the_system_come_out_as_ours(owner, name, expected, monkeypatch):
    monkeypatch.setattr(owner, name, Mock(side_effect=OSError(errno.EIO, "Input/output error")))
    with pytest.raises(expected, match="Input/output error"):
        build(source(11))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_build_leaves_no_orphan_and_no_lock(number, watched_nvcc, tmp_path):
    watched_nvcc.before_each(f'[ "$build" = 1 ] && {{ sleep 600 & touch "{tmp_path}/sleeps"; wait; }}')
    process = children.start(BUILD)
    children.wait_until((tmp_path / "sleeps").exists)
    children.stop_leaving_no_orphans(process, number)
    assert children.output_of(children.start(BUILD)).endswith(".so")


def test_a_command_gives_all_that_it_printed_or_is_killed_in_time():
    assert execute(["sh", "-c", "echo out; echo err >&2; exit 3"]) == (3, "out\nerr\n")
    assert execute(["sleep", "600"], seconds=0.1) == (-signal.SIGKILL, "no answer in 0.1 s")


def test_whatever_could_change_a_binary_changes_its_key(tmp_path, monkeypatch):
    def key(source, arch="sm_90a"):
        with Builder(REFERENCE[arch]) as builder:
            return builder.key(source)

    monkeypatch.setattr(templates, "INCLUDE", tmp_path)
    (tmp_path / "autogemm_outer.h").write_text('#include "autogemm_inner.h"')
    (tmp_path / "autogemm_inner.h").write_text("// 1")
    (tmp_path / "tree/deep").mkdir(parents=True)
    (tmp_path / "tree/deep/header.h").write_text("// 1")
    base = source(1, preamble='#include "autogemm_outer.h"\n', include_dirs=(tmp_path / "tree",))
    assert key(replace(base, include_dirs=(shutil.copytree(tmp_path / "tree", tmp_path / "moved"),))) == key(
        base
    )

    keys = [key(base), key(base, "sm_80"), key(replace(base, flags=("-DX",))), key(replace(base, text=""))]
    for change in (
        lambda: (tmp_path / "autogemm_inner.h").write_text("// 2"),
        lambda: (tmp_path / "tree/deep/header.h").write_text("// 2"),
        lambda: monkeypatch.setenv("NVCC_APPEND_FLAGS", "--use_fast_math"),
        lambda: monkeypatch.setenv("AUTOGEMM_NVCC", str(fake_nvcc(tmp_path, "99.0.1"))),
    ):
        change()
        keys.append(key(base))
    assert len(set(keys)) == len(keys)


@pytest.mark.timeout(30)
def test_a_child_is_killed_though_ctrl_c_has_left_popens_lock_held():
    child = Child(["sleep", "600"])
    with child.process._waitpid_lock:
        child.kill()
    assert child.process.poll() == -signal.SIGKILL


def test_a_stack_frame_is_read_where_nothing_spills():
    log = """Compiling entry function 'one' for 'sm_90a'
    352 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
    Used 168 registers, 16 bytes smem"""
    assert diagnostics.resources(log, "one") == binaries.Resources(168, 0, 16, stack_bytes=352)
