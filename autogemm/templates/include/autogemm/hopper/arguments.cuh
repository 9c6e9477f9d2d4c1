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

// An operand's tensor map, and the batch to ask it for: one that is broadcast has a single matrix.
struct Source {
  const CUtensorMap& map;
  int row, batch;
};

template <int B_COUNT>
struct Operands {
  CUtensorMap a, b[B_COUNT];
  int a_last_batch, b_last_batch[B_COUNT], b_widths[B_COUNT];
  int a_tile_bytes;  // less than a whole tile's, where A has fewer rows

  AUTOGEMM_DEVICE void prefetch_maps() const {
    prefetch(a);
    for (const CUtensorMap& map : b) prefetch(map);
  }
  AUTOGEMM_DEVICE Source rows_of_a(int row, int batch) const { return {a, row, min(batch, a_last_batch)}; }
  AUTOGEMM_DEVICE Source columns_of_b(int which, int col, int batch) const {
    return {b[which], col, min(batch, b_last_batch[which])};
  }

  // Where the B lie side by side. No tile straddles two.
  AUTOGEMM_DEVICE Source columns_of_parts(int col, int batch) const {
    int which = 0;
    while (which < B_COUNT - 1 && col >= b_widths[which]) col -= b_widths[which++];
    return columns_of_b(which, col, batch);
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
  static constexpr int row_vectors = (0 + ... + (Each::kind == Kind::row));

  // Which of the row vectors the input `index` is.
  __host__ __device__ static constexpr int row_slot(int index) {
    return (0 + ... + (Each::kind == Kind::row && Each::index < index));
  }

#pragma nv_exec_check_disable
  template <class F>
  __host__ __device__ __forceinline__ static void for_each(F visit) {
    (visit(Each{}), ...);
  }
};

// A Fusion, which Jinja writes, has the types Out and Inputs, the counts OUTPUTS and PRODUCTS (two, if
// gated), and `apply(products, inputs, scalars)`, which gives one element of each output.
template <class Fusion>
struct EpilogueArguments {
  bool is_aligned;  // every row of each output starts and ends on 16 bytes
  View out[Fusion::OUTPUTS], inputs[Fusion::Inputs::room];
  float scalars[AUTOGEMM_MAX_SCALARS];
};

}  // namespace autogemm::hopper
