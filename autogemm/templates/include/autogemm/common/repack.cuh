// Copies a matrix whose lines are not aligned to 16 bytes into lines that are.
#pragma once

#include "autogemm/common/arguments.cuh"

namespace autogemm {

// `count` matrices of `lines` rows or columns, each `length` long. Strides are in elements.
struct Matrix {
  void* data;
  int count, lines, length;
  int64_t batch_stride, pitch, step;

  template <class T>
  bool is_aligned() const {
    return step == 1 && (uintptr_t(data) | pitch * sizeof(T) | batch_stride * sizeof(T)) % 16 == 0;
  }
};

constexpr int REPACK_THREADS = 256;

// A thread writes 16 bytes. Neighbours follow the source's unit stride, so a transposition reads well too.
template <class Bits>
__global__ void __launch_bounds__(REPACK_THREADS) repack(Matrix from, Matrix to) {
  constexpr int VECTOR = 16 / sizeof(Bits);
  const uint32_t vectors = ceil_div(from.length, VECTOR), lines = from.lines;
  const uint32_t index = blockIdx.x * REPACK_THREADS + threadIdx.x;
  const bool transposes = from.pitch == 1 && from.step != 1;
  const uint32_t line = transposes ? index % lines : index / vectors;
  const uint32_t first = (transposes ? index / lines : index % vectors) * VECTOR;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (index >= vectors * lines) return;
  for (int batch = blockIdx.y; batch < from.count; batch += gridDim.y) {
    const Bits* source = static_cast<Bits*>(from.data) + batch * from.batch_stride + line * from.pitch;
    alignas(16) Bits vector[VECTOR];
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) vector[i] = first + i < from.length ? source[(first + i) * from.step] : 0;
    Bits* target = static_cast<Bits*>(to.data) + batch * to.batch_stride + line * to.pitch + first;
    *reinterpret_cast<uint4*>(target) = *reinterpret_cast<uint4*>(vector);
  }
}

}  // namespace autogemm
