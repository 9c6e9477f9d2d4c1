"""For `--worker-extension-cls`: lets vLLM's whole engine start on a CPU, where it cannot sample."""

import torch
import vllm_worker
from vllm.v1.worker.gpu import model_runner, warmup

vllm_worker.stand_in_for_kernels()
vllm_worker.fix_times()
vllm_worker.winners.append(vllm_worker.contest.FUSED)
torch.library.define("_C::init_cpu_memory_env", "(int[] nodes) -> ()")
torch.library.impl("_C::init_cpu_memory_env", "CompositeImplicitAutograd", lambda _: None)
model_runner.GPUModelRunner._dummy_sampler_run = lambda self, x, *_, **__: self.model.compute_logits(x)
warmup.warmup_kernels = lambda *_, **__: None


class StandIns:
    """vLLM imports this module for it."""
