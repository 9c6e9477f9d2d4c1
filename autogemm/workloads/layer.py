"""A model as the weights that it multiplies by."""

import enum
import re
from dataclasses import dataclass
from typing import Literal

# "pair": the activation's result scales a sibling's output. "halves": it scales the layer's other half.
Gating = Literal["", "pair", "halves"]


class Role(enum.Enum):
    """What a layer is for, which decides how engines split, merge and quantize it.

    Each value has the names in common use. The first that matches the end of a layer's name gives its role.
    """

    OTHER = r"(indexer|compressor)\..*"
    ROUTER = r"gate(\.\w+)?|router(\..*)?|shared_expert_gate"
    LATENT = r"q_a_proj|kv_a_proj_with_mqa"  # down to a latent, which every GPU needs whole
    Q = r"q_proj|q_b_proj|query|query_proj|q|q_lin|to_q|add_q_proj"
    KV = r"[kv]_proj|(key|value)(_proj)?|[kv]|[kv]_lin|to_[kv]|add_[kv]_proj"
    QKV = r"qkv_proj|query_key_value|c_attn|Wqkv|qkv|to_qkv"
    GATE = r"gate_proj"
    GATE_UP = r"gate_up_proj|input_linear"
    IN = (  # any other way into a block
        r"up_proj|kv_b_proj|fc1|c_fc|fc_in|dense_h_to_4h|[wW]i(_[01])?|w[13]|lin1|intermediate\.dense"
        r"|in_proj(_\w+)?|dt_proj|net\.0\.proj"
    )
    OUT = (
        r"(o|out|down|c|x)_proj|fc2|fc_out|dense_4h_to_h|[wW]?o|w2|lin2|out_lin|output_linear"
        r"|(output|\w*attention|\w*attn)\.dense|to_out\.0|to_add_out|net\.2"
    )
    HEAD = None  # the model says which that is


_PATTERNS = {role: re.compile(rf"(^|\.)({role.value})$") for role in Role if role.value}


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

    @property
    def role(self) -> Role:
        if self.is_head:
            return Role.HEAD
        role = next((role for role, pattern in _PATTERNS.items() if pattern.search(self.name)), Role.OTHER)
        return {"pair": Role.GATE, "halves": Role.GATE_UP}.get(self.gating, role) if role is Role.IN else role


@dataclass(frozen=True)
class Model:
    """A model's layers, with notes on what was left out or assumed."""

    layers: list[Layer]
    notes: list[str]
