"""Runs the command line, and makes up stored results for it to work on."""

import contextlib
import io
import json
import os
import subprocess
import sys
from typing import NamedTuple

from autogemm import cli, device, families
from autogemm.cache import binaries, store
from autogemm.cache.results import TORCH, Result, Trial
from autogemm.kernel import Candidate, Failure, Kernel, Knobs, digest
from autogemm.tuning import toolchain

GPU = device.REFERENCE["sm_90a"]

# The command, with the CPU standing in for a GPU, as the planted family needs.
ON_CPU = (
    "from autogemm import cli; from autogemm import device; "
    "device.target = lambda arch=None: device.CPU; status = cli.main()"
)


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def refused(self, status, cause):
        """With one line, and nothing on stdout."""
        assert (self.status, self.out, self.err.count("\n")) == (status, "", 1), self
        assert cause in self.err
        return True


def run(*args):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = cli.main([str(arg) for arg in args])
    return Ran(status, out.getvalue(), err.getvalue())


def python(*args, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        capture_output=True,
        text=True,
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
    )
    return Ran(done.returncode, done.stdout, done.stderr)


def contents(folder):
    """Of every file but the locks."""
    files = [path for path in folder.rglob("*") if path.is_file() and path.parent.name != "locks"]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def made_up_trial(name, time_us, family="hopper", noise=0.005, library=None):
    """Its binary is in the cache, and is only text."""
    kernel = Kernel(family, name, {"name": name})
    is_triton = family == "triton"
    file = binaries.add_file(
        f"code of {library or name}".encode(), ".cubin" if is_triton else ".so", "source"
    )
    launch = {
        "threads": 128,
        "shared_bytes": 0,
        "tile": [64, 64],
        "multiples": {"k": 16},
        "parameters": ["a", "b.0", "out.0", "m"],
        "hidden_parameters": 2,
    }
    key = digest(family, name)
    binary = binaries.Binary(key, file, kernel.symbol, launch=launch if is_triton else {})
    binaries.save(key, binary)
    return Trial(Candidate(kernel, Knobs(splits=2)), key, time_us, noise)


def failed_trial(name, cause, detail):
    return Trial(Candidate(Kernel("hopper", name, {"name": name})), failure=Failure(cause, detail))


def made_up_result(problem, torch_us, *trials, gpu=GPU, effort="default", **tools):
    timed = [Trial(TORCH, time_us=torch_us, noise=0.005), *(trial for trial in trials if not trial.failure)]
    result = Result(
        problem,
        gpu.name,
        gpu.arch,
        tuple(sorted(timed, key=lambda trial: trial.time_us)),
        trials,
        dict.fromkeys(families.select(), effort),
        toolchain.current() | tools,
    )
    store.save(gpu.model, result)
    return result
