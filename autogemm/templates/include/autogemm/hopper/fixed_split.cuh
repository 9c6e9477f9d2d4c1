// A split of K that keeps batch invariance. Each piece is summed from zero, and the sums are added in order.
// For few rows the blocks of a cluster take a piece each, and for many rows one block takes them in turn.
#pragma once

#include "autogemm/hopper/main_loop.cuh"

namespace autogemm::hopper {

// The cuts depend on K alone, and fall between the steps of any kernel. The last piece is never empty, and
// has all of a short K, which so gets the bits of a kernel with no pieces. problem/rules.py has UNCUT_K too.
template <int PIECES, int DEPTH>
struct FixedSplit {
  static constexpr int COUNT = PIECES, TILE_K = DEPTH, GRAIN = 512, UNCUT_K = 2048;
  static constexpr int STEPS_PER_GRAIN = GRAIN / DEPTH;
  static_assert(GRAIN % DEPTH == 0);

  AUTOGEMM_DEVICE static Steps piece(int index, int steps) {
    if (steps <= UNCUT_K / DEPTH) return {0, index == COUNT - 1 ? steps : 0};
    const auto cut = [&](int at) { return min(at * ceil_div(steps, STEPS_PER_GRAIN) / COUNT * STEPS_PER_GRAIN, steps); };
    return {cut(index), cut(index + 1) - cut(index)};
  }
};

// For a cluster, whose epilogue adds the blocks' sums in the order of their ranks.
template <class Grid, class Split>
struct PieceScheduler : Grid {
  dim3 describe(Host& host) {
    const bool none_is_empty = host.shape.k > max(Split::UNCUT_K, (Split::COUNT - 1) * Split::GRAIN);
    host.require(host.shape.splits == Split::COUNT && none_is_empty);
    return Grid::describe(host);
  }

  template <class Rows>
  AUTOGEMM_DEVICE Work own_work(const Shape& shape, const Rows& rows) const {
    Work work = Grid::own_work(shape, rows);
    work.steps = Split::piece(blockIdx.x, ceil_div(shape.k, Split::TILE_K));
    return work;
  }
};

// For one block. It takes a second set of accumulators.
template <class Loop, class Split>
struct PiecewiseLoop : Loop {
  template <class Stage, int PARTS, int N, class Reader, class F>
  AUTOGEMM_DEVICE static void run(Operands<Stage>& at, float (&acc)[PARTS][N], Work work, Reader& reader, F on_issued) {
    const int steps = work.steps.count;
#pragma unroll 1
    for (int index = 0; index < Split::COUNT; ++index) {
      work.steps = Split::piece(index, steps);
      if (work.steps.count == 0) continue;
      float sums[PARTS][N] = {};
      Loop::run(at, sums, work, reader, [&] {
        if (index == Split::COUNT - 1) on_issued();
      });
#pragma unroll
      for (int i = 0; i < PARTS * N; ++i) acc[i / N][i % N] += sums[i / N][i % N];
    }
  }
};

}  // namespace autogemm::hopper
