// A block for each split of each tile. The grid is (splits, tiles across N, tiles down M x batch), so that finding
// a tile takes no division.
#pragma once

#include "autogemm/common/host.cuh"

namespace autogemm {

// Tile `index` of all groups' rows, for a block that takes only one. A whole warp looks, at 32 groups a time,
// and clamps the offsets as RowGroupScheduler does. Past the last tile, it gives one with no rows.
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

template <int TILE_M, int TILE_N, int TILE_K, class Rows>
struct GridScheduler {
  StepShares steps;
  uint32_t down;  // the tiles that read each B; of groups, an estimate

  dim3 describe(Host& host) {
    const Shape& shape = host.shape;
    const int tiles = ceil_div(shape.m, TILE_M), across = ceil_div(shape.n, TILE_N);
    const int k_steps = ceil_div(shape.k, TILE_K);
    const int64_t most_in_groups = (shape.m + int64_t{min(shape.batch, shape.m)} * (TILE_M - 1)) / TILE_M;
    const int64_t row_tiles = Rows::IS_GROUPED ? most_in_groups : int64_t{tiles} * shape.batch;
    host.require(host.plan.splits > 0 && shape.splits <= k_steps && across < 65536 && row_tiles < 65536);
    steps = StepShares::of(k_steps, shape.splits), down = Rows::IS_GROUPED ? ceil_div(2 * tiles, shape.batch) : tiles;
    return dim3(shape.splits, across, row_tiles);
  }

  AUTOGEMM_DEVICE Work own_work(const Shape& shape, const Rows& rows) const {
    Work work{};
    work.col = min(int(blockIdx.y) * TILE_N, shape.last_col), work.steps = steps[blockIdx.x];
    if constexpr (Rows::IS_GROUPED) {
      wait_for_previous_kernel();  // it may have written the offsets
      find_in_groups<TILE_M>(work, rows.ends, shape, blockIdx.z);
    } else {
      work.batch = work.b_batch = shape.batch == 1 ? 0 : blockIdx.z / down;
      work.row = min(int(blockIdx.z - work.batch * down) * TILE_M, shape.last_row), work.row_end = shape.m;
    }
    return work;
  }
};

}  // namespace autogemm
