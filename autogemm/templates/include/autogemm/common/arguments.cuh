// What the host passes to a kernel. It is kept small: each line of it is a miss in the constant cache.
#pragma once

#include <limits.h>
#include <type_traits>

#include "autogemm.h"
#include "autogemm/common/ptx.cuh"
#include "autogemm/math.cuh"

namespace autogemm {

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
// back to `last_row` or `last_col`. It then overlaps its neighbour, and any that both store are the same bits.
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
  int tile = 0;                // in the scheduler's order
};

template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 1, uint8_t, std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>>;

}  // namespace autogemm
