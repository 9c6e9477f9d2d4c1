// Which tile a persistent block takes next. Every role of a block walks the same sequence on its own.
#pragma once

#include "autogemm/hopper/arguments.cuh"

namespace autogemm::hopper {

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

struct DeviceDivisor {
  uint32_t value;

  AUTOGEMM_DEVICE static DeviceDivisor of(uint32_t value) { return {value}; }
  AUTOGEMM_DEVICE uint32_t quotient(uint32_t n) const { return n / value; }
};

// Tiles that run at once form a band, and so share operands in L2. Alternate bands run backwards, and
// start on what the last one left there.
template <class Divisor>
struct Bands {
  Divisor tiles_each, width, last_width;
  uint32_t length, whole_bands, along_n;

#pragma nv_exec_check_disable
  __host__ __device__ static Bands of(uint32_t down, uint32_t across, uint32_t swizzle, uint32_t along_n) {
    const uint32_t sideways = along_n ? across : down, length = along_n ? down : across;
    const uint32_t width = swizzle < sideways ? swizzle : sideways, last_width = (sideways - 1) % width + 1;
    return {Divisor::of(width * length), Divisor::of(width), Divisor::of(last_width), length,
            sideways / width, along_n};
  }

  // Down M, and across N.
  AUTOGEMM_DEVICE int2 place(uint32_t tile) const {
    const uint32_t band = tiles_each.quotient(tile), index = tile - band * tiles_each.value;
    const Divisor this_width = band < whole_bands ? width : last_width;
    const uint32_t step = this_width.quotient(index), sideways = band * width.value + index - step * this_width.value;
    const uint32_t forwards = band % 2 ? length - 1 - step : step;
    return along_n ? make_int2(forwards, sideways) : make_int2(sideways, forwards);
  }
};

// A unit is one split of K for one tile of each block in a cluster.
struct TileOrder {
  int units;
  int down, across, swizzle;  // in the clusters' tiles of one matrix
  HostDivisor splits, tiles;
  Bands<HostDivisor> bands;
  StepShares steps;

  static TileOrder of(int units, int down, int across, int k_steps, const autogemm_plan& plan) {
    const auto bands = Bands<HostDivisor>::of(down, across, plan.swizzle, plan.raster);
    return {units, down, across, plan.swizzle, HostDivisor::of(plan.splits), HostDivisor::of(down * across), bands,
            StepShares::of(k_steps, plan.splits)};
  }
};

struct Work {
  int unit;
  int batch, b_batch;  // a grouped GEMM's group picks only the B
  int row, col, row_end;
  Steps steps;
};

template <int TILE_M, int TILE_N, int CLUSTER_M, int CLUSTER_N>
struct Schedule {
  static constexpr int CLUSTER = CLUSTER_M * CLUSTER_N, SPAN_M = TILE_M * CLUSTER_M, SPAN_N = TILE_N * CLUSTER_N;

  AUTOGEMM_DEVICE static int2 origin(int2 place, int rank) {
    return {place.x * SPAN_M + rank % CLUSTER_M * TILE_M, place.y * SPAN_N + rank / CLUSTER_M * TILE_N};
  }

  AUTOGEMM_DEVICE static Work work(int unit, int rank, const Shape& shape, const TileOrder& order) {
    const int tile = order.splits.quotient(unit), batch = order.tiles.quotient(tile);
    const int2 at = origin(order.bands.place(tile - batch * order.tiles.value), rank);
    const Steps steps = order.steps[unit - tile * order.splits.value];
    return {unit, batch, batch, min(at.x, shape.last_row), min(at.y, shape.last_col), shape.m, steps};
  }

  // No block is launched without work, and it is found while the barriers are being set up.
  AUTOGEMM_DEVICE static Work first(const Shape& shape, const TileOrder& order) {
    return work(blockIdx.x / CLUSTER, blockIdx.x % CLUSTER, shape, order);
  }

  template <class F>
  AUTOGEMM_DEVICE static void for_each(Work next, const Shape& shape, const TileOrder& order, F visit) {
#pragma unroll 1
    while (true) {
      visit(next);
      const int unit = next.unit + gridDim.x / CLUSTER;
      if (unit >= order.units) return;
      next = work(unit, blockIdx.x % CLUSTER, shape, order);
    }
  }

  // Units are counted as the offsets are read. Offsets that fall or pass M are clamped, so none can
  // lead outside the tensors.
  template <class F>
  AUTOGEMM_DEVICE static void for_each_in_groups(const View& ends, const Shape& shape, const TileOrder& order,
                                                 F visit) {
    int unit = blockIdx.x / CLUSTER, first_unit = 0, first_row = 0;
#pragma unroll 1
    for (int group = 0; group < shape.batch; ++group) {
      const int row_end = max(first_row, min(*ends.at<const int32_t>(0, 0, group), shape.m));
      const int down = ceil_div(row_end - first_row, SPAN_M), unit_end = first_unit + down * order.across;
#pragma unroll 1
      for (; unit < unit_end; unit += gridDim.x / CLUSTER) {
        const auto bands = Bands<DeviceDivisor>::of(down, order.across, order.swizzle, order.bands.along_n);
        const int2 at = origin(bands.place(unit - first_unit), blockIdx.x % CLUSTER);
        visit(Work{unit, 0, group, first_row + at.x, min(at.y, shape.last_col), row_end, order.steps[0]});
      }
      first_unit = unit_end, first_row = row_end;
    }
  }
};

}  // namespace autogemm::hopper
