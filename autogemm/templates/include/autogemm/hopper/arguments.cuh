// What the host passes to a kernel. It is kept small: each line of it is a miss in the constant cache.
#pragma once

#include <limits.h>

#include <type_traits>

#include "autogemm.h"
#include "autogemm/hopper/ptx.cuh"
#include "autogemm/math.cuh"

namespace autogemm::hopper {

template <class T>
__host__ __device__ constexpr T ceil_div(T a, T b) {
  return a / b + (a % b != 0);
}

// Divides numbers below 2^31 by a multiplication. Finding the first tile would otherwise take 0.5 us.
struct HostDivisor {
  uint32_t value, multiplier, shift;

  static HostDivisor of(uint32_t value) {
    uint32_t shift = 31;
    while (uint64_t{1} << (shift - 31) < value) ++shift;
    return {value, uint32_t(ceil_div<uint64_t>(uint64_t{1} << shift, value)), shift};
  }
  AUTOGEMM_DEVICE uint32_t quotient(uint32_t n) const { return uint64_t{n} * multiplier >> shift; }
};

struct View {
  void* data;
  autogemm_strides stride;

  template <class T>
  AUTOGEMM_DEVICE T* at(int batch, int row, int col) const {
    return static_cast<T*>(data) + (batch * stride.batch + row * stride.row + col * stride.col);
  }
};

// TMA takes six times as long over a row past the edge as over a real one. So a tile at the edge may be moved
// back to `last_row` or `last_col`. It then overlaps its neighbour, and both store the same bits.
struct Shape {
  int m, n, k, batch, splits;
  int last_row = INT_MAX, last_col = INT_MAX;
};

// The k-steps that one split of K takes. None is empty, since the host declines more splits than steps.
struct Steps {
  int first, count;
};

// Divided on the host, since a division takes a kernel 100 ns before its first load.
struct StepShares {
  int each, extra;

  static StepShares of(int steps, int splits) { return {steps / splits, steps % splits}; }
  AUTOGEMM_DEVICE Steps operator[](int split) const {
    return {split * each + min(split, extra), each + (split < extra)};
  }
};

// One tile, and its share of K.
struct Work {
  int unit;
  int batch, b_batch;  // a grouped GEMM's group picks only the B
  int row, col, row_end;
  Steps steps;
  int k_first = 0, depth = 0;  // of a group along K
};

// Which row of the output a row of the work is, unless the GEMM is routed.
struct SameRows {
  AUTOGEMM_DEVICE int operator[](int row) const { return row; }
};

// An operand's tensor map, and where in it a tile starts.
struct Source {
  const CUtensorMap& map;
  int row, batch, k;
};

template <int B_COUNT>
struct Operands {
  CUtensorMap a, b[B_COUNT];
  int a_batch_step, b_batch_step[B_COUNT], b_widths[B_COUNT];  // an operand that is broadcast has a step of 0
  int a_tile_bytes;  // less than a whole tile's, where A has fewer rows

  AUTOGEMM_DEVICE Source rows_of_a(const Work& work) const {
    return {a, work.row, work.batch * a_batch_step, work.k_first};
  }

  // The B that are not a gated GEMM's two products lie side by side. No tile straddles two.
  template <int PRODUCTS>
  AUTOGEMM_DEVICE Source columns_of_b(const Work& work, int which) const {
    int col = work.col;
    while (PRODUCTS == 1 && which < B_COUNT - 1 && col >= b_widths[which]) col -= b_widths[which++];
    return {b[which], col, work.b_batch * b_batch_step[which], work.k_first};
  }
};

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

template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 1, uint8_t, std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>>;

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

// A Fusion, which Jinja writes, has the types Out and Inputs, the counts OUTPUTS and PRODUCTS (two, if
// gated), and `apply(products, inputs, scalars)`, which gives one element of each output.
template <class Fusion>
struct EpilogueArguments {
  bool is_aligned;  // every row of each output starts and ends on 16 bytes
  View out[Fusion::OUTPUTS], inputs[Fusion::Inputs::room];
  float scalars[AUTOGEMM_MAX_SCALARS];
};

}  // namespace autogemm::hopper
