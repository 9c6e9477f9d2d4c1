// A split of K whose sums wait in the workspace for a second kernel: blocks that waited for each other could
// deadlock on a GPU that another stream is using.
#pragma once

#include "autogemm/common/reduction.cuh"
#include "autogemm/common/tile_scheduler.cuh"

namespace autogemm {

constexpr int REDUCE_WARPS = 4;

template <class Gemm>
__global__ void __launch_bounds__(REDUCE_WARPS * WARP) reduce_split_k(const __grid_constant__ Gemm gemm) {
  gemm.scheduler.reduce(gemm);
}

// Sums lie as threads hold them: [unit][rank][16 rows][product][patch][lane]. A wide store fixes which of the two
// banks of registers a sum lies in. IS_CROSSED puts each opposite the partial sum that a promoting loop adds to it.
template <class Tiles, class Fusion, bool IS_CROSSED>
struct SplitKScheduler : Tiles {
  using Sums = Quad<typename Fusion::Acc>;
  using Tiles::CLUSTER;
  static constexpr bool SPLITS_K = true;
  static constexpr int PRODUCTS = Fusion::PRODUCTS, PATCHES = Tiles::TILE_N / 8, STRIPS = Tiles::TILE_M / WARP_ROWS;
  static constexpr int QUADS_PER_STRIP = PRODUCTS * PATCHES * WARP, BLOCKS_PER_TILE = STRIPS * PATCHES / REDUCE_WARPS;
  static constexpr int64_t QUADS_PER_UNIT = CLUSTER * STRIPS * QUADS_PER_STRIP;
  static_assert(STRIPS * PATCHES % REDUCE_WARPS == 0);

  void* take_partials(Host& host) const {
    if (!host.require(reducing_blocks() <= INT_MAX)) return nullptr;
    return host.take_workspace(this->units * QUADS_PER_UNIT * sizeof(Sums));
  }

  // Takes a warp's sums in place of the epilogue. `first_row` is within the tile.
  template <class Gemm, class Acc, int PARTS, int N>
  AUTOGEMM_DEVICE void hand_over(const Gemm& gemm, const Work& work, Acc (&acc)[PARTS][N], int first_row) const {
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      const int row = first_row + part * MMA_ROWS;
      if (work.row + row >= work.row_end) break;
      Sums* to = place(gemm.partials, work.unit, blockIdx.x % CLUSTER, row / WARP_ROWS);
#pragma unroll
      for (int patch = 0; patch < PRODUCTS * PATCHES; ++patch) {
        to[patch * WARP] = IS_CROSSED ? Sums::of(acc[part], patch).crossed() : Sums::of(acc[part], patch);
      }
    }
  }

  template <class Gemm>
  void finish(Host& host, const Gemm& gemm) const {
    host.launch(reduce_split_k<Gemm>, reducing_blocks(), REDUCE_WARPS * WARP, 0, 1, gemm);
  }

  // A warp for each patch.
  template <class Gemm>
  AUTOGEMM_DEVICE void reduce(const Gemm& gemm) const {
    const int tile = blockIdx.x / BLOCKS_PER_TILE;
    const int unit = tile / CLUSTER * gemm.shape.splits, rank = tile % CLUSTER;
    const int index = blockIdx.x % BLOCKS_PER_TILE * REDUCE_WARPS + threadIdx.x / WARP;
    const int strip = index / PATCHES, patch = index % PATCHES;
    const Work work = this->work(unit, rank, gemm.shape);
    const int first_row = work.row + strip * WARP_ROWS, first_col = work.col + patch * 8;
    const int row = first_row + fragment_row(lane_index() % 2 * 2), col = first_col + lane_index() % 4 / 2 * 4;
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (first_row >= gemm.shape.m || first_col >= gemm.shape.n) return;
    const Run<Fusion> run[] = {{gemm.fusion, work, gemm.rows, row, col, gemm.shape.n}};
    const Sums* from = place(gemm.partials, unit, rank, strip) + patch * WARP;
    Sums sums[1][PRODUCTS] = {};
#pragma unroll 8
    for (int split = 0; split < gemm.shape.splits; ++split) {
#pragma unroll
      for (int i = 0; i < PRODUCTS; ++i) sums[0][i] += from[split * QUADS_PER_UNIT + i * PATCHES * WARP];
    }
#pragma unroll
    for (Sums& sum : sums[0]) sum = IS_CROSSED ? sum.crossed().to_run() : sum.to_run();
    store_runs(gemm.fusion, run, sums);
  }

 private:
  int64_t reducing_blocks() const { return int64_t{this->units} / this->splits.value * CLUSTER * BLOCKS_PER_TILE; }
  AUTOGEMM_DEVICE static Sums* place(void* partials, int unit, int rank, int strip) {
    Sums* const of_unit = static_cast<Sums*>(partials) + unit * QUADS_PER_UNIT;
    return of_unit + (rank * STRIPS + strip) * QUADS_PER_STRIP + lane_index();
  }
};

}  // namespace autogemm
