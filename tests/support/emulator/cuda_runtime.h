// As much of CUDA's language and runtime as the hopper family's headers use. The card has four SMs.
#pragma once

#include <cmath>
#include <type_traits>

#include "threads.h"

#define __CUDA_ARCH__ 900
#define __CUDA_ARCH_LIST__ 900
#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct int2 { int x, y; };
struct uint2 { unsigned x, y; };
struct float2 { float x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
inline int2 make_int2(int x, int y) { return {x, y}; }

template <class A, class B> constexpr std::common_type_t<A, B> min(A a, B b) { return a < b ? a : b; }
template <class A, class B> constexpr std::common_type_t<A, B> max(A a, B b) { return a > b ? a : b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline uint32_t __byte_perm(uint32_t low, uint64_t high, uint32_t picks) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) word |= ((high << 32 | low) >> (picks >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
  return word;
}
inline uint32_t __vabsdiffu4(uint32_t a, uint32_t b) {
  uint32_t word = 0;
  for (int bit = 0; bit < 32; bit += 8) word |= abs(uint8_t(a >> bit) - uint8_t(b >> bit)) << bit;
  return word;
}
inline uint32_t __cvta_generic_to_shared(const void* at) { return static_cast<const uint8_t*>(at) - emulator::shared; }
template <class T> T atomicAdd(T* to, T more) { return __sync_fetch_and_add(to, more); }
template <class T, class U>
T atomicCAS(T* word, U seen, U value) { return __sync_val_compare_and_swap(word, seen, value); }

inline void __syncwarp() { emulator::of_all_lanes(0); }
template <class T> T __shfl_sync(unsigned, T value, int lane) {
  return __builtin_bit_cast(T, emulator::of_all_lanes(__builtin_bit_cast(uint32_t, value))[lane % 32]);
}
template <class T> T __shfl_xor_sync(unsigned all, T value, int distance) {
  return __shfl_sync(all, value, threadIdx.x ^ distance);
}
template <class T> T __shfl_up_sync(unsigned all, T value, int distance) {
  return __shfl_sync(all, value, threadIdx.x - (threadIdx.x % 32 >= distance ? distance : 0));
}
inline int __reduce_add_sync(unsigned, uint32_t value) {
  const uint32_t* words = emulator::of_all_lanes(value);
  for (int lane = value = 0; lane < 32; ++lane) value += words[lane];
  return value;
}
inline uint32_t __ballot_sync(unsigned all, bool holds) { return __reduce_add_sync(all, holds << threadIdx.x % 32); }

inline bool meet(int barrier, int threads, bool holds) {
  emulator::Barrier& named = emulator::cluster.named[emulator::self->rank][barrier];
  return named.any[named.sync(threads, holds)];
}
inline bool __syncthreads_or(bool holds) { return meet(0, blockDim.x, holds); }
inline void __syncthreads() { __syncthreads_or(false); }

using cudaError_t = int;
using cudaStream_t = void*;
enum { cudaSuccess, cudaLaunchAttributeClusterDimension, cudaLaunchAttributeProgrammaticStreamSerialization };

struct cudaLaunchAttribute {
  int id;
  struct {
    dim3 clusterDim;
    int programmaticStreamSerializationAllowed;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

#define cudaGetDevice(device) (*(device) = 0)
#define cudaSetDevice(device) 0
#define cudaFuncSetAttribute(...) 0
#define cudaDeviceGetAttribute(...) 1
#define cudaOccupancyMaxActiveClusters(clusters, kernel, config) (*(clusters) = 4 / (config)->gridDim.x, 0)
#define cudaGetDriverEntryPoint(name, found, ...) (*(found) = reinterpret_cast<void*>(cuTensorMapEncodeTiled))
// The kernel and its arguments have their types only where this is called.
#define cudaLaunchKernelExC(config, ...) \
  emulator::launch((config)->gridDim, (config)->blockDim, cluster.x, [&] { kernel(args...); })
