// Applies an epilogue to a thread's sums. Kernels differ only in how they fetch its inputs and store its outputs.
//
// A Fusion, which Jinja writes, has the types Acc, Out, Value, Inputs and Outputs, the counts OUTPUTS and PRODUCTS
// (two, if gated), and `apply(acc, up, inputs, scalars)`, which gives one element of each output. Where it has heads
// of HEAD columns, `apply` takes and gives a HeadRow for each element.
#pragma once

#include "autogemm/common/head.cuh"

namespace autogemm {

// How an epilogue's input varies over the output: along N, along M, along both, not at all, or along M and
// within a head.
enum class Kind { row, col, full, one, head };

template <Kind KIND, class T, int INDEX>
struct Input {
  using Type = T;
  static constexpr Kind kind = KIND;
  static constexpr int index = INDEX;
  static constexpr bool is_matrix = KIND == Kind::full || KIND == Kind::head;

  AUTOGEMM_DEVICE static const T* at(const View& view, int batch, int row, int col) {
    constexpr bool along_m = is_matrix || KIND == Kind::col, along_n = is_matrix || KIND == Kind::row;
    return view.at<const T>(batch, along_m ? row : 0, along_n ? col : 0);
  }
};

enum class Form { matrix, row_sum, col_sum };

template <Form FORM, class T, int INDEX>
struct Output {
  using Type = T;
  static constexpr Form form = FORM;
  static constexpr int index = INDEX;
  static constexpr bool is_sum = FORM != Form::matrix;
};

template <class... Each>
struct List {
#pragma nv_exec_check_disable
  template <class F>
  __host__ __device__ __forceinline__ static void for_each(F visit) {
    (visit(Each{}), ...);
  }
};

template <class... Each>
struct OutputList : List<Each...> {
  static constexpr bool has_sums = (Each::is_sum || ...);
};

template <class... Each>
struct InputList : List<Each...> {
  static constexpr int count = sizeof...(Each), room = count ? count : 1;

  // How many of a kind there are before the input `index`, or in all.
  __host__ __device__ static constexpr int of_kind(Kind kind, int index = count) {
    return (0 + ... + (Each::kind == kind && Each::index < index));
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
  bool is_aligned;  // every row of each matrix among the outputs starts and ends on 16 bytes
  View out[Fusion::OUTPUTS], inputs[Fusion::Inputs::room];
  float scalars[AUTOGEMM_MAX_SCALARS];

  // Takes N elements from `sum_of(product, i)` and `input_of(input, i)` to `put(output, i, value)`.
  template <int N, class S, class I, class P>
  AUTOGEMM_DEVICE void apply(S sum_of, I input_of, P put) const {
    if constexpr (Fusion::HEAD > 0) {
      apply_to_heads<N>(sum_of, input_of, put);
    } else {
      apply_to_elements<N>(sum_of, input_of, put);
    }
  }

 private:
  // The elements are in the order of an accumulator, and make whole heads.
  template <int N, class S, class I, class P>
  AUTOGEMM_DEVICE void apply_to_heads(S sum_of, I input_of, P put) const {
    using Row = HeadRow<Fusion::HEAD>;
#pragma unroll
    for (int row = 0; row < N / Row::HELD; ++row) {
      const auto element = [&](int i) { return row / 2 * 2 * Row::HELD + row % 2 * 2 + i / 2 * 4 + i % 2; };
      const auto sums = [&](int product) { return Row::of([&](int i) { return sum_of(product, element(i)); }); };
      Row given[Fusion::Inputs::room];
      Fusion::Inputs::for_each([&](auto input) {
        given[input.index] = Row::of([&](int i) { return input_of(input, element(i)); });
      });
      const auto result = Fusion::apply(sums(0), sums(Fusion::PRODUCTS - 1), given, scalars);
#pragma unroll
      for (int i = 0; i < Fusion::OUTPUTS * Row::HELD; ++i) {
        put(i / Row::HELD, element(i % Row::HELD), result.at[i / Row::HELD].at[i % Row::HELD]);
      }
    }
  }

  template <int N, class S, class I, class P>
  AUTOGEMM_DEVICE void apply_to_elements(S sum_of, I input_of, P put) const {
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
