// A consumer warpgroup's pass over K, into PARTS accumulators.
//
// `run(acc, work, reader, on_issued)` sees each stage through a loader's Reader, and calls `on_issued` once it has
// issued its last MMA. Wgmma<WIDTH> is the instruction, which Jinja writes.
#pragma once

#include "autogemm/hopper/pipeline.cuh"

namespace autogemm::hopper {

// What the loops share: a place in the ring, and the operands that lie there.
template <class Stage>
class MainLoop {
 public:
  typename Stage::Ring ring;

  // `slab` is this warpgroup's first, within the left tile.
  AUTOGEMM_DEVICE MainLoop(Stage* stages, const Barriers<Stage::COUNT>& barriers, int slab)
      : ring(Stage::Ring::of_warp(barriers)), stages_(stages), base_(uniform((address_of(stages) & 0x3FFFF) / 16)),
        left_(LEFT_OFFSET + slab * Left::SLAB) {}

  // For a warpgroup whose rows all lie past the end: it leaves the tensor cores to the others.
  AUTOGEMM_DEVICE void sit_out(int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      ring.wait_until_full();
      __syncwarp();
      release(ring.empty());
    }
  }

 protected:
  using Left = std::conditional_t<Stage::IS_SWAPPED, typename Stage::B, typename Stage::A>;
  using Right = std::conditional_t<Stage::IS_SWAPPED, typename Stage::A, typename Stage::B>;
  static constexpr int LEFT_OFFSET = Stage::IS_SWAPPED ? 0 : Stage::A_OFFSET;
  static constexpr int RIGHT_OFFSET = Stage::A_OFFSET - LEFT_OFFSET;
  static constexpr int MMAS = Right::MMAS, CLUSTER = Left::sharers * Right::sharers;  // of a block; that fill a stage
  // From one accumulator's rows of the left tile to the next one's: a slab, or the other product.
  static constexpr int PART_BYTES = Stage::IS_SWAPPED && Stage::PRODUCTS == 2 ? Left::BYTES : Left::SLAB;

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

// Sums in the accumulators themselves, and keeps one stage's MMAs in flight while it issues the next.
// Of several WIDTHS, a tile takes the first that holds its rows, which spares work on a group's last.
template <class Stage, template <int> class Wgmma, int... WIDTHS>
class DirectLoop : public MainLoop<Stage> {
  using Base = MainLoop<Stage>;
  using Base::MMAS, Base::left, Base::release, Base::right, Base::stages_;
  using Left = typename Base::Left;

 public:
  using Base::Base, Base::ring;

  template <class Accumulators, class Reader, class F>
  AUTOGEMM_DEVICE void run(Accumulators& acc, const Work& work, Reader& reader, F on_issued) {
    run_narrowest<WIDTHS...>(acc, work, reader, on_issued);
  }

 private:
  template <int WIDTH, int... WIDER, class Accumulators, class Reader, class F>
  AUTOGEMM_DEVICE void run_narrowest(Accumulators& acc, const Work& work, Reader& reader, F on_issued) {
    if (sizeof...(WIDER) == 0 || work.row_end - work.row <= WIDTH) {
      multiply<Wgmma<WIDTH>>(acc, work.steps.count, reader, on_issued);
    } else if constexpr (sizeof...(WIDER) > 0) {
      run_narrowest<WIDER...>(acc, work, reader, on_issued);
    }
  }

  template <class Mma, class Acc, int PARTS, int N, class Reader, class F>
  AUTOGEMM_DEVICE void multiply(Acc (&acc)[PARTS][N], int steps, Reader& reader, F on_issued) {
    uint32_t previous = 0;
    pin(acc);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      ring.wait_until_full();
      reader.prepare(stages_[ring.stage], ring.stage, step);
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

  // Decodes a batch of fragments while the MMAs of the batch before run. `on_first` is called once the stage
  // before has been read.
  template <class Mma, int PARTS, int N, class F>
  AUTOGEMM_DEVICE void decode_stage(float (&acc)[PARTS][N], F on_first) const {
    constexpr int BATCH = PARTS == 1 && N > 8 ? 4 : 2;
    static_assert(MMAS >= 2 * BATCH, "a lone batch would overwrite its own fragments in flight");
    const uint8_t* records = stages_[ring.stage].blocks[0] + this->left_;
    using Record = typename Left::Record;
    Record codes[PARTS];
#pragma unroll
    for (int first = 0; first < MMAS; first += BATCH) {
      uint32_t fragments[PARTS][BATCH][4];
#pragma unroll
      for (int part = 0; part < PARTS; ++part) {
        const uint8_t* record = records + part * Base::PART_BYTES + first / MMAS_PER_RECORD * Record::RECORD_BYTES;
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
};

// fp8 MMAs add in about 14 bits, so each k-block is summed apart, and then scaled and promoted into fp32.
// Reading the scales, and asking after the next stage, hide behind the MMAs.
template <class Stage, template <int> class Wgmma, int WIDTH>
class PromotingLoop : public MainLoop<Stage> {
  using Base = MainLoop<Stage>;
  using Base::MMAS, Base::left, Base::release, Base::right, Base::stages_;
  using Mma = Wgmma<WIDTH>;

 public:
  using Base::Base, Base::ring;

  template <int PARTS, int N, class Reader, class F>
  AUTOGEMM_DEVICE void run(float (&acc)[PARTS][N], const Work& work, Reader& reader, F on_issued) {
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
    for (int step = 0; step < work.steps.count; ++step) {
      if (!is_full) ring.wait_until_full();
      reader.prepare(stages_[ring.stage], ring.stage, step);
      begin(0);
      const auto scale = reader.template scales<PARTS>(ring.stage);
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
};

}  // namespace autogemm::hopper
