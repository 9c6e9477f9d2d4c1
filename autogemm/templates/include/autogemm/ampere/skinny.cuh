// A GEMM for small M, where the weights stream through once. They take the MMA's 16-row side, so that eight rows of
// A waste nothing. It needs only sm_80's instructions.
//
// A block is TEAMS teams of TEAM_WARPS warps. The teams take turns along K, which keeps an SM busy on a narrow tile.
// A team's warps lie side by side along N: they share its rows of A, and each copies the weights that it multiplies.
#pragma once

#include "autogemm/ampere/loader.cuh"
#include "autogemm/ampere/team_epilogue.cuh"
#include "autogemm/common/grid_scheduler.cuh"

namespace autogemm::ampere {

// RESIDENTS blocks share an SM.
template <class Fusion, class Rows, class Loader, int TEAM_WARPS, int TEAMS, int STAGES, int RESIDENTS>
struct Skinny {
  using A = typename Loader::A;
  using B = typename Loader::B;
  static constexpr int THREADS = TEAMS * TEAM_WARPS * WARP, BLOCKS_PER_SM = RESIDENTS;
  static constexpr int TILE_M = A::rows, TILE_N = TEAM_WARPS * B::columns, TILE_K = TEAMS * A::depth;
  static constexpr int PRODUCTS = Fusion::PRODUCTS, STRIPS = B::columns / WARP_ROWS, PATCHES = TILE_M / 8;
  using Epilogue = TeamEpilogue<Fusion, TILE_M, TILE_N, TEAMS, THREADS>;
  using Accumulators = float[PRODUCTS][STRIPS][PATCHES][4];

  Shape shape;
  GridScheduler<TILE_M, TILE_N, TILE_K, Rows> scheduler;
  Loader loader;
  bool is_b_steady;  // no kernel in flight writes it
  Rows rows;
  typename Epilogue::Splits splits;
  EpilogueArguments<Fusion> fusion;

  struct Stage {
    A a;
    B b[TEAM_WARPS][PRODUCTS];
  };
  union Shared {
    Stage rings[TEAMS][STAGES];
    typename Epilogue::Shared sums;
  };
  static_assert(sizeof(Shared) <= 99 << 10, "sm_86, sm_89 and sm_120 have no more");

  AUTOGEMM_DEVICE void run(Shared& shared) const {
    const uint32_t warp = warp_index(), team = warp / TEAM_WARPS, seat = warp % TEAM_WARPS;
    Stage* const ring = uniform_pointer(shared.rings[threadIdx.x / (TEAM_WARPS * WARP)]);
    const Work work = scheduler.own_work(shape, rows);
    if (Rows::IS_GROUPED && work.row >= work.row_end) return;  // as do the other splits of its tile

    // A team sits out a step that starts past the end.
    const int k_end = min((work.steps.first + work.steps.count) * TILE_K, shape.k);
    const auto k_at = [&](int step) -> int { return (work.steps.first + step) * TILE_K + team * A::depth; };

    typename B::Source from_b[PRODUCTS];
#pragma unroll
    for (int i = 0; i < PRODUCTS; ++i) from_b[i] = loader.source_of_b(work, seat * B::columns, i);
    const auto load_b = [&](Stage& stage, int k) {
#pragma unroll
      for (int i = 0; i < PRODUCTS; ++i) stage.b[seat][i].load(from_b[i], k, k_end - k);
    };

    // Steady weights load while the kernel before still runs.
#pragma unroll 1
    for (int step = 0; is_b_steady && step < STAGES - 1 && k_at(step) < k_end; ++step) load_b(ring[step], k_at(step));
    wait_for_previous_kernel();

    const auto from_a = loader.source_of_a(work, rows);
    const auto load = [&](Stage& stage, int k, bool has_b) {
      if (k < k_end && !has_b) load_b(stage, k);
      if (k < k_end) stage.a.load(from_a, k, k_end - k);
      commit_copies();
    };
#pragma unroll 1
    for (int step = 0; step < STAGES - 1; ++step) load(ring[step], k_at(step), is_b_steady);

    const Epilogue epilogue(*this, work);
    Accumulators acc = {};
#pragma unroll 1
    for (int step = 0, full = 0, empty = STAGES - 1; step < work.steps.count; ++step) {
      wait_for_copies<STAGES - 2>();
      TEAM_WARPS == 1 ? __syncwarp() : __syncthreads();  // this stage has landed, and the one before has been read
      load(ring[empty], k_at(step + STAGES - 1), false);
      if (k_at(step) < k_end) multiply(acc, ring[full].a, ring[full].b[seat]);
      empty = full, full = full == STAGES - 1 ? 0 : full + 1;
    }
    let_next_kernel_start();
    epilogue.finish(*this, work, acc, shared.sums, team, seat * B::columns);
  }

  // One `ldmatrix` gives a patch of A for two MMAs along K, and every strip of weights meets every patch.
  AUTOGEMM_DEVICE static void multiply(Accumulators& acc, const A& activations, const B (&weights)[PRODUCTS]) {
    constexpr int ALL_STRIPS = PRODUCTS * STRIPS;
    typename B::Strip strips[ALL_STRIPS];
#pragma unroll
    for (int i = 0; i < ALL_STRIPS; ++i) strips[i] = weights[i / STRIPS].strip(i % STRIPS);
#pragma unroll
    for (int first = 0; first < A::depth / MMA_DEPTH; first += 2) {
      uint32_t left[4], right[PATCHES][4];
#pragma unroll
      for (int patch = 0; patch < PATCHES; ++patch) activations.fragments(right[patch], patch, first);
#pragma unroll
      for (int turn = 0; turn < 2 * ALL_STRIPS; ++turn) {
        const int half = turn / ALL_STRIPS, i = turn % ALL_STRIPS;
        strips[i].decode(left, first + half);
#pragma unroll
        for (int patch = 0; patch < PATCHES; ++patch) {
          mma<typename A::Element>(acc[i / STRIPS][i % STRIPS][patch], left, right[patch] + 2 * half);
        }
      }
    }
  }

  static int cluster_size(const Shape&) { return 1; }

  template <class Gemm>
  static void launch(Host& host, void (*kernel)(Gemm)) {
    Gemm gemm{};
    const dim3 grid = gemm.scheduler.describe(host);
    if (!host.require(host.shape.k < INT_MAX - (STAGES + 1) * TILE_K)) return;
    gemm.splits.describe(host, int64_t{grid.y} * grid.z);
    host.describe(gemm);
    gemm.is_b_steady = host.plan.overlap == AUTOGEMM_LOADS_EARLY && host.reads_b_in_place();
    host.launch(kernel, grid, THREADS, sizeof(Shared), 1, gemm);
  }
};

}  // namespace autogemm::ampere
