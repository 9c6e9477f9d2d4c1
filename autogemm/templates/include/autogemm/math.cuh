// The primitives of an epilogue, in fp32. All are branch-free, and treat NaN and infinity as torch does.
#pragma once

#include <stdint.h>

namespace autogemm {

template <int N, class T = float>
struct Values {
  T at[N];
};

// The 16-bit types, by their bits: cuda_fp16.h and cuda_bf16.h would double the time of a build.
struct fp16 {
  uint16_t bits;
};
struct bf16 {
  uint16_t bits;
};

__device__ __forceinline__ float widen(float x) { return x; }
__device__ __forceinline__ float widen(bf16 x) { return __uint_as_float(uint32_t{x.bits} << 16); }
__device__ __forceinline__ float widen(fp16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// Two values rounded to a 16-bit type, `low` first in memory.
__device__ __forceinline__ uint32_t pack(bf16, float low, float high) {
  uint32_t bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}
__device__ __forceinline__ uint32_t pack(fp16, float low, float high) {
  uint32_t bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

// sm_75 converts no pairs, and nothing to bf16.
__device__ __forceinline__ fp16 narrow_on_turing(fp16 half, float x) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(x));
  return half;
}
__device__ __forceinline__ bf16 narrow_on_turing(bf16, float x) {
  const uint32_t bits = __float_as_uint(x);
  return {uint16_t(x == x ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : 0x7FFF)};
}

template <class T, class From>
__device__ __forceinline__ T narrow(From x) {
  if constexpr (sizeof(T) == 2) {
#if __CUDA_ARCH__ < 800
    return narrow_on_turing(T{}, x);
#else
    return T{static_cast<uint16_t>(pack(T{}, x, 0))};
#endif
  } else {
    return x;
  }
}

namespace op {

constexpr float LOG2_E = 1.44269504f;

__device__ __forceinline__ float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ __forceinline__ float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float add(float a, float b) { return a + b; }
__device__ __forceinline__ float sub(float a, float b) { return a - b; }
__device__ __forceinline__ float mul(float a, float b) { return a * b; }
__device__ __forceinline__ float div(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));  // `/` would call a subroutine
  return a;
}
#if __CUDA_ARCH__ < 800
__device__ __forceinline__ float maximum(float a, float b) { return a > b || a != a ? a : b; }
__device__ __forceinline__ float minimum(float a, float b) { return a < b || a != a ? a : b; }
#else
__device__ __forceinline__ float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
__device__ __forceinline__ float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif
__device__ __forceinline__ float neg(float x) { return -x; }
__device__ __forceinline__ float abs(float x) { return fabsf(x); }
__device__ __forceinline__ float exp(float x) { return exp2(x * LOG2_E); }
__device__ __forceinline__ float rsqrt(float x) { return rsqrtf(x); }
__device__ __forceinline__ float erf(float x) { return erff(x); }
__device__ __forceinline__ float tanh(float x) { return tanhf(x); }
__device__ __forceinline__ float sigmoid(float x) { return reciprocal(1 + exp2(x * -LOG2_E)); }
__device__ __forceinline__ float relu_grad(float g, float x) { return x <= 0 ? 0 : g; }
__device__ __forceinline__ float bf16(float x) { return widen(narrow<autogemm::bf16>(x)); }
__device__ __forceinline__ float fp16(float x) { return widen(narrow<autogemm::fp16>(x)); }

// A minimax fit of log2 of the tail, which falls for ever: one special function, where erf takes two.
// The absolute error is under 7e-6, a thirtieth of fp16's rounding at 0.5.
__device__ __forceinline__ float normal_cdf(float x) {
  const float z = fabsf(x);
  const float inner = fmaf(z, fmaf(z, -0.00032765773f, 0.006116979f), -0.049994145f);
  const float tail = exp2(fmaf(z, fmaf(z, fmaf(z, inner, -0.4610667f), -1.1507342f), -1));
  return x < 0 ? tail : 1 - tail;
}

}  // namespace op
}  // namespace autogemm
