// Which tile a persistent block takes next. Every role of a block walks the same sequence on its own.
#pragma once

#include "autogemm/common/host.cuh"

namespace autogemm {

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

// Whole tiles of a batch of matrices. Other schedulers derive from it, and replace what they do otherwise.
// A unit is one tile for each block in a cluster, and a step is DEPTH of K. A loader may add EXTRA_STEPS.
// One that SPLITS_K also has `sum_slots`, `is_shared` and `pieces_of`, as SplitKScheduler does.
template <int ROWS, int COLS, int DEPTH, int CLUSTER_ROWS, int CLUSTER_COLS, int EXTRA_STEPS = 0>
struct TileScheduler {
  static constexpr int TILE_M = ROWS, TILE_N = COLS, TILE_K = DEPTH, CLUSTER_M = CLUSTER_ROWS, CLUSTER_N = CLUSTER_COLS;
  static constexpr int CLUSTER = CLUSTER_M * CLUSTER_N, SPAN_M = TILE_M * CLUSTER_M, SPAN_N = TILE_N * CLUSTER_N;
  static constexpr bool GROUPS_ROWS = false, SPLITS_K = false;

  int units, steps;
  int down, across, swizzle;  // in the clusters' tiles of one matrix
  HostDivisor tiles;
  Bands<HostDivisor> bands;

  // Gives how many clusters to launch, of the `slots` that can run at once, or 0 to decline.
  int describe(Host& host, int slots) {
    const Shape& shape = host.shape;
    down = ceil_div(shape.m, SPAN_M), across = ceil_div(shape.n, SPAN_N);
    return order(host, double(down) * across * shape.batch) ? fewest_clusters(slots) : 0;
  }

  // No block is launched without work, and it is found while the barriers are being set up.
  AUTOGEMM_DEVICE Work first(const Shape& shape) const { return whole(blockIdx.x / CLUSTER, shape); }

  template <class Gemm, class F>
  AUTOGEMM_DEVICE void for_each(const Gemm& gemm, Work next, F visit) const {
#pragma unroll 1
    while (true) {
      visit(next);
      const int unit = next.unit + gridDim.x / CLUSTER;
      if (unit >= units) return;
      next = whole(unit, gemm.shape);
    }
  }

  AUTOGEMM_DEVICE int col_end(const Work&, const Shape& shape) const { return shape.n; }

 protected:
  // More would end no sooner, and draw more power.
  int fewest_clusters(int slots) const { return ceil_div(units, ceil_div(units, slots)); }

  AUTOGEMM_DEVICE Work whole(int tile, const Shape& shape) const {
    const int batch = tiles.quotient(tile);
    const int2 at = origin(bands.place(tile - batch * tiles.value), blockIdx.x % CLUSTER);
    Work work{tile, batch, batch, min(at.x, shape.last_row), min(at.y, shape.last_col), shape.m, {0, steps}};
    work.tile = tile;
    return work;
  }

  bool order(Host& host, double count) {
    const autogemm_plan& plan = host.plan;
    if (!host.require(count < INT_MAX / 2)) return false;
    units = count, steps = ceil_div(plan.k, TILE_K) + EXTRA_STEPS;
    swizzle = plan.swizzle, tiles = HostDivisor::of(down * across);
    bands = Bands<HostDivisor>::of(down, across, plan.swizzle, plan.raster);
    return true;
  }

  AUTOGEMM_DEVICE static int2 origin(int2 place, int rank) {
    return {place.x * SPAN_M + rank % CLUSTER_M * TILE_M, place.y * SPAN_N + rank / CLUSTER_M * TILE_N};
  }
};

// Groups of rows. Units are counted as the offsets are read. Offsets that fall or pass M are clamped, so none can
// lead outside the tensors.
template <class Tiles>
struct RowGroupScheduler : Tiles {
  using Tiles::CLUSTER, Tiles::SPAN_M, Tiles::across;
  static constexpr bool GROUPS_ROWS = true;

  int describe(Host& host, int slots) {
    this->down = ceil_div(host.shape.m, SPAN_M), across = ceil_div(host.shape.n, Tiles::SPAN_N);
    const double most_units = (double(this->down) + host.shape.batch) * across;
    return this->order(host, most_units) ? min(this->units, slots) : 0;
  }

  AUTOGEMM_DEVICE Work first(const Shape&) const { return {}; }

  template <class Gemm, class F>
  AUTOGEMM_DEVICE void for_each(const Gemm& gemm, const Work&, F visit) const {
    const Shape& shape = gemm.shape;
    const View& ends = gemm.rows.ends;
    int unit = blockIdx.x / CLUSTER, first_unit = 0, first_row = 0;
#pragma unroll 1
    for (int group = 0; group < shape.batch; ++group) {
      const int row_end = max(first_row, min(*ends.at<const int32_t>(0, 0, group), shape.m));
      const int down = ceil_div(row_end - first_row, SPAN_M), unit_end = first_unit + down * across;
#pragma unroll 1
      for (; unit < unit_end; unit += gridDim.x / CLUSTER) {
        const auto bands = Bands<DeviceDivisor>::of(down, across, this->swizzle, this->bands.along_n);
        const int2 at = Tiles::origin(bands.place(unit - first_unit), blockIdx.x % CLUSTER);
        visit(Work{unit, 0, group, first_row + at.x, min(at.y, shape.last_col), row_end, {0, this->steps}});
      }
      first_unit = unit_end, first_row = row_end;
    }
  }
};

// Groups along K, which are the batch. An empty one takes a step too, of which nothing is kept.
template <class Tiles>
struct DepthGroupScheduler : Tiles {
  template <class Gemm, class F>
  AUTOGEMM_DEVICE void for_each(const Gemm& gemm, const Work& first, F visit) const {
    const View& ends = gemm.rows.ends;
    const int k = gemm.shape.k;
    const auto end_of = [&](int group) { return group < 0 ? 0 : min(max(*ends.at<const int32_t>(0, 0, group), 0), k); };
    Tiles::for_each(gemm, first, [&](Work work) {
      work.k_first = end_of(work.batch - 1), work.depth = max(end_of(work.batch) - work.k_first, 0);
      work.steps = {0, max(ceil_div(work.depth, Tiles::TILE_K), 1)};
      visit(work);
    });
  }
};

}  // namespace autogemm
