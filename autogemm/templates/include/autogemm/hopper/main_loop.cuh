// A consumer warpgroup's pass over K.
//
// The MMA takes 64 rows of a "left" tile and the whole of a "right" one. A Loop, which Jinja writes, has
//   Left, Right, Mma    the two Tiles and the instruction
//   PART_BYTES          from one accumulator's 64 rows of the left tile to the next one's
//   RIGHT_OFFSET        from the start of a k-block to its right tile
//   BLOCK_BYTES, BLOCKS the size of a k-block, and how many a stage holds
//   CLUSTER             how many blocks fill this one's stages
#pragma once

#include "autogemm/hopper/pipeline.cuh"

namespace autogemm::hopper {

// Element i of a thread's accumulator lies at this row of its warp's 16, and at this column.
AUTOGEMM_DEVICE int fragment_row(int i) { return lane_index() / 4 + i / 2 % 2 * 8; }
AUTOGEMM_DEVICE int fragment_col(int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }

template <class Loop>
class MainLoop {
 public:
  // `left_offset` is this warpgroup's, within the left tile.
  AUTOGEMM_DEVICE MainLoop(const void* stages, int left_offset)
      : base_((address_of(stages) & 0x3FFFF) / 16), left_offset_(left_offset / 16) {}

  // Keeps one stage's MMAs in flight while it issues the next. `on_issued` is called after the last.
  template <class Acc, int PARTS, int N, int STAGES, class F>
  AUTOGEMM_DEVICE void multiply(Acc (&acc)[PARTS][N], Cursor<STAGES>& ring, int steps, F on_issued) const {
    uint32_t previous = 0;
    pin(acc);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      ring.wait_until_full();
      begin_mmas();
#pragma unroll
      for (int mma = 0; mma < Loop::BLOCKS * MMAS_PER_K_BLOCK; ++mma) {
#pragma unroll
        for (int part = 0; part < PARTS; ++part) issue(acc[part], ring.stage, mma, part, true);
      }
      commit_mmas();
      wait_for_mmas<1>();
      if (step > 0) release(previous);
      previous = ring.empty();
    }
    on_issued();
    wait_for_mmas<0>();
    pin(acc);
    release(previous);
  }

  // fp8 MMAs add in about 14 bits, so each k-block is summed apart, and then promoted into fp32.
  // `scales_of(stage)` gives a function from a part and an element's index to its scale.
  template <int PARTS, int N, int STAGES, class S, class F>
  AUTOGEMM_DEVICE void multiply_promoting(float (&acc)[PARTS][N], Cursor<STAGES>& ring, int steps, S scales_of,
                                          F on_issued) const {
    float partial[N];
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      ring.wait_until_full();
      const auto scale = scales_of(ring.stage);
#pragma unroll
      for (int turn = 0; turn < Loop::BLOCKS * PARTS; ++turn) {
        const int block = turn / PARTS, part = turn % PARTS;
        pin(partial);
        begin_mmas();
#pragma unroll
        for (int mma = 0; mma < MMAS_PER_K_BLOCK; ++mma) {
          issue(partial, ring.stage, block * MMAS_PER_K_BLOCK + mma, part, mma > 0);
        }
        commit_mmas();
        wait_for_mmas<0>();
        pin(partial);
        if (turn == Loop::BLOCKS * PARTS - 1) release(ring.empty());
#pragma unroll
        for (int i = 0; i < N; ++i) acc[part][i] += partial[i] * scale(part, i);
      }
    }
    on_issued();
  }

  // For a warpgroup whose rows all lie past the end: it leaves the tensor cores to the others.
  template <int STAGES>
  AUTOGEMM_DEVICE void sit_out(Cursor<STAGES>& ring, int steps) const {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      ring.wait_until_full();
      __syncwarp();
      release(ring.empty());
    }
  }

 private:
  template <class Acc, int N>
  AUTOGEMM_DEVICE void issue(Acc (&acc)[N], int stage, int mma, int part, bool accumulate) const {
    const uint32_t block = base_ + (stage * Loop::BLOCKS + mma / MMAS_PER_K_BLOCK) * (Loop::BLOCK_BYTES / 16);
    const uint32_t left = block + left_offset_ + part * (Loop::PART_BYTES / 16);
    const uint32_t right = block + Loop::RIGHT_OFFSET / 16;
    Loop::Mma::issue(acc, Loop::Left::descriptor(left, mma % MMAS_PER_K_BLOCK),
                     Loop::Right::descriptor(right, mma % MMAS_PER_K_BLOCK), accumulate);
  }

  // Each warp tells every block that fills the stage.
  AUTOGEMM_DEVICE static void release(uint32_t empty) {
    if constexpr (Loop::CLUSTER == 1) {
      if (lane_index() == 0) arrive(empty);
    } else {
      if (lane_index() < Loop::CLUSTER) arrive_in_peer(empty, lane_index());
    }
  }

  uint32_t base_, left_offset_;  // in the descriptors' units of 16 bytes
};

struct Unscaled {
  AUTOGEMM_DEVICE auto operator()(int) const {
    return [](int, int) { return 1.f; };
  }
};

// For a left tile that is A. `row` is the first of this warp's 16, within the tile.
template <int PARTS, int ROWS>
AUTOGEMM_DEVICE auto scales_by_row(const BlockScales<ROWS>& scales, int row) {
  Values<2 * PARTS> mine;
#pragma unroll
  for (int i = 0; i < 2 * PARTS; ++i) mine.at[i] = scales.a[row + i / 2 * MMA_ROWS + fragment_row(2 * i)] * scales.b;
  return [=](int part, int i) { return mine.at[2 * part + i / 2 % 2]; };
}

// For a right tile that is A.
template <int ROWS>
AUTOGEMM_DEVICE auto scales_by_column(const BlockScales<ROWS>& scales) {
  Values<ROWS / 4> mine;
#pragma unroll
  for (int i = 0; i < ROWS / 4; ++i) mine.at[i] = scales.a[fragment_col(i / 2 * 4 + i % 2)] * scales.b;
  return [=](int, int i) { return mine.at[i / 4 * 2 + i % 2]; };
}

}  // namespace autogemm::hopper
