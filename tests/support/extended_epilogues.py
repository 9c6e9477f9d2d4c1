"""A problem's keywords for each way in which an epilogue goes beyond two like outputs."""

ROPE = "{0} * head0[{1}] + swap_halves({0}, {1}) * head1[{1}]"
NORMED = "(acc * rsqrt(head_mean(acc * acc, {0}) + 1e-06) * row2)"

EXTENDED = {
    "gated-keeping-both": {"op": "gated_linear", "epilogue": "silu(acc) * up, acc, up"},
    "four-outputs": {"epilogue": "s0 * acc, acc + row0, s1 * col1, relu(acc)", "dtype": "fp16"},
    "fp32-residual": {"epilogue": "acc + full0_fp32, fp32(acc + full0_fp32)"},
    "bias-gradient": {"layout": "rrr", "epilogue": "gelu_grad(acc, full0), col_sum(gelu_grad(acc, full0))"},
    "norms-gradients": {"layout": "rrr", "epilogue": "acc, col_sum(acc * full0 * col1_fp32), col_sum(acc)"},
    "before-a-norm": {
        "epilogue": "(acc + full0) * row1, acc + full0, row_sum((acc + full0) * (acc + full0))"
    },
    "three-matrices": {
        "layout": "rrr",
        "epilogue": "(acc + full0) * row1 + col2_fp32 * full3 + full4, col_sum((acc + full0) * full3)",
    },
    "both-sums": {"epilogue": "acc, row_sum(exp(acc / 4)), fp32(acc), col_sum(acc + s0)"},
    "routed-keeping-both": {"op": "grouped_mm", "batch": 3, "top": 2, "epilogue": "silu(acc) * up, acc, up"},
    "rope-low-rank": {"low_rank": 8, "epilogue": ROPE.format("(acc + row2)", 32)},
    "rope": {"epilogue": ROPE.format("acc", 64)},
    "rope-pairs": {"epilogue": "acc * head0_fp32[32] + swap_pairs(acc) * head1_fp32[32]"},
    "pairs": {"epilogue": "silu(acc) * swap_pairs(acc + row0)"},
    "rope-normed": {"epilogue": ROPE.format(NORMED.format(128), 128) + ", acc"},
}
