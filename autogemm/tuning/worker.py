"""The process in which candidates run, so that one that faults or hangs costs the user nothing.

It answers requests from tuning/client.py, each a line of JSON. The first names the device.
"""

import json
import os
import socket
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch

from autogemm.cache import binaries
from autogemm.errors import LaunchError, LoadError, UnsupportedError
from autogemm.gemm.kernel import Failure, Knobs
from autogemm.gemm.problem import Problem
from autogemm.hardware.device import Device
from autogemm.runtime import aten, host, launchers
from autogemm.tuning import samples
from autogemm.tuning.timer import Contender, Timer
from autogemm.tuning.verify import Verifier


class Bench:
    """The operands, the reference and the timer for one problem."""

    def __init__(self, problem: Problem, device: Device) -> None:
        torch.backends.cuda.matmul.fp32_precision = "tf32" if problem.dtype == "tf32" else "ieee"
        self.problem = problem
        is_grouped = problem.op == "grouped_mm"
        self._timer = Timer(device, problem.bytes_moved, problem.flops, least_copies=1 + is_grouped)
        first = samples.sample(problem, host.torch_device(device))
        self._copies = [first, *(samples.duplicate(first) for _ in range(self._timer.copies - 1))]
        if is_grouped:  # even groups and skewed ones favour different tiles, and a kernel has to serve both
            for operands in self._copies[1::2]:
                operands.inputs[0].copy_(samples.group_ends(problem.m, problem.batch, first.a.device, skew=0))
        self._verifier = Verifier(problem, first)
        self._contenders: dict[tuple[str | None, Knobs], Contender] = {}
        self.is_spoiled = False

    def trial(self, entrant: Mapping[str, Any]) -> dict[str, Any]:
        contender = self._contender(entrant)
        if entrant["binary"]:
            fault = self._verifier.fault(lambda: contender(0))
        else:
            fault = self._verifier.torch_fault(aten.run(self.problem, self._copies[0]))
        if fault:
            self.is_spoiled = True  # there is no telling what else it wrote to
            return {"failure": asdict(Failure("wrong", fault))}
        return {"time_us": self._timer.screen(contender)}

    def race(self, entrants: list[Mapping[str, Any]], seconds: float) -> dict[str, Any]:
        timings = self._timer.race([self._contender(entrant) for entrant in entrants], seconds)
        return {"timings": [asdict(timing) for timing in timings]}

    def _contender(self, entrant: Mapping[str, Any]) -> Contender:
        key = entrant["binary"], Knobs(**entrant["knobs"])
        if key not in self._contenders:
            self._contenders[key] = self._bind(*key)
        return self._contenders[key]

    def _bind(self, key: str | None, knobs: Knobs) -> Contender:
        problem, copies = self.problem, self._copies
        if key is None:
            return lambda copy: aten.run(problem, copies[copy])
        binary = binaries.load(key)
        if not isinstance(binary, binaries.Binary):
            raise LoadError("a kernel has left the cache")
        launch = launchers.bind(binary, problem, knobs, copies[0])
        pointers = [launchers.addresses(operands) for operands in copies]
        return lambda copy: launch(pointers[copy], copies[0].scalars)


class Server:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._bench: Bench | None = None
        torch.set_grad_enabled(False)
        if device.kind == "cuda":
            torch.cuda.set_device(host.torch_device(device))
        # Loads cuBLAS and the kernels of the checks, while the first builds still run. The activation
        # allocates during a capture, as a kernel's workspace does, so it shows whether this process can.
        warm_up = Bench(Problem(64, 64, 64, epilogue="relu"), device)
        warm_up.trial({"binary": None, "knobs": {}})

    def answer(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Lets an error through where it may have broken the CUDA context: the client starts afresh."""
        try:
            bench = self._bench_for(Problem.from_json(request["problem"]))
            if "race" in request:
                return bench.race(request["race"], request["seconds"])
            return bench.trial(request["trial"]) if "trial" in request else {}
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
        return {}

    def _bench_for(self, problem: Problem) -> Bench:
        if self._bench is None or self._bench.problem != problem or self._bench.is_spoiled:
            self.release()
            self._bench = Bench(problem, self._device)
        return self._bench


def main() -> None:
    """Standard output is a socket to the client. What else is printed goes to standard error."""
    channel = socket.socket(fileno=os.dup(1))
    os.dup2(2, 1)
    server = None
    for line in channel.makefile():
        request = json.loads(line)
        try:
            if server is None:
                server, reply = Server(Device(**request)), {}
            else:
                reply = server.answer(request) if request else server.release()
        except Exception as error:
            message = str(error).strip().partition("\n")[0]
            reply = {"fatal": f"{type(error).__name__}: {message}"}
        channel.sendall(f"\x1e{json.dumps(reply)}\n".encode())
