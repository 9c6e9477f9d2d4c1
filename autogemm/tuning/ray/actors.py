"""An actor for each GPU, which has the card to itself, and keeps the worker that runs candidates."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from autogemm import device as devices
from autogemm.cache import binaries, locks
from autogemm.cache.bundle import Bundle, require_loadable
from autogemm.cache.results import Trial
from autogemm.device import Device
from autogemm.errors import CardLostError, ToolchainError
from autogemm.kernel import Failure
from autogemm.problem import Problem
from autogemm.tuning.client import Worker
from autogemm.tuning.ray.nodes import RayNode, on_nodes, reason
from autogemm.tuning.search import Evaluator

CLAIM_SECONDS = 30  # Ray holds an actor back while another job has the GPU
_POLL_SECONDS = 0.1
_SCREEN_SECONDS = 0.2  # for one call: a round trip takes as long as a short trial


class TimingActor:
    """The actor that times on one GPU of a node. Its worker cannot outlive it."""

    def __init__(self) -> None:
        # Ray may have been told not to set this, and every actor would then take its node's first GPU.
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, ray.get_gpu_ids()))
        self._held = contextlib.ExitStack()

    def device(self) -> Device:
        if not devices.gpus():
            raise ToolchainError("its driver shows no GPU; see autogemm env there")
        self._held.enter_context(locks.adding())  # against a prune of what we are sent
        self._worker = Worker(devices.gpus()[0])
        return self._worker.device

    def start(self) -> None:
        self._worker.start()

    def lacking(self, keys: Iterable[str]) -> list[str]:
        """Those of these binaries that the node's cache must be sent."""
        return [key for key in keys if not binaries.is_present(key)]

    def receive(self, bundle: Bundle) -> None:
        require_loadable(bundle)
        for key, binary in bundle.binaries.items():
            bundle.install(binary)
            binaries.save(key, binary)

    def race(self, problem: Problem, trials: Sequence[Trial], seconds: float) -> list[Trial] | Failure:
        return self._worker.race(problem, trials, seconds)

    def screen(self, problem: Problem, trials: Sequence[Trial]) -> list[Trial]:
        """Screens the first, and those that then fit in a moment."""
        judged, deadline = [], time.monotonic() + _SCREEN_SECONDS
        for trial in self._worker.trials(problem, trials):
            judged.append(trial)
            if time.monotonic() > deadline:
                break
        return judged


# It takes no core from the builds, which run at a lower priority.
_actor: Any = ray.remote(num_cpus=0, num_gpus=1)(TimingActor)


class Card(Evaluator):
    """Verifies and times through a GPU's actor. Raises CardLostError once that or its node has failed."""

    def __init__(self, node: RayNode) -> None:
        self.node, self._actor = node, _actor.options(label_selector=on_nodes(node)).remote()
        self.device = self._actor.device.remote()  # the answer comes once Ray has given it the GPU
        self._sent: set[str] = set()  # the keys of the binaries that its node has

    def start(self, interrupt: Callable[[], None]) -> None:
        self._interrupt = interrupt
        self._call(self._actor.start)

    def release(self) -> None:
        ray.kill(self._actor)

    def trial(self, problem: Problem, trial: Trial) -> Trial:
        return next(self.trials(problem, [trial]))

    def trials(self, problem: Problem, trials: Sequence[Trial]) -> Iterator[Trial]:
        while trials:
            self._send_binaries(trials)
            judged: list[Trial] = self._call(self._actor.screen, problem, trials)
            self.node.count(timed=sum(not trial.is_torch for trial in judged))
            yield from judged
            trials = trials[len(judged) :]

    def race(self, problem: Problem, trials: Sequence[Trial], seconds: float = 0.25) -> list[Trial] | Failure:
        self._send_binaries(trials)
        timed: list[Trial] | Failure = self._call(self._actor.race, problem, trials, seconds)
        return timed

    def _send_binaries(self, trials: Sequence[Trial]) -> None:
        keys = {trial.binary for trial in trials if trial.binary} - self._sent
        if keys and (lacking := self._call(self._actor.lacking, keys)):
            self._call(self._actor.receive, Bundle.of(binaries.found(lacking)))
        self._sent |= keys

    def _call(self, method: Any, *arguments: object) -> Any:
        self._interrupt()
        answer = method.remote(*arguments)
        try:
            while not ray.wait([answer], timeout=_POLL_SECONDS)[0]:
                self._interrupt()
            return ray.get(answer)
        except RayError as error:
            cause = reason(error) if isinstance(error, RayTaskError) else "its actor or its node has died"
        self.node.warn(f"has lost a GPU: {cause}")
        self.release()
        raise CardLostError(f"{self.node.name}: {cause}")


@contextlib.contextmanager
def claim(nodes: Iterable[RayNode]) -> Iterator[dict[Device, Card]]:
    """Starts an actor on each GPU that may time. Those that are busy or broken are named, and left alone."""
    cards: dict[Device, Card] = {}
    with contextlib.ExitStack() as held:
        asked = [Card(node) for node in nodes for _ in range(node.gpu_count)]
        for card in asked:
            held.callback(card.release)
        deadline = time.monotonic() + CLAIM_SECONDS
        for card in asked:
            try:
                device = ray.get(card.device, timeout=max(0, deadline - time.monotonic()))
            except GetTimeoutError:
                cause = f"another job has kept it for {CLAIM_SECONDS} s"
            except RayError as error:
                cause = reason(error)
            else:
                if cards.setdefault(device, card) is card:
                    continue
                cause = "Ray lists it twice"
            card.node.warn(f"has a GPU that is left out: {cause}")
            card.release()
        yield cards
