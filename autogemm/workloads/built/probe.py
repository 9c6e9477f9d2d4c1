"""Finds activations and gates by running each block, since a config can hide a clamp or a scale.

Every linear layer answers with random numbers. What the next one receives shows what came between.
"""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from autogemm.epilogue import ACTIVATIONS
from autogemm.runtime.evaluate import FUNCTIONS
from autogemm.workloads.layer import Gating, Layer

_SPREAD = 8  # wide enough to meet a clamp
_TOLERANCE = 5e-5  # the two forms of GELU differ by ten times this


def with_activations(model: nn.Module, layers: Sequence[Layer]) -> list[Layer]:
    """The layers, each with the activation and gate that follow it. The model is of no use afterwards."""
    parts = dict(model.named_modules())
    generator = torch.Generator().manual_seed(0)
    outputs: dict[Layer, Tensor] = {}
    received: list[Tensor] = []

    def answer(layer: Layer, x: Tensor) -> Tensor:
        received.append(x.clone())
        outputs[layer] = _SPREAD * torch.randn(1, 1, layer.n, generator=generator)
        return outputs[layer].clone()

    blocks = defaultdict(list)
    for layer in layers:
        if layer.name in parts and not layer.experts:
            parts[layer.name].forward = partial(answer, layer)
            parts[layer.name].weight = nn.Parameter(torch.empty(0))
            blocks[layer.block].append(layer)
    fused = {}
    for name, members in blocks.items():
        outputs.clear()
        received.clear()
        received.extend(_run(parts[name], torch.ones(1, 1, members[0].k)))
        for layer in outputs.keys() & members:
            for activation, gating, expected in _guesses(layer, outputs):
                if any(_agree(expected, tensor) for tensor in received):
                    fused[layer] = replace(layer, activation=activation, gating=gating)
    return [fused.get(layer, layer) for layer in layers]


def _run(block: nn.Module, x: Tensor) -> list[Tensor]:
    """Runs a block, and gives any result. One that needs more than `x` fails, having shown what it could."""
    if all(weight.dim() < 2 for weight in block.parameters()):
        state = {name: torch.ones(weight.shape) for name, weight in block.named_parameters()}
        parameters = inspect.signature(block.forward).parameters.values()
        needed = [p for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
        with contextlib.suppress(Exception), torch.no_grad():
            result = torch.func.functional_call(block.eval(), state, (x, *[None] * (len(needed) - 1)))
            return [result] if isinstance(result, Tensor) else []
    return []


def _guesses(layer: Layer, outputs: dict[Layer, Tensor]) -> Iterator[tuple[str, Gating, Tensor]]:
    own = outputs[layer]
    for name in ACTIVATIONS:
        active = FUNCTIONS[name](own)
        yield name, "", active
        for other, up in outputs.items():
            if other != layer and (other.n, other.k) == (layer.n, layer.k):
                yield name, "pair", active * up
        if layer.n % 2 == 0:
            for gate, up in zip(active.chunk(2, -1), reversed(own.chunk(2, -1)), strict=True):
                yield name, "halves", gate * up


def _agree(expected: Tensor, actual: Tensor) -> bool:
    if actual.is_meta or actual.numel() != expected.numel():
        return False
    return torch.allclose(actual.flatten().float(), expected.flatten(), atol=_TOLERANCE)
