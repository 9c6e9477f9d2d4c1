"""A whole kernel family: fp32 GEMMs with a thread for each element. It is simple, and not fast."""

from collections.abc import Iterator
from string import Template

from autogemm.device import Device
from autogemm.families import Family
from autogemm.kernel import Candidate, Kernel, Source
from autogemm.problem import Problem

# autogemm.h describes the plan, which has the sizes and strides, and the call, which has the pointers.
KERNEL = Template("""
namespace $symbol {

constexpr int THREADS = $threads;

__device__ float& at(const void* data, autogemm_strides strides, int row, int col) {
  return ((float*)data)[blockIdx.y * strides.batch + row * strides.row + col * strides.col];
}

__global__ void gemm(autogemm_plan plan, autogemm_call call) {
  const int row = blockIdx.x;
  for (int col = threadIdx.x; col < plan.n; col += THREADS) {
    float sum = 0;
    for (int k = 0; k < plan.k; ++k) sum += at(call.a, plan.a, row, k) * at(call.b[0], plan.b[0], k, col);
    at(call.out[0], plan.out[0], row, col) = sum;
  }
}

int prepare(autogemm_plan& plan, const autogemm_call&) {
  return plan.batch <= 65535 ? AUTOGEMM_OK : AUTOGEMM_UNSUPPORTED;  // the limit of a grid's height
}

int run(const autogemm_plan& plan, const autogemm_call& call) {
  gemm<<<dim3(plan.m, plan.batch), THREADS, 0, (cudaStream_t)call.stream>>>(plan, call);
  return cudaGetLastError();
}

}  // namespace $symbol
AUTOGEMM_EXPORT($symbol)
""")


class NaiveFamily(Family):
    supports = (frozenset({"fp32", "strided"}),)  # so it is never asked for an epilogue or another dtype

    def candidates(self, problem: Problem, device: Device) -> Iterator[Candidate]:
        for threads in (128, 256):
            yield Candidate(Kernel("naive", f"threads_{threads}", {"threads": threads}))

    def source(self, kernel: Kernel) -> Source:
        text = KERNEL.substitute(kernel.config, symbol=kernel.symbol)
        return Source(kernel.symbol, text, preamble='#include "autogemm.h"\n')
