"""Seeded random epilogues whose values stay a few units in size, so that a verifier's bounds hold."""

import random

from autogemm import epilogue
from autogemm.epilogue.expression import KINDS, MAX_INPUTS, MAX_SCALARS

_UNARY = ("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "erf", "normal_cdf", "abs")
_FORMS = (
    *(f"{name}({{}})" for name in _UNARY),
    *("({} + {})", "({} - {})", "maximum({}, {})", "minimum({}, {})") * 2,
    "(-{})",
    "({} * tanh({}))",
    "({} / (1.5 + abs({})))",
    "exp(-abs({}))",
    "clamp({}, -1.5, 2)",
    "gelu_grad({}, {})",
    "gelu_tanh_grad({}, {})",
    "silu_grad({}, {})",
)
# These jump, so they get values that every implementation sees alike.
_OF_AN_INPUT = ("relu_grad({constant}, {input})", "bf16({input})", "fp16({input})")


class _Writer:
    def __init__(self, rng, input_dtypes):
        self.rng, self.input_dtypes = rng, input_dtypes
        self.inputs, self.scalars = [], 0

    def constant(self):
        return str(round(self.rng.uniform(-2, 2), 2))

    def input(self):
        if len(self.inputs) == MAX_INPUTS or (self.inputs and self.rng.random() < 0.2):
            return self.rng.choice(self.inputs)
        dtype = self.rng.choice(self.input_dtypes)
        self.inputs.append(f"{self.rng.choice(KINDS)}{len(self.inputs)}" + (f"_{dtype}" if dtype else ""))
        return self.inputs[-1]

    def leaf(self):
        draw = self.rng.random()
        if draw < 0.2 and self.scalars < MAX_SCALARS:
            self.scalars += 1
            return f"s{self.scalars - 1}"
        if draw < 0.35:
            return self.constant()
        if draw < 0.5:
            return self.rng.choice(_OF_AN_INPUT).format(constant=self.constant(), input=self.input())
        return self.input()

    def around(self, core, depth):
        """An expression that holds `core` once, so that its error is bounded by moving `core` alone."""
        for _ in range(depth):
            form = self.rng.choice(_FORMS)
            arguments = [core, *(self.leaf() for _ in range(form.count("{}") - 1))]
            self.rng.shuffle(arguments)
            core = form.format(*arguments)
        return core


def random_epilogue(
    rng: random.Random, gated: bool = False, input_dtypes=("", "", "", "fp32", "bf16", "fp16")
) -> str:
    """With one output or two. An input dtype of "" is the output's."""
    writer = _Writer(rng, input_dtypes)
    inner = writer.around("acc", rng.randint(0, 2))
    core = f"({inner} {rng.choice('*+')} {writer.around('up', rng.randint(0, 1))})" if gated else inner
    outer = writer.around(core, rng.randint(1, 3))
    return str(epilogue.parse(f"{outer}, {inner}" if rng.random() < 0.25 else outer))
