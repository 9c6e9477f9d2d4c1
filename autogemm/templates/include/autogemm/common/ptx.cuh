// Instructions of sm_80 and later, under plain names. A shared-memory address is 32 bits, as in PTX.
#pragma once

#include <stdint.h>

namespace autogemm {

#define AUTOGEMM_DEVICE __device__ __forceinline__

constexpr int WARP = 32, WARPGROUP = 128;
constexpr int WARP_ROWS = 16, MMA_ROWS = 64;  // of the accumulator of a warp, and of a warpgroup

AUTOGEMM_DEVICE uint32_t address_of(const void* shared) { return __cvta_generic_to_shared(shared); }
AUTOGEMM_DEVICE int lane_index() { return threadIdx.x % WARP; }
// What is worked out from this is not kept in registers for a later use.
AUTOGEMM_DEVICE int lane_anew() {
  uint32_t lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane % WARP;
}

// Shows the compiler that a converged warp shares a value, and hides where it came from. It then stays in a
// uniform register, where an address would be made anew from a special register in each turn of a loop.
AUTOGEMM_DEVICE uint32_t uniform(uint32_t value) { return __shfl_sync(~0u, value, 0); }
AUTOGEMM_DEVICE int warp_index() { return uniform(threadIdx.x / WARP); }

// Element i of a thread's accumulator lies at this row of its warp's 16, and at this column.
AUTOGEMM_DEVICE int fragment_row(int i) { return lane_index() / 4 + i / 2 % 2 * 8; }
AUTOGEMM_DEVICE int fragment_col(int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }

AUTOGEMM_DEVICE float of_other_lane(float value, int distance) { return __shfl_xor_sync(~0u, value, distance); }
// Over the four lanes that share a row of an accumulator. All get the same bits.
AUTOGEMM_DEVICE float sum_of_row(float value) {
  value += of_other_lane(value, 1);
  return value + of_other_lane(value, 2);
}

AUTOGEMM_DEVICE void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
AUTOGEMM_DEVICE void pass_threads(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
// Whether the condition holds in any of them.
AUTOGEMM_DEVICE bool sync_threads_or(int barrier, int threads, bool condition) {
  uint32_t any;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.b32 %0, 1, 0, p; }"
               : "=r"(any) : "r"(barrier), "r"(threads), "r"(int(condition)) : "memory");
  return uniform(any);
}

// Between blocks. What a thread wrote or saw before an increment, whoever reads that count or a later one sees too.
AUTOGEMM_DEVICE uint64_t increment_in_order(unsigned long long* global) {
  uint64_t before;
  asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;" : "=l"(before) : "l"(global) : "memory");
  return before;
}
AUTOGEMM_DEVICE uint64_t load_acquiring(const unsigned long long* global) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(global) : "memory");
  return value;
}

// Dependent launch. Before the wait, a kernel may read only what no kernel in flight writes.
// Ours let the next start only after their own wait.
#if __CUDA_ARCH__ >= 900
AUTOGEMM_DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
AUTOGEMM_DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
#else
AUTOGEMM_DEVICE void wait_for_previous_kernel() {}
AUTOGEMM_DEVICE void let_next_kernel_start() {}
#endif

AUTOGEMM_DEVICE void prefetch_to_l1(const void* global) { asm volatile("prefetch.global.L1 [%0];" ::"l"(global)); }
AUTOGEMM_DEVICE void prefetch_to_l2(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

AUTOGEMM_DEVICE void copy_async_if(bool condition, float* shared, const float* global) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async.ca.shared.global [%1], [%2], 4; }"
               ::"r"(int(condition)), "r"(address_of(shared)), "l"(global) : "memory");
}
// 16 bytes, of which those past the first `bytes` are zeros.
AUTOGEMM_DEVICE void copy_async_if(bool condition, uint32_t to, const void* global, int bytes) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async.cg.shared.global [%1], [%2], 16, %3; }"
               ::"r"(int(condition)), "r"(to), "l"(global), "r"(bytes) : "memory");
}

// Four 8x8 matrices. Each eight lanes give the addresses of the rows of one.
template <bool TRANSPOSED = false>
AUTOGEMM_DEVICE void load_matrices(uint32_t (&to)[4], uint32_t row) {
  if constexpr (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
  }
}

// Fixes a value in registers at this point. Uses of an accumulator then stay behind the wait for its MMA,
// and an address is computed before a wait, not after it.
AUTOGEMM_DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
AUTOGEMM_DEVICE void pin(int32_t& x) { asm volatile("" : "+r"(x)::"memory"); }
AUTOGEMM_DEVICE void pin(uint32_t& x) { asm volatile("" : "+r"(x)::"memory"); }
template <class T>
AUTOGEMM_DEVICE void pin(T*& x) { asm volatile("" : "+l"(x)::"memory"); }
template <class T, int N>
AUTOGEMM_DEVICE void pin(T (&array)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pin(array[i]);
}

}  // namespace autogemm
