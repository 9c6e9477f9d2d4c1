// The instructions that a pipeline of sm_80 is made of, under plain names.
#pragma once

#include "autogemm/common/arguments.cuh"

namespace autogemm::ampere {

constexpr int MMA_DEPTH = 16;

// 16 bytes, or else zeros: then nothing is read. A copy of only some bytes would take five more instructions.
AUTOGEMM_DEVICE void copy_vector_if(bool condition, uint32_t to, const void* global, bool is_zeros = false) {
  asm volatile("{ .reg .pred p, z; setp.ne.b32 p, %0, 0; setp.ne.b32 z, %3, 0;"
               "@p cp.async.cg.shared.global [%1], [%2], 16, z; }"
               ::"r"(int(condition)), "r"(to), "l"(global), "r"(int(is_zeros)) : "memory");
}

// Closes a group of this thread's copies; and waits until all but the latest PENDING groups have landed.
AUTOGEMM_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING>
AUTOGEMM_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// What other blocks may be changing. Nothing waits for it before its use.
AUTOGEMM_DEVICE uint64_t load_relaxed(const unsigned long long* global) {
  uint64_t value;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(global) : "memory");
  return value;
}

// As `uniform`, of a pointer into shared memory.
template <class T>
AUTOGEMM_DEVICE T* uniform_pointer(T* shared) {
  return static_cast<T*>(__cvta_shared_to_generic(uniform(address_of(shared))));
}

// One instruction, spelled so that the compiler keeps no 64-bit product for each line of a tile.
AUTOGEMM_DEVICE const uint8_t* line_at(const uint8_t* first, uint32_t line, uint32_t pitch) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(first) : "r"(line), "r"(pitch));
  return first;
}

// Adds the product of a 16x16 matrix and a 16x8 one.
template <class T>
AUTOGEMM_DEVICE void mma(float (&sums)[4], const uint32_t (&left)[4], const uint32_t* right) {
#define AUTOGEMM_MMA(TYPES)                                                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col." TYPES " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                                  \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))
  if constexpr (std::is_same_v<T, bf16>) AUTOGEMM_MMA("f32.bf16.bf16.f32");
  if constexpr (std::is_same_v<T, fp16>) AUTOGEMM_MMA("f32.f16.f16.f32");
#undef AUTOGEMM_MMA
}

}  // namespace autogemm::ampere
