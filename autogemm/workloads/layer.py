"""A model as the weights that it multiplies by."""

import re
from dataclasses import dataclass, field
from typing import Literal

# "pair": the activation's result scales a sibling's output. "halves": it scales the layer's other half.
Gating = Literal["", "pair", "halves"]


@dataclass(frozen=True)
class Layer:
    """An (n, k) weight, by its dotted name in the model."""

    name: str
    n: int
    k: int
    has_bias: bool = False
    is_transposed: bool = False  # kept as (k, n)
    is_head: bool = False
    activation: str = ""  # applied straight to the output, where a kernel can fuse it
    gating: Gating = ""
    heads: int = 0  # of the attention that holds the layer
    kv_heads: int = 0
    batch: int = 1  # weights that each take every token
    experts: int = 0  # weights that share the tokens
    rows_per_token: int = 1
    top: int = 0  # in the form that `autogemm.experts` runs: the rows that each of its inputs makes
    is_weighted: bool = False  # there, by the router
    stored_name: str = ""  # in a checkpoint, where that differs; of experts, the first one's

    @property
    def block(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def is_expert(self) -> bool:
        """Whether it is of routed experts, be they one stack or a layer each."""
        return self.experts > 0 or re.search(r"experts\.(expert_)?[0-9]", self.name) is not None

    @property
    def leaf(self) -> str:
        return self.name.rpartition(".")[2]


@dataclass(frozen=True)
class Model:
    """A model's layers, with notes on what was left out or assumed."""

    layers: list[Layer]
    notes: list[str] = field(default_factory=list)
