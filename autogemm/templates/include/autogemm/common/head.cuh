// One row of a head, for an epilogue whose columns depend on each other, as RoPE's do.
//
// Four neighbouring lanes share a row of an accumulator, and each holds two of every eight columns. So a column's
// neighbour is in the same thread, as is the column half a head away, and only a mean needs the other lanes.
#pragma once

#include "autogemm/common/arguments.cuh"

namespace autogemm {

template <int WIDTH>
struct HeadRow {
  static constexpr int HELD = WIDTH / 4;
  float at[HELD];

  HeadRow() = default;
  AUTOGEMM_DEVICE HeadRow(float value) {
#pragma unroll
    for (float& each : at) each = value;
  }

  template <class F>
  AUTOGEMM_DEVICE static HeadRow of(F value_at) {
    HeadRow row;
#pragma unroll
    for (int i = 0; i < HELD; ++i) row.at[i] = value_at(i);
    return row;
  }

  template <float (*OP)(float)>
  AUTOGEMM_DEVICE static HeadRow each(const HeadRow& x) {
    return of([&](int i) { return OP(x.at[i]); });
  }
  template <float (*OP)(float, float)>
  AUTOGEMM_DEVICE static HeadRow each(const HeadRow& x, const HeadRow& y) {
    return of([&](int i) { return OP(x.at[i], y.at[i]); });
  }

  AUTOGEMM_DEVICE static HeadRow swap_pairs(const HeadRow& x) {
    return of([&](int i) { return x.at[i ^ 1]; });
  }
  AUTOGEMM_DEVICE static HeadRow swap_halves(const HeadRow& x) {
    return of([&](int i) { return x.at[i ^ HELD / 2]; });
  }
  AUTOGEMM_DEVICE static HeadRow head_mean(const HeadRow& x) {
    float sum = 0;
#pragma unroll
    for (float each : x.at) sum += each;
    return sum_of_row(sum) * (1.f / WIDTH);
  }
};

}  // namespace autogemm
