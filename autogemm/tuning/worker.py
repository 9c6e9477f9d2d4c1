"""The process in which candidates run, so that one that faults or hangs costs the user nothing.

It answers requests from tuning/client.py, each in JSON. The first names the device.
"""

import functools
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from multiprocessing.connection import Connection
from typing import Any

import torch

from autogemm.cache.results import TORCH, Trial
from autogemm.cache.schema import decode_trial
from autogemm.device import Device
from autogemm.errors import LaunchError, LoadError, UnsupportedError
from autogemm.kernel import Candidate, Failure, digest
from autogemm.problem import Problem
from autogemm.runtime import fallback, host, launchers
from autogemm.runtime.operands import Operands
from autogemm.tuning import samples
from autogemm.tuning.timer import Contender, Timer
from autogemm.tuning.verify import Verifier, checksum

_KEPT_BYTES = 3 << 28  # between problems: a table has dozens, and to free memory takes longer than a race


class Bench:
    """The operands, the reference and the timer for one problem."""

    def __init__(self, problem: Problem, device: Device) -> None:
        torch.backends.cuda.matmul.fp32_precision = "tf32" if problem.dtype == "tf32" else "ieee"
        self.problem = problem
        is_grouped = problem.signature.grouped
        self._timer = Timer(device, problem.bytes_moved, problem.flops, least_copies=1 + is_grouped)
        first = samples.sample(problem, host.torch_device(device))
        self._copies = samples.rotation(problem, first, self._timer.copies, device.l2_bytes)
        self._verifier = Verifier(problem, first)
        self._contenders: dict[tuple[str | None, Candidate], Contender] = {}
        self.is_spoiled = False

    def trial(self, trial: Trial) -> dict[str, Any]:
        contender = self._contender(trial)
        if trial.is_torch:
            with self._timer.giving_back():
                outs = fallback.run(self._copies[0])
            fault = self._verifier.torch_fault(outs)
            del outs
        else:
            fault = self._verifier.fault(lambda: contender(0))
        if fault:
            self.is_spoiled = True  # there is no telling what else it wrote to
            return {"failure": asdict(Failure("wrong", fault))}
        bits = self._bits(trial) if self.problem.batch_invariant and not trial.is_torch else None
        return {"time_us": self._timer.screen(contender), "bits": bits}

    def _bits(self, trial: Trial) -> str:
        """Of its outputs: on the usual sample, for the epilogue, and on one that shows any other order."""
        outs, launch = [], launchers.bind(trial, self.problem, self._copies[0].placement())
        for operands in (self._copies[0], self._cancelling):
            launch(operands.addresses, operands.scalars)
            outs += [out.contiguous() for out in operands.having("out")]
        return digest(checksum(outs))

    @functools.cached_property
    def _cancelling(self) -> Operands:
        return samples.cancelling(self.problem, self._copies[0])

    def time(self, trials: Iterable[Trial], seconds: float | None) -> dict[str, Any]:
        """In a race of so many seconds; or with none, by a screening of each."""
        contenders = [self._contender(trial) for trial in trials]
        if seconds is None:
            return {"timings": [{"time_us": self._timer.screen(each)} for each in contenders]}
        return {"timings": [asdict(timing) for timing in self._timer.race(contenders, seconds)]}

    def _contender(self, trial: Trial) -> Contender:
        key = trial.binary, trial.candidate
        if key not in self._contenders:
            self._contenders[key] = self._bind(trial)
            if trial.is_torch and self.problem.weights:  # it unpacks them, in dozens of launches
                self._timer.slow.add(self._contenders[key])
        return self._contenders[key]

    def _bind(self, trial: Trial) -> Contender:
        copies = self._copies
        if trial.is_torch:
            return lambda copy: fallback.run(copies[copy])
        launch = launchers.bind(trial, self.problem, copies[0].placement())
        pointers = [copy.addresses for copy in copies]
        return lambda copy: launch(pointers[copy], copies[0].scalars)


class Server:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._bench: Bench | None = None
        self.spares = 0.0  # the share of the card's memory that must stay free
        torch.set_grad_enabled(False)
        if device.kind == "cuda":
            torch.cuda.set_device(host.torch_device(device))
            threading.Thread(target=self._give_way, daemon=True).start()
        # Loads cuBLAS and the kernels of the checks, while the first builds still run. The activation
        # allocates during a capture, as a kernel's workspace does, so it shows whether this process can.
        warm_up = Bench(Problem(64, 64, 64, epilogue="relu"), device)
        warm_up.trial(Trial(TORCH))

    def answer(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Lets an error through where it may have broken the CUDA context: the client starts afresh."""
        try:
            bench = self._bench_for(Problem.from_json(request["problem"]))
            if "time" in request:
                return bench.time(map(decode_trial, request["time"]), request.get("seconds"))
            return bench.trial(decode_trial(request["trial"])) if "trial" in request else {}
        except UnsupportedError as error:
            failure = Failure("unsupported", str(error))
        except LoadError as error:
            failure = Failure("resources", str(error))
        except (torch.OutOfMemoryError, MemoryError) as error:
            failure = Failure("resources", str(error).partition(". ")[0])
        except LaunchError as error:
            failure = Failure("launch", str(error))
        if self._device.kind == "cuda":
            torch.cuda.synchronize()
        return {"failure": asdict(failure)}

    def release(self) -> dict[str, Any]:
        self._bench = None
        if self._device.kind == "cuda":
            torch.cuda.empty_cache()
            self._end_if_short()  # now, and not under the next request, which may have no need to give way
        return {}

    def _give_way(self) -> None:
        while True:
            time.sleep(0.02)
            self._end_if_short()

    def _end_if_short(self) -> None:
        """Only the end of this process frees all that it holds. Its client takes that for want of memory."""
        if spares := self.spares:
            free, total = torch.cuda.mem_get_info(self._device.index)
            if free < spares * total:
                os.kill(os.getpid(), signal.SIGKILL)

    def _bench_for(self, problem: Problem) -> Bench:
        if self._bench is None or self._bench.problem != problem or self._bench.is_spoiled:
            self._bench = None
            if self._device.kind == "cuda" and torch.cuda.memory_reserved() > _KEPT_BYTES:
                torch.cuda.empty_cache()
            self._bench = Bench(problem, self._device)
        return self._bench


def main() -> None:
    """The argument is the descriptor of a connection to the client."""
    connection, server = Connection(int(sys.argv[1])), None
    os.set_inheritable(connection.fileno(), False)
    while True:
        request = json.loads(connection.recv_bytes())
        try:
            if server is None:
                server, reply = Server(Device(**request)), {}
            else:
                server.spares = request["spares"]
                reply = server.answer(request) if "problem" in request else server.release()
        except Exception as error:
            message = str(error).strip().partition("\n")[0]
            reply = {"fatal": f"{type(error).__name__}: {message}"}
        connection.send_bytes(json.dumps(reply).encode())
