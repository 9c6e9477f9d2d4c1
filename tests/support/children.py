"""Helpers for tests that start real processes."""

import contextlib
import os
import subprocess
import sys
import time

import psutil

from autogemm.compiler import nvcc

# A shell's background jobs ignore it.
HEED_CTRL_C = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"


def start(code, *args, prefix=(), **environment):
    return subprocess.Popen(
        [*prefix, sys.executable, "-c", f"{HEED_CTRL_C}\n{code}", *map(str, args)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env={**os.environ, **environment},
    )


def output_of(process):
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    return out.strip()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def stop_leaving_no_orphans(process, number):
    descendants = psutil.Process(process.pid).children(recursive=True)
    assert descendants
    try:
        process.send_signal(number)
        process.communicate(timeout=20)
        wait_until(lambda: not any(map(is_running, descendants)), 20)
    finally:
        for survivor in filter(is_running, descendants):
            survivor.kill()
        process.kill()


class WatchedNvcc:
    """The real nvcc, behind a script that counts builds and can run a line of shell before each."""

    def __init__(self, folder):
        self.path, self._log, self._hook = folder / "nvcc", folder / "builds", folder / "hook"
        self._log.touch()
        self.before_each("")
        real = nvcc.find().path
        self.path.write_text(
            f'#!/bin/sh\ncase "$1" in --version | --list-gpu-code) exec "{real}" "$@";; esac\n'
            f'echo >> "{self._log}"; build=$(wc -l < "{self._log}"); . "{self._hook}"\n'
            f'exec "{real}" "$@" -L"{real.parent.parent}/lib"\n'
        )
        self.path.chmod(0o755)

    def before_each(self, line):
        """`$build` counts from 1."""
        self._hook.write_text(line + "\n")

    @property
    def builds(self):
        return len(self._log.read_text())
