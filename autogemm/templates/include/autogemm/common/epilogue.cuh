// Applies an epilogue to a thread's sums. Kernels differ only in how they fetch its inputs and store its outputs.
//
// A Fusion, which Jinja writes, has the types Acc, Out, Value and Inputs, the counts OUTPUTS and PRODUCTS (two, if
// gated), and `apply(acc, up, inputs, scalars)`, which gives one element of each output.
#pragma once

#include "autogemm/common/arguments.cuh"

namespace autogemm {

// How an epilogue's input varies over the output: along N, along M, along both, or not at all.
enum class Kind { row, col, full, one };

template <Kind KIND, class T, int INDEX>
struct Input {
  using Type = T;
  static constexpr Kind kind = KIND;
  static constexpr int index = INDEX;

  AUTOGEMM_DEVICE static const T* at(const View& view, int batch, int row, int col) {
    constexpr bool along_m = KIND == Kind::col || KIND == Kind::full, along_n = KIND == Kind::row || KIND == Kind::full;
    return view.at<const T>(batch, along_m ? row : 0, along_n ? col : 0);
  }
};

template <class... Each>
struct InputList {
  static constexpr int count = sizeof...(Each), room = count ? count : 1;

  // How many of a kind there are before the input `index`, or in all.
  __host__ __device__ static constexpr int of_kind(Kind kind, int index = count) {
    return (0 + ... + (Each::kind == kind && Each::index < index));
  }

#pragma nv_exec_check_disable
  template <class F>
  __host__ __device__ __forceinline__ static void for_each(F visit) {
    (visit(Each{}), ...);
  }
};

// An input that is loaded ahead is held as bits: to convert it would be to wait for it.
template <class T>
AUTOGEMM_DEVICE uint32_t bits_at(const T* address) {
  return *reinterpret_cast<const BitsOf<T>*>(address);
}
template <class T>
AUTOGEMM_DEVICE float from_bits(uint32_t bits) {
  if constexpr (sizeof(T) == 2) {
    return widen(T{uint16_t(bits)});
  } else {
    return __uint_as_float(bits);
  }
}

template <class Fusion>
struct EpilogueArguments {
  bool is_aligned;  // every row of each output starts and ends on 16 bytes
  View out[Fusion::OUTPUTS], inputs[Fusion::Inputs::room];
  float scalars[AUTOGEMM_MAX_SCALARS];

  // Takes N elements from `sum_of(product, i)` and `input_of(input, i)` to `put(output, i, value)`.
  template <int N, class S, class I, class P>
  AUTOGEMM_DEVICE void apply(S sum_of, I input_of, P put) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      float given[Fusion::Inputs::room];
      Fusion::Inputs::for_each([&](auto input) { given[input.index] = input_of(input, i); });
      const auto result = Fusion::apply(sum_of(0, i), sum_of(Fusion::PRODUCTS - 1, i), given, scalars);
#pragma unroll
      for (int output = 0; output < Fusion::OUTPUTS; ++output) put(output, i, result.at[output]);
    }
  }
};

}  // namespace autogemm
