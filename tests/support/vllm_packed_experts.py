"""vllm_experts.py for experts with packed weights. The argument lists the models, in JSON.

The rival is vLLM's emulation, which unpacks the weights by its own code and runs its Triton kernel on them.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import vllm_experts
import vllm_worker
from vllm.model_executor.layers.fused_moe.experts import int4_emulation_moe, ocp_mx_emulation_moe, triton_moe
from vllm.model_executor.layers.fused_moe.oracle import int_wna16
from vllm.v1.worker.workspace import init_workspace_manager

from autogemm.integrations.vllm import packed_experts, repacking, rivals

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def unpacked_mxfp4(words, scales, dtype):
    codes = torch.stack([words & 15, words >> 4], -1).flatten(-2).long()
    return (torch.cat([E2M1, -E2M1])[codes] * (scales.float() - 127).exp2().repeat_interleave(32, -1)).to(
        dtype
    )


def activate(_, activation, out, both, **__):
    if activation.value == "silu":
        return out.copy_(vllm_experts.gated(both))
    gate, up = both[..., 0::2].float().clamp_max(7), both[..., 1::2].float().clamp(-7, 7)
    return out.copy_(gate * torch.sigmoid(1.702 * gate) * (up + 1))


def stand_in_for_operators():
    vllm_experts.stand_in_for_operators()
    triton_moe.TritonExperts.activation = activate
    ocp_mx_emulation_moe.dequant_mxfp4, ocp_mx_emulation_moe.has_quark = unpacked_mxfp4, lambda: True
    vllm_experts.utils.quant_dequant_mxfp4 = lambda rows: rows  # as Hopper's kernels leave them
    int4_emulation_moe.Int4EmulationTritonExperts._supports_current_device = staticmethod(lambda: True)
    unpack = int_wna16._unpack_and_dequant_int4_gptq

    def as_marlin(words, scales, zeros, **how):
        """A symmetric GPTQ checkpoint stores each 8 as 7, which the emulation takes at its word."""
        return unpack(words, scales, None if zeros is None or (zeros == 0x77777777).all() else zeros, **how)

    int_wna16._unpack_and_dequant_int4_gptq = as_marlin


if __name__ == "__main__":
    vllm_worker.stand_in_for_kernels()
    vllm_worker.fix_times()
    stand_in_for_operators()
    init_workspace_manager(torch.device("cpu"))
    vllm_worker.race.measure = lambda _, contenders, __: {
        name: 1.0 if name in vllm_worker.winners else 9.0 for name in contenders
    }
    rivals._SAMPLED, packed_experts._PIECE_BYTES = (), 1 << 16
    rivals.warn_once = repacking.warn_once = sys.exit
    how = {"extra": {"autogemm": True}, "dtype": "bfloat16", "interprets": True, "backend": "emulation"}
    with tempfile.TemporaryDirectory() as scratch:
        vllm_experts.interpret_vllms_kernel(Path(scratch))
        print(json.dumps([vllm_worker.serve(**how | each) for each in json.loads(sys.argv[1])]))
