"""What a layer is for, by the names in common use. It decides how engines split, merge and quantize it."""

import enum
import re

from autogemm.workloads.layer import Layer


class Role(enum.Enum):
    HEAD = enum.auto()
    ROUTER = enum.auto()
    LATENT = enum.auto()  # down to a latent, which every GPU needs whole
    Q = enum.auto()
    KV = enum.auto()
    QKV = enum.auto()
    GATE = enum.auto()
    GATE_UP = enum.auto()
    IN = enum.auto()  # any other way into a block
    OUT = enum.auto()
    OTHER = enum.auto()


# The first that matches the end of a name.
_NAMES = {
    Role.OTHER: r"(indexer|compressor)\..*",
    Role.ROUTER: r"gate(\.\w+)?|router(\..*)?|shared_expert_gate",
    Role.LATENT: r"q_a_proj|kv_a_proj_with_mqa",
    Role.Q: r"q_proj|q_b_proj|query|query_proj|q|q_lin|to_q|add_q_proj",
    Role.KV: r"[kv]_proj|(key|value)(_proj)?|[kv]|[kv]_lin|to_[kv]|add_[kv]_proj",
    Role.QKV: r"qkv_proj|query_key_value|c_attn|Wqkv|qkv|to_qkv",
    Role.GATE: r"gate_proj",
    Role.GATE_UP: r"gate_up_proj|input_linear",
    Role.IN: r"up_proj|kv_b_proj|fc1|c_fc|fc_in|dense_h_to_4h|[wW]i(_[01])?|w[13]|lin1|intermediate\.dense"
    r"|in_proj(_\w+)?|dt_proj|net\.0\.proj",
    Role.OUT: r"(o|out|down|c|x)_proj|fc2|fc_out|dense_4h_to_h|[wW]?o|w2|lin2|out_lin|output_linear"
    r"|(output|\w*attention|\w*attn)\.dense|to_out\.0|to_add_out|net\.2",
}
_PATTERNS = {role: re.compile(rf"(^|\.)({names})$") for role, names in _NAMES.items()}


def role_of(layer: Layer) -> Role:
    if layer.is_head:
        return Role.HEAD
    role = next((role for role, pattern in _PATTERNS.items() if pattern.search(layer.name)), Role.OTHER)
    return {"pair": Role.GATE, "halves": Role.GATE_UP}.get(layer.gating, role) if role is Role.IN else role
