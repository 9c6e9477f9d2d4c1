// Which tile a persistent block takes next. Every role of a block walks the same sequence on its own.
#pragma once

#include "autogemm/hopper/arguments.cuh"

namespace autogemm::hopper {

// A unit is one split of K for one tile of each block in a cluster.
struct TileOrder {
  int down, across;  // the clusters' tiles in one matrix
  int band, along_n;
  int units;
  StepShares steps;
};

struct Work {
  int unit;
  int batch, b_batch;  // a grouped GEMM's group picks only the B
  int row, col, row_end;
  Steps steps;
};

// Tiles that run at once form a band, and so share operands in L2. Alternate bands run backwards, and
// start on what the last one left there.
AUTOGEMM_DEVICE int2 place_in_bands(uint32_t tile, uint32_t down, uint32_t across, const TileOrder& order) {
  const uint32_t width = order.along_n ? across : down, length = order.along_n ? down : across;
  const uint32_t full_band = min(order.band, width);
  const uint32_t band = tile < full_band * length ? 0 : tile / (full_band * length), start = band * full_band;
  const uint32_t this_band = min(full_band, width - start), index = tile - start * length;
  const uint32_t step = index / this_band, sideways = start + index - step * this_band;
  const uint32_t forwards = band % 2 ? length - 1 - step : step;
  return order.along_n ? make_int2(forwards, sideways) : make_int2(sideways, forwards);
}

template <int TILE_M, int TILE_N, int CLUSTER_M, int CLUSTER_N>
struct Schedule {
  static constexpr int CLUSTER = CLUSTER_M * CLUSTER_N, SPAN_M = TILE_M * CLUSTER_M, SPAN_N = TILE_N * CLUSTER_N;

  AUTOGEMM_DEVICE static int2 origin(int2 place, int rank) {
    return {place.x * SPAN_M + rank % CLUSTER_M * TILE_M, place.y * SPAN_N + rank / CLUSTER_M * TILE_N};
  }

  AUTOGEMM_DEVICE static Work work(uint32_t unit, int rank, const Shape& shape, const TileOrder& order) {
    const uint32_t splits = shape.splits, tiles = order.down * order.across;
    const uint32_t tile = splits == 1 ? unit : unit / splits, batch = shape.batch == 1 ? 0 : tile / tiles;
    const int2 at = origin(place_in_bands(tile - batch * tiles, order.down, order.across, order), rank);
    return {int(unit), int(batch), int(batch), min(at.x, shape.last_row), min(at.y, shape.last_col), shape.m,
            order.steps[unit - tile * splits]};
  }

  template <class F>
  AUTOGEMM_DEVICE static void for_each(const Shape& shape, const TileOrder& order, F visit) {
#pragma unroll 1
    for (int unit = blockIdx.x / CLUSTER; unit < order.units; unit += gridDim.x / CLUSTER) {
      visit(work(unit, blockIdx.x % CLUSTER, shape, order));
    }
  }

  // Units are counted as the offsets are read. Offsets that fall or pass M are clamped, so none can
  // lead outside the tensors.
  template <class F>
  AUTOGEMM_DEVICE static void for_each_in_groups(const Shape& shape, const TileOrder& order, const View& ends, F visit) {
    int unit = blockIdx.x / CLUSTER, first_unit = 0, first_row = 0;
#pragma unroll 1
    for (int group = 0; group < shape.batch; ++group) {
      const int row_end = max(first_row, min(*ends.at<const int32_t>(0, 0, group), shape.m));
      const int down = ceil_div(row_end - first_row, SPAN_M), unit_end = first_unit + down * order.across;
#pragma unroll 1
      for (; unit < unit_end; unit += gridDim.x / CLUSTER) {
        const int2 at = origin(place_in_bands(unit - first_unit, down, order.across, order), blockIdx.x % CLUSTER);
        visit(Work{unit, 0, group, first_row + at.x, min(at.y, shape.last_col), row_end, order.steps[0]});
      }
      first_unit = unit_end, first_row = row_end;
    }
  }
};

}  // namespace autogemm::hopper
