// A consumer warpgroup's pass over K.
//
// The MMA takes 64 rows of a "left" tile and the whole of a "right" one. B is the left one in a swapped kernel.
// A consumer has PARTS accumulators, whose rows of the left tile lie PART_BYTES apart.
#pragma once

#include "autogemm/hopper/packed.cuh"

namespace autogemm::hopper {

// Element i of a thread's accumulator lies at this row of its warp's 16, and at this column.
AUTOGEMM_DEVICE int fragment_row(int i) { return lane_index() / 4 + i / 2 % 2 * 8; }
AUTOGEMM_DEVICE int fragment_col(int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }

// CLUSTER blocks fill this one's stages.
template <class Stage, int STAGES, bool IS_SWAPPED, int PART_BYTES, int CLUSTER>
class MainLoop {
  using Left = std::conditional_t<IS_SWAPPED, typename Stage::B, typename Stage::A>;
  using Right = std::conditional_t<IS_SWAPPED, typename Stage::A, typename Stage::B>;
  static constexpr int LEFT_OFFSET = IS_SWAPPED ? 0 : Stage::A_OFFSET, RIGHT_OFFSET = Stage::A_OFFSET - LEFT_OFFSET;
  static constexpr int MMAS = Right::MMAS;  // of a block

 public:
  Cursor<STAGES> ring;

  // `slab` is this warpgroup's first, within the left tile.
  AUTOGEMM_DEVICE MainLoop(Stage (&stages)[STAGES], const Barriers<STAGES>& barriers, int slab)
      : ring(Cursor<STAGES>::of_warp(barriers)), stages_(stages), base_(uniform((address_of(stages) & 0x3FFFF) / 16)),
        left_(LEFT_OFFSET + slab * Left::SLAB) {}

  // Keeps one stage's MMAs in flight while it issues the next. `prepare(step, stage)` may change a stage
  // before it is read, and `on_issued` is called after the last.
  template <class Mma, class Acc, int PARTS, int N, class P, class F>
  AUTOGEMM_DEVICE void multiply(Acc (&acc)[PARTS][N], int steps, P prepare, F on_issued) {
    uint32_t previous = 0;
    pin(acc);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      ring.wait_until_full();
      prepare(step, stages_[ring.stage]);
      const auto release_previous = [&] {
        if (step > 0) release(previous);
      };
      if constexpr (Left::is_packed) {
        decode_stage<Mma>(acc, release_previous);
      } else {
        begin_mmas();
#pragma unroll
        for (int mma = 0; mma < Stage::BLOCKS * MMAS; ++mma) {
#pragma unroll
          for (int part = 0; part < PARTS; ++part) Mma::issue(acc[part], left(mma, part), right(mma), true);
        }
        commit_mmas();
        wait_for_mmas<1>();
        release_previous();
      }
      previous = ring.empty();
    }
    on_issued();
    wait_for_mmas<0>();
    pin(acc);
    release(previous);
  }

