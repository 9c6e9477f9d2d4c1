// Which tile a persistent block takes next. Every role of a block walks the same sequence on its own.
#pragma once

#include "autogemm/hopper/arguments.cuh"

namespace autogemm::hopper {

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

  // For groups along K, which are the batch. An empty one takes a step too, of which nothing is kept.
  template <int STEP_DEPTH>
  AUTOGEMM_DEVICE static Work within_group(Work work, const View& ends, int k) {
    const auto end_of = [&](int group) { return group < 0 ? 0 : min(max(*ends.at<const int32_t>(0, 0, group), 0), k); };
    work.k_first = end_of(work.batch - 1), work.depth = max(end_of(work.batch) - work.k_first, 0);
    work.steps = {0, max(ceil_div(work.depth, STEP_DEPTH), 1)};
    return work;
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

// Tile `index` of all groups' rows, for a block that takes only one. A whole warp looks, at 32 groups a time,
// and clamps the offsets as the walk above does. Past the last tile, it gives one with no rows.
template <int TILE_M>
AUTOGEMM_DEVICE void find_in_groups(Work& work, const View& ends, const Shape& shape, int index) {
  const auto scan = [](int value, auto combine) {
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
      const int before = __shfl_up_sync(~0u, value, distance);
      if (lane_index() >= distance) value = combine(value, before);
    }
    return value;
  };
  const auto end_of = [&](int group) { return *ends.at<const int32_t>(0, 0, min(group, shape.batch - 1)); };
  prefetch_to_l1(ends.at<const int32_t>(0, 0, min(8 * lane_index(), shape.batch - 1)));
  work.row = work.row_end = 0;
#pragma unroll 1
  for (int first = 0, rows_before = 0; first < shape.batch; first += WARP) {
    const int own_end = max(rows_before, min(end_of(first + lane_index()), shape.m));
    const int end = scan(own_end, [](int a, int b) { return max(a, b); });
    const int previous = __shfl_up_sync(~0u, end, 1), start = lane_index() ? previous : rows_before;
    const int tiles = ceil_div(end - start, TILE_M), so_far = scan(tiles, [](int a, int b) { return a + b; });
    if (const uint32_t reached = __ballot_sync(~0u, so_far > index)) {
      const int lane = __ffs(reached) - 1;
      work.b_batch = first + lane, work.row_end = __shfl_sync(~0u, end, lane);
      work.row = __shfl_sync(~0u, start + (index - so_far + tiles) * TILE_M, lane);
      return;
    }
    index -= __shfl_sync(~0u, so_far, WARP - 1), rows_before = __shfl_sync(~0u, end, WARP - 1);
  }
}

}  // namespace autogemm::hopper
