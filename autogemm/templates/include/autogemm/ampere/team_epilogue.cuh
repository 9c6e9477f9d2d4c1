// Adds up the sums of a block's teams in shared memory, and those of a tile's splits of K in the workspace.
//
// Each split leaves its sums there and is counted. The last to arrive adds all of them, its own too, in the order
// of K, and the others just end. So no block waits for another, and the bits do not depend on which is last.
#pragma once

#include "autogemm/ampere/ptx.cuh"
#include "autogemm/common/counter.cuh"
#include "autogemm/common/host.cuh"
#include "autogemm/common/reduction.cuh"

namespace autogemm::ampere {

// A tile leaves as runs, four neighbours in a row, which the THREADS take in turn.
template <class Fusion, int TILE_M, int TILE_N, int TEAMS, int THREADS>
class TeamEpilogue {
  using Sums = Quad<float>;
  static constexpr int PRODUCTS = Fusion::PRODUCTS, RUNS_PER_ROW = TILE_N / 4, RUNS = TILE_M * RUNS_PER_ROW;

 public:
  using Shared = Sums[TEAMS][PRODUCTS][TILE_M][RUNS_PER_ROW + 1];  // the spare run spreads a patch over the banks

  // The workspace of a call.
  struct Splits {
    Sums (*partials)[PRODUCTS][RUNS];  // of each split of each tile
    Counter first;

    void describe(Host& host, int64_t tiles) {
      if (host.shape.splits == 1 || !host.require(host.shape.splits <= FAN_IN)) return;
      partials = static_cast<decltype(partials)>(host.take_workspace(tiles * host.shape.splits * sizeof(*partials)));
      first = {static_cast<unsigned long long*>(host.take_workspace(tiles * sizeof(*first.word))), Counter::draw_tag()};
    }
    AUTOGEMM_DEVICE Counter counter() const { return {first.word + tile(), first.tag}; }
  };

  // Comes before the main loop, so that what it reads arrives with the first stage.
  template <class Gemm>
  AUTOGEMM_DEVICE TeamEpilogue(const Gemm& gemm, const Work& work) : first_(gemm, work, threadIdx.x) {
    if (gemm.shape.splits > 1 && threadIdx.x == 0) seen_ = load_relaxed(gemm.splits.counter().word);
  }

  // Takes the accumulators of a warp, which have N down their rows, from the tile's column `col` on.
  template <class Gemm, int STRIPS, int PATCHES>
  AUTOGEMM_DEVICE void finish(const Gemm& gemm, const Work& work, const float (&acc)[PRODUCTS][STRIPS][PATCHES][4],
                              Shared& shared, int team, int col) const {
    const int splits = gemm.shape.splits, runs = min(TILE_M, work.row_end - work.row) * RUNS_PER_ROW;
    const Counter counter = gemm.splits.counter();
    if (splits > 1 && threadIdx.x == 0) counter.open(seen_);
    __syncthreads();  // the sums take the place of the stages
#pragma unroll
    for (int i = 0; i < PRODUCTS * STRIPS * PATCHES * 4; ++i) {
      const int product = i / (STRIPS * PATCHES * 4), strip = i / (PATCHES * 4) % STRIPS, own = i % (PATCHES * 4);
      float* const row = shared[team][product][fragment_col(own)][0].at;
      row[col + strip * WARP_ROWS + fragment_row(own)] = acc[product][strip][own / 4][own % 4];
    }
    __syncthreads();
    const auto of_team = [&](int team, int product, uint32_t run) {
      return shared[team][product][run / RUNS_PER_ROW][run % RUNS_PER_ROW];
    };
    if (splits == 1) return store(gemm, work, runs, TEAMS, of_team);

    const auto partials = gemm.splits.partials + int64_t{tile()} * splits;
#pragma unroll 1
    for (int run = threadIdx.x; run < runs; run += THREADS) {
      Sums sums[1][PRODUCTS];
      add(sums, run, runs, TEAMS, of_team);
#pragma unroll
      for (int product = 0; product < PRODUCTS; ++product) partials[blockIdx.x][product][run] = sums[0][product];
    }
    __syncthreads();
    if (!__syncthreads_or(threadIdx.x == 0 && counter.arrive() == splits - 1)) return;
    if (threadIdx.x == 0) counter.wipe();
    const auto of_split = [&](int split, int product, uint32_t run) { return partials[split][product][run]; };
    store(gemm, work, runs, splits, of_split);
  }

 private:
  // The runs that a thread finishes in one go, so that their latencies overlap.
  static constexpr int MOST_AT_ONCE = ceil_div(4, PRODUCTS * Fusion::Inputs::room);
  static constexpr int AT_ONCE = RUNS < MOST_AT_ONCE * THREADS ? ceil_div(RUNS, THREADS) : MOST_AT_ONCE;

  struct Group {
    Run<Fusion> runs[AT_ONCE];

    template <class Gemm>
    AUTOGEMM_DEVICE Group(const Gemm& gemm, Work work, uint32_t first) {
      work.row_end = min(work.row_end, work.row + TILE_M);
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        const uint32_t run = first + i * THREADS;
        const int row = work.row + run / RUNS_PER_ROW, col = work.col + run % RUNS_PER_ROW * 4;
        runs[i] = Run<Fusion>(gemm.fusion, work, gemm.rows, row, col, gemm.shape.n);
      }
    }
  };

  AUTOGEMM_DEVICE static uint32_t tile() { return blockIdx.z * gridDim.y + blockIdx.y; }

  // Adds the `shares` of a thread's runs from `first` on, in order. A batch of their loads is in flight at once.
  template <int N, class F>
  AUTOGEMM_DEVICE static void add(Sums (&sums)[N][PRODUCTS], uint32_t first, uint32_t runs, int shares, F share_of) {
    constexpr int EACH = N * PRODUCTS, BATCH = ceil_div(8, EACH);
#pragma unroll
    for (int i = 0; i < EACH; ++i) sums[i % N][i / N] = {};
#pragma unroll 1
    for (int batch = 0; batch < shares; batch += BATCH) {
#pragma unroll
      for (int i = 0; i < BATCH * EACH; ++i) {
        const int share = batch + i / EACH, product = i / N % PRODUCTS;
        const uint32_t run = first + i % N * THREADS;
        sums[i % N][product] += share < shares && run < runs ? share_of(share, product, run) : Sums{};
      }
    }
  }

  template <class Gemm, class F>
  AUTOGEMM_DEVICE void store(const Gemm& gemm, const Work& work, int runs, int shares, F share_of) const {
    Group group = first_;
#pragma unroll 1
    for (int first = threadIdx.x; first < runs;) {
      Sums sums[AT_ONCE][PRODUCTS];
      add(sums, first, runs, shares, share_of);
      store_runs(gemm.fusion, group.runs, sums);
      if (AT_ONCE * THREADS >= RUNS || (first += AT_ONCE * THREADS) >= runs) return;
      group = Group(gemm, work, first);
    }
  }

  Group first_;
  uint64_t seen_ = 0;  // in the tile's counter
};

}  // namespace autogemm::ampere