  // fp8 MMAs add in about 14 bits, so each k-block is summed apart, and then promoted into fp32.
  // `scales_of(stage)` gives a function from a part and an element's index to its scale. Reading the scales,
  // and asking after the next stage, hide behind the MMAs.
  template <class Mma, int PARTS, int N, class S, class F>
  AUTOGEMM_DEVICE void multiply_promoting(float (&acc)[PARTS][N], int steps, S scales_of, F on_issued) {
    float partial[N];
    const auto begin = [&](int turn) {
      pin(partial);
      begin_mmas();
#pragma unroll
      for (int i = 0; i < MMAS; ++i) {
        Mma::issue(partial, left(turn / PARTS * MMAS + i, turn % PARTS), right(turn / PARTS * MMAS + i), i > 0);
      }
      commit_mmas();
    };
    bool is_full = false;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      if (!is_full) ring.wait_until_full();
      begin(0);
      const auto scale = scales_of(ring.stage);
#pragma unroll
      for (int turn = 0; turn < Stage::BLOCKS * PARTS; ++turn) {
        if (turn > 0) begin(turn);
        const int part = turn % PARTS;
        const bool is_last = turn == Stage::BLOCKS * PARTS - 1;
        const uint32_t empty = ring.empty();
        if (is_last) ring.advance(), is_full = __all_sync(~0u, ring.is_full());
        wait_for_mmas<0>();
        pin(partial);
        if (is_last) release(empty);
#pragma unroll
        for (int i = 0; i < N; ++i) acc[part][i] = fmaf(partial[i], scale(part, i), acc[part][i]);
      }
    }
    on_issued();
  }

  // For a warpgroup whose rows all lie past the end: it leaves the tensor cores to the others.
  AUTOGEMM_DEVICE void sit_out(int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      ring.wait_until_full();
      __syncwarp();
      release(ring.empty());
    }
  }

 private:
  // Decodes a batch of fragments while the MMAs of the batch before run. `on_first` is called once the stage
  // before has been read.
  template <class Mma, int PARTS, int N, class F>
  AUTOGEMM_DEVICE void decode_stage(float (&acc)[PARTS][N], F on_first) const {
    constexpr int BATCH = PARTS == 1 && N > 8 ? 4 : 2;
    static_assert(MMAS >= 2 * BATCH, "a lone batch would overwrite its own fragments in flight");
    const uint8_t* records = stages_[ring.stage].blocks[0] + left_;
    typename Left::Record codes[PARTS];
#pragma unroll
    for (int first = 0; first < MMAS; first += BATCH) {
      uint32_t fragments[PARTS][BATCH][4];
#pragma unroll
      for (int part = 0; part < PARTS; ++part) {
        const uint8_t* record = records + part * PART_BYTES + first / MMAS_PER_RECORD * Left::Record::RECORD_BYTES;
        if (first % MMAS_PER_RECORD == 0) codes[part].load(record);
#pragma unroll
        for (int i = 0; i < BATCH; ++i) codes[part].decode(fragments[part][i], first % MMAS_PER_RECORD + i);
      }
      pin(fragments);
      begin_mmas();
#pragma unroll
      for (int i = 0; i < BATCH * PARTS; ++i) {
        Mma::issue(acc[i % PARTS], fragments[i % PARTS][i / PARTS], right(first + i / PARTS), true);
      }
      commit_mmas();
      wait_for_mmas<1>();
      if (first == 0) on_first();
    }
  }

  AUTOGEMM_DEVICE uint32_t block(int mma) const {
    return base_ + (ring.stage * Stage::BLOCKS + mma / MMAS) * (Stage::BLOCK_BYTES / 16);
  }
  AUTOGEMM_DEVICE uint64_t left(int mma, int part) const {
    return Left::descriptor(block(mma) + left_ / 16 + part * (PART_BYTES / 16), mma % MMAS);
  }
  AUTOGEMM_DEVICE uint64_t right(int mma) const {
    return Right::descriptor(block(mma) + RIGHT_OFFSET / 16, mma % MMAS);
  }

  // Each warp tells every block that fills the stage.
  AUTOGEMM_DEVICE static void release(uint32_t empty) {
    if constexpr (CLUSTER == 1) {
      if (lane_index() == 0) arrive(empty);
    } else {
      if (lane_index() < CLUSTER) arrive_in_peer(empty, lane_index());
    }
  }

  Stage* stages_;
  uint32_t base_, left_;  // the first in the descriptors' units of 16 bytes
};

struct Unscaled {
  AUTOGEMM_DEVICE auto operator()(int) const {
    return [](int, int) { return 1.f; };
  }
};

// For a left tile that is A. `row` is the first of this warp's 16, within the tile. A tile of B that starts at
// `col` passes into a second block of scales, if its width lets it.
template <int PARTS, int COLS, int ROWS>
AUTOGEMM_DEVICE auto scales_by_row(const BlockScales<ROWS>& scales, int row, int col) {
  constexpr int STEP = COLS & -COLS;  // tiles start at multiples of this
  Values<2 * PARTS> mine[2];
#pragma unroll
  for (int i = 0; i < 2 * PARTS; ++i) {
    const float a = scales.a[row + i / 2 * MMA_ROWS + fragment_row(2 * i)];
    mine[0].at[i] = a * scales.b[0], mine[1].at[i] = a * scales.b[1];
  }
  const int edge = STEP >= SCALE_BLOCK ? SCALE_BLOCK : SCALE_BLOCK - col % SCALE_BLOCK;
  return [=](int part, int i) {
    const int first = i / 4 * 8, which = 2 * part + i / 2 % 2;
    const bool is_past = first >= SCALE_BLOCK || (first >= STEP && first / STEP * STEP >= edge);
    return is_past ? mine[1].at[which] : mine[0].at[which];
  };
}

// For a right tile that is A. The tile of B lies in one block.
template <int ROWS>
AUTOGEMM_DEVICE auto scales_by_column(const BlockScales<ROWS>& scales) {
  Values<ROWS / 4> mine;
#pragma unroll
  for (int i = 0; i < ROWS / 4; ++i) mine.at[i] = scales.a[fragment_col(i / 2 * 4 + i % 2)] * scales.b[0];
  return [=](int, int i) { return mine.at[i / 4 * 2 + i % 2]; };
}

}  // namespace autogemm::hopper
