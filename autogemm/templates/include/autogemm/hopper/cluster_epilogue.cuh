// The epilogue of a cluster that splits K: its blocks send their sums into each other's shared memory.
//
// Accumulators have N down their rows. Patch p is finished by the block of rank p % splits, in whose shared memory
// it has the p / splits-th run of `splits` partial sums, one from each rank.
#pragma once

#include "autogemm/common/host.cuh"
#include "autogemm/common/reduction.cuh"
#include "autogemm/hopper/ptx.cuh"

namespace autogemm::hopper {

// SPARE partials follow those that are needed, for the MMAs to read on into.
template <class EpilogueFusion, int TILE_M, int TILE_N, int SPARE>
struct ClusterEpilogue {
  using Fusion = EpilogueFusion;
  using Acc = typename Fusion::Acc;
  static constexpr int PRODUCTS = Fusion::PRODUCTS, WARPS = ceil_div(TILE_N, MMA_ROWS) * 4;
  static constexpr int STRIPS = ceil_div(TILE_N, WARP_ROWS), PATCHES_PER_STRIP = TILE_M / 8;
  static constexpr int PATCHES = STRIPS * PATCHES_PER_STRIP;
  using Accumulators = Acc[PRODUCTS][TILE_M / 2];
  using Partial = Quad<Acc>[PRODUCTS][WARP];
  using Shared = Partial[PATCHES + MAX_CLUSTER + SPARE];

  AUTOGEMM_DEVICE static int rank() { return blockIdx.x; }

  // Sets up the barrier that counts the peers' sums in.
  AUTOGEMM_DEVICE static void expect_partials(uint32_t arrived, int splits) {
    const int partials = ceil_div(max(PATCHES - rank(), 0), splits) * splits;
    init_barrier(arrived, 1);
    arrive_expecting(arrived, partials * sizeof(Partial));
    publish_barriers();
  }

  // Comes before the main loop, so that the inputs of the first patches arrive with the first stage.
  template <class Gemm>
  AUTOGEMM_DEVICE ClusterEpilogue(const Gemm& gemm, const Work& work, int warp)
      : first_(gemm, work, warp), warp_(warp), owner_(uint32_t(warp * PATCHES_PER_STRIP) % gemm.shape.splits) {
    pin(owner_);
  }

  template <class Gemm>
  AUTOGEMM_DEVICE void finish(const Gemm& gemm, const Work& work, const Accumulators& acc, Shared& gathered,
                              const uint64_t& arrived) const {
    const int splits = gemm.shape.splits;
    exchange(acc, gathered, arrived, splits);
    first_.finish(gemm, gathered);
    constexpr int STRIDE = PatchGroup::SIZE * WARPS;
#pragma unroll 1
    for (int slot = warp_ + STRIDE; STRIDE < PATCHES && slot * splits + rank() < PATCHES; slot += STRIDE) {
      PatchGroup(gemm, work, slot).finish(gemm, gathered);
    }
  }

 private:
  // The patches that a warp finishes in one go, so that their latencies overlap.
  struct PatchGroup {
    static constexpr int SIZE = PATCHES_PER_STRIP < 4 ? PATCHES_PER_STRIP : 4;
    static constexpr int PARTIAL_WORDS = sizeof(Partial) / sizeof(Acc);
    int words[SIZE];  // where among the gathered partials this lane's runs start
    Run<Fusion> runs[SIZE];

    // A patch has N down its rows, so a lane gathers its run from the quads of four others.
    // A patch past the last lies past the tile's last column, and is read and dropped.
    template <class Gemm>
    AUTOGEMM_DEVICE PatchGroup(const Gemm& gemm, const Work& work, int first_slot) {
      const int m = lane_index() / 4, n = lane_index() % 4 * 4;
#pragma unroll
      for (int i = 0; i < SIZE; ++i) {
        const uint32_t partial = (first_slot + i * WARPS) * gemm.shape.splits, patch = partial + rank();
        const int row = work.row + patch % PATCHES_PER_STRIP * 8 + m;
        const int col = work.col + patch / PATCHES_PER_STRIP * WARP_ROWS + n;
        words[i] = (patch < PATCHES ? partial : 0) * PARTIAL_WORDS + (n % 8 * 4 + m / 2) * 4 + n / 8 * 2 + m % 2;
        runs[i] = Run<Fusion>(gemm.fusion, work, gemm.rows, row, col, min(work.col + TILE_N, gemm.shape.n));
      }
      pin(words);
    }

    template <class Gemm>
    AUTOGEMM_DEVICE void finish(const Gemm& gemm, const Shared& gathered) const {
      const Acc* partials = gathered[0][0][0].at;
      Quad<Acc> sums[SIZE][PRODUCTS] = {};
#pragma unroll 1
      for (int rank = 0; rank < gemm.shape.splits; ++rank, partials += PARTIAL_WORDS) {
#pragma unroll
        for (int i = 0; i < SIZE * PRODUCTS; ++i) {
          const Acc* run = partials + words[i % SIZE] + i / SIZE * 4 * WARP;
          sums[i % SIZE][i / SIZE] += {run[0], run[16], run[32], run[48]};
        }
      }
      store_runs(gemm.fusion, runs, sums);
    }
  };

  AUTOGEMM_DEVICE void exchange(const Accumulators& acc, Shared& gathered, const uint64_t& barrier, int splits) const {
    int owner = owner_, partial = warp_ * PATCHES_PER_STRIP - owner + rank();
    const auto for_each_quad = [&](auto put) {
#pragma unroll
      for (int patch = 0; patch < PATCHES_PER_STRIP && warp_ < STRIPS; ++patch) {
#pragma unroll
        for (int i = 0; i < PRODUCTS; ++i) put(gathered[partial][i] + lane_index(), Quad<Acc>::of(acc[i], patch));
        if (++owner == splits) owner = 0, partial += splits;
      }
    };
    if (splits == 1) {  // st.async needs a real cluster
      for_each_quad([](Quad<Acc>* to, Quad<Acc> quad) { *to = quad; });
      sync_threads(1, WARPS * WARP);
    } else {
      const uint32_t arrived = address_of(&barrier);
      for_each_quad([&](Quad<Acc>* to, Quad<Acc> quad) {
        send(in_peer(address_of(to), owner), quad.bits(), in_peer(arrived, owner));
      });
      wait(arrived, 0);  // a block ends only when all its partials are in, so none goes to one that is gone
    }
  }

  PatchGroup first_;
  int warp_, owner_;  // and the rank that finishes its first patch
};

}  // namespace autogemm::hopper
