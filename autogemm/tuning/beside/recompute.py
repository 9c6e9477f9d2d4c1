"""Finds the moments at which a GEMM's kernel may change: a checkpoint's recompute must get its forward's."""

import torch

from autogemm.runtime import host


class Recomputes:
    """Counts the calls of one cell that a backward pass has yet to repeat.

    Where the count never comes back to 0, as with nested checkpoints, the kernel stays for this process.
    """

    _boundary: object = None  # changes with each backward pass that a cell has seen, and each `end_step`

    def __init__(self, is_compiled: bool) -> None:
        self._is_compiled = is_compiled
        self._owed: float = 0
        self._first_boundary: tuple[object] | None = None  # at the first call that might be repeated
        self._has_repeated = False

    @classmethod
    def end_step(cls) -> None:
        cls._boundary = object()

    def are_done(self) -> bool:
        """Whether none is owed. Ask before `count` hears of the call."""
        if self._first_boundary is None:
            return True
        if host.backward_pass() >= 0:
            return False
        # Every compiled training graph looks like a checkpoint, until a backward pass has not repeated it.
        is_plain_graph = self._is_compiled and not self._has_repeated
        return self._owed == 0 or (is_plain_graph and self._first_boundary != (Recomputes._boundary,))

    def count(self, calls: int) -> None:
        """Hears of calls for which `host.may_be_recomputed` holds."""
        if (backward := host.backward_pass()) < 0:
            self._first_boundary = self._first_boundary or (Recomputes._boundary,)
            self._owed += calls
            return
        Recomputes._boundary = backward
        # An eager GEMM of the gradient itself runs without autograd.
        if self._first_boundary and (self._is_compiled or torch.is_grad_enabled()):
            self._has_repeated = True
            if not torch._C._autograd._get_current_graph_task_keep_graph():
                self._owed = self._owed - calls if self._owed >= calls else float("inf")
