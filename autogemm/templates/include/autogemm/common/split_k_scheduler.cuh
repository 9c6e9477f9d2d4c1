// Shares out the K of the first tiles. Their steps are laid end to end, and cut into shares of even length.
//
// A split of K does so for all tiles, with so many shares for each. Stream-K does so for those that would be left
// over after the full waves, with at most one share for each cluster. They come first, so that their sums are added
// while the next tile loads.
#pragma once

#include "autogemm/common/partial_sums.cuh"
#include "autogemm/common/tile_scheduler.cuh"

namespace autogemm {

// A unit is a share, or after those a whole tile. What a share has of one tile is a piece, and it has one or two.
template <class Tiles>
struct SplitKScheduler : Tiles {
  using Tiles::CLUSTER, Tiles::steps, Tiles::units;
  static constexpr bool SPLITS_K = true;

  int shares, shared_tiles;
  bool is_stream_k;
  HostDivisor tile_steps, period_steps, period_shares;  // a share and a tile end together once in each period

  int describe(Host& host, int slots) {
    if (!Tiles::describe(host, slots)) return 0;
    const int tiles = units, splits = host.plan.splits;
    is_stream_k = splits == 0;
    shared_tiles = is_stream_k ? tiles % slots : splits > 1 ? tiles : 0;
    const int64_t count = is_stream_k ? stream_k_shares(shared_tiles, steps, slots) : int64_t{shared_tiles} * splits;
    const int64_t period_tiles = shared_tiles && count % shared_tiles ? shared_tiles : 1;
    if (!host.require(splits <= steps && double(count) * period_tiles * steps < INT_MAX / 2)) return 0;
    shares = count, units += shares - shared_tiles;
    tile_steps = HostDivisor::of(steps), period_steps = HostDivisor::of(period_tiles * steps);
    period_shares = HostDivisor::of(shares ? shares * period_tiles / shared_tiles : 1);
    return is_stream_k && shares > shared_tiles ? min(units, slots) : Tiles::fewest_clusters(slots);
  }

  // Room for the sums of every piece.
  int sum_slots() const { return shares + shared_tiles * is_staggered(); }

  AUTOGEMM_DEVICE Work first(const Shape& shape) const { return work(blockIdx.x / CLUSTER, shape); }

  // A share takes its later piece first. All that start a tile then read the same K at the same time, as do all that
  // end one, and so they meet in L2.
  template <class Gemm, class F>
  AUTOGEMM_DEVICE void for_each(const Gemm& gemm, Work next, F visit) const {
#pragma unroll 1
    while (true) {
      visit(next);
      if (next.unit < shares && start_of(next.unit) < next.tile * steps) {
        next = piece(next.unit, next.tile - 1, gemm.shape);
      } else {
        const int unit = next.unit + gridDim.x / CLUSTER;
        if (unit >= units) return;
        next = work(unit, gemm.shape);
      }
    }
  }

  AUTOGEMM_DEVICE bool is_shared(const Work& work) const { return work.unit < shares; }

  // They are counted from the end of the tile, where those lie that are done last.
  AUTOGEMM_DEVICE Pieces pieces_of(const Work& work) const {
    const int first = share_at(work.tile * steps), last = share_at((work.tile + 1) * steps - 1);
    return {first + work.tile * is_staggered(), last - first + 1, last - work.unit, is_staggered()};
  }

  // Stream-K cuts each tile at other steps, and so with other rounding. A tile therefore ends where one starts that
  // was moved back over it.
  AUTOGEMM_DEVICE int col_end(const Work& work, const Shape& shape) const {
    return end_of(work.col, shape.last_col, shape.n);
  }

 private:
  // To read a piece's sums takes about as long as two steps, so a tile is through soonest in sqrt(steps / 2) pieces.
  // Shares that straddle tiles leave one more piece each, and miss L2, which makes their steps a fifth slower.
  // `stream_k_pieces` in the family's persistent.py says the same.
  static int stream_k_shares(int tiles, int steps, int slots) {
    int pieces = 1;
    while (pieces < FAN_IN && 2 * pieces * (pieces + 1) < steps) ++pieces;
    if (tiles * pieces <= slots) return tiles * pieces;
    pieces = slots / tiles;
    return steps / pieces - int64_t{6} * steps * tiles / (5 * slots) > 8 ? slots : tiles * pieces;
  }

  __host__ __device__ bool is_staggered() const { return period_steps.value > steps; }
  AUTOGEMM_DEVICE int start_of(int share) const { return period_shares.quotient(share * period_steps.value); }
  AUTOGEMM_DEVICE int share_at(int step) const { return period_steps.quotient((step + 1) * period_shares.value - 1); }
  AUTOGEMM_DEVICE int end_of(int start, int last_start, int size) const {
    return is_stream_k && start < last_start ? min(last_start, size) : size;
  }

  AUTOGEMM_DEVICE Work work(int unit, const Shape& shape) const {
    const int tile = unit < shares ? tile_steps.quotient(start_of(unit + 1) - 1) : unit - shares + shared_tiles;
    return piece(unit, tile, shape);
  }

  AUTOGEMM_DEVICE Work piece(int unit, int tile, const Shape& shape) const {
    Work work = Tiles::whole(tile, shape);
    work.unit = unit, work.row_end = end_of(work.row, shape.last_row, shape.m);
    if (unit < shares) {
      const int first = max(start_of(unit) - tile * steps, 0);
      work.steps = {first, min(start_of(unit + 1) - tile * steps, steps) - first};
    }
    return work;
  }
};

}  // namespace autogemm
