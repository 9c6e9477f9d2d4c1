"""Machines for a tune of library kernels, whose times come from a script."""

import contextlib

from autogemm.tuning.machines import Machines


class ScriptedMachines(Machines):
    def __init__(self, evaluator):
        self._evaluator = evaluator

    def builder(self, device):
        return contextlib.nullcontext(self)

    def submit(self, sources):
        assert not list(sources)
        return []

    def evaluator(self, device, interrupt):
        return contextlib.nullcontext(self._evaluator)
