// A consumer warpgroup's pass over K, into PARTS accumulators.
//
// `run(operands, acc, work, reader, on_issued)` sees each stage through a loader's Reader, and calls `on_issued` once
// it has issued its last MMA. Wgmma<WIDTH> is the instruction, which Jinja writes.
#pragma once

#include "autogemm/hopper/pipeline.cuh"

namespace autogemm::hopper {

// A consumer's place in the ring, and the operands of the MMAs that lie there.
template <class Stage>
struct Operands {
  using Left = std::conditional_t<Stage::IS_SWAPPED, typename Stage::B, typename Stage::A>;
  using Right = std::conditional_t<Stage::IS_SWAPPED, typename Stage::A, typename Stage::B>;
  static constexpr int LEFT_OFFSET = Stage::IS_SWAPPED ? 0 : Stage::A_OFFSET;
  static constexpr int RIGHT_OFFSET = Stage::A_OFFSET - LEFT_OFFSET;
  static constexpr int CLUSTER = Left::sharers * Right::sharers;  // the blocks that fill a stage
  // From one accumulator's rows of the left tile to the next one's: a slab, or the other product.
  static constexpr int PART_BYTES = Stage::IS_SWAPPED && Stage::PRODUCTS == 2 ? Left::BYTES : Left::SLAB;

  typename Stage::Ring ring;
  Stage* stages;
  uint32_t base, own_left;  // the first in the descriptors' units of 16 bytes

  // `slab` is this warpgroup's first, within the left tile.
  AUTOGEMM_DEVICE Operands(Stage* stages, const Barriers<Stage::COUNT>& barriers, int slab)
      : ring(Stage::Ring::of_warp(barriers)), stages(stages), base(uniform((address_of(stages) & 0x3FFFF) / 16)),
        own_left(LEFT_OFFSET + slab * Left::SLAB) {}

  // For a warpgroup whose rows all lie past the end: it leaves the tensor cores to the others.
  AUTOGEMM_DEVICE void sit_out(int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      ring.wait_until_full();
      __syncwarp();
      release(ring.empty());
    }
  }

  AUTOGEMM_DEVICE uint32_t block(int mma) const {
    return base + (ring.stage * Stage::BLOCKS + mma / Stage::MMAS) * (Stage::BLOCK_BYTES / 16);
  }
  AUTOGEMM_DEVICE uint64_t left(int mma, int part) const {
    return Left::descriptor(block(mma) + own_left / 16 + part * (PART_BYTES / 16), mma % Stage::MMAS);
  }
  AUTOGEMM_DEVICE uint64_t right(int mma) const {
    return Right::descriptor(block(mma) + RIGHT_OFFSET / 16, mma % Stage::MMAS);
  }

  // Each warp tells every block that fills the stage.
  AUTOGEMM_DEVICE static void release(uint32_t empty) {
    if constexpr (CLUSTER == 1) {
      if (lane_index() == 0) arrive(empty);
    } else {
      if (lane_index() < CLUSTER) arrive_in_peer(empty, lane_index());
    }
  }
};

// Sums in the accumulators themselves, and keeps one stage's MMAs in flight while it issues the next.
// Of several widths, a tile takes the first that holds its rows, which spares work on a group's last.
template <class Stage, template <int> class Wgmma, int WIDTH, int... WIDER>
struct DirectLoop {
  using Mma = Wgmma<WIDTH>;
  static constexpr bool PROMOTES = false;

  template <class Accumulators, class Reader, class F>
  AUTOGEMM_DEVICE static void run(Operands<Stage>& at, Accumulators& acc, const Work& work, Reader& reader,
                                  F on_issued) {
    if (sizeof...(WIDER) == 0 || work.row_end - work.row <= WIDTH) {
      multiply(at, acc, work.steps.count, reader, on_issued);
    } else if constexpr (sizeof...(WIDER) > 0) {
      DirectLoop<Stage, Wgmma, WIDER...>::run(at, acc, work, reader, on_issued);
    }
  }

  template <class Acc, int PARTS, int N, class Reader, class F>
  AUTOGEMM_DEVICE static void multiply(Operands<Stage>& at, Acc (&acc)[PARTS][N], int steps, Reader& reader,
                                       F on_issued) {
    uint32_t previous = 0;
    pin(acc);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.ring.advance()) {
      at.ring.wait_until_full();
      reader.prepare(at.stages[at.ring.stage], at.ring.stage, step);
      const auto release_previous = [&] {
        if (step > 0) Operands<Stage>::release(previous);
      };
      if constexpr (Stage::B::is_packed) {
        decode_stage(at, acc, release_previous);
      } else {
        begin_mmas();
#pragma unroll
        for (int mma = 0; mma < Stage::BLOCKS * Stage::MMAS; ++mma) {
#pragma unroll
          for (int part = 0; part < PARTS; ++part) Mma::issue(acc[part], at.left(mma, part), at.right(mma), true);
        }
        commit_mmas();
        wait_for_mmas<1>();
        release_previous();
      }
      previous = at.ring.empty();
    }
    on_issued();
    wait_for_mmas<0>();
    pin(acc);
    Operands<Stage>::release(previous);
  }

  // Decodes a batch of fragments while the MMAs of the batch before run. `on_first` is called once the stage
  // before has been read.
  template <int PARTS, int N, class F>
  AUTOGEMM_DEVICE static void decode_stage(const Operands<Stage>& at, float (&acc)[PARTS][N], F on_first) {
    constexpr int BATCH = PARTS == 1 && N > 8 ? 4 : 2;
    static_assert(Stage::MMAS >= 2 * BATCH, "a lone batch would overwrite its own fragments in flight");
    const uint8_t* records = at.stages[at.ring.stage].blocks[0] + at.own_left;
    using Record = typename Stage::B::Record;
    Record codes[PARTS];
#pragma unroll
    for (int first = 0; first < Stage::MMAS; first += BATCH) {
      uint32_t fragments[PARTS][BATCH][4];
#pragma unroll
      for (int part = 0; part < PARTS; ++part) {
        const uint8_t* record = records + part * at.PART_BYTES + first / MMAS_PER_RECORD * Record::RECORD_BYTES;
        if (first % MMAS_PER_RECORD == 0) codes[part].load(record);
#pragma unroll
        for (int i = 0; i < BATCH; ++i) codes[part].decode(fragments[part][i], first % MMAS_PER_RECORD + i);
      }
      pin(fragments);
      begin_mmas();
#pragma unroll
      for (int i = 0; i < BATCH * PARTS; ++i) {
        Mma::issue(acc[i % PARTS], fragments[i % PARTS][i / PARTS], at.right(first + i / PARTS), true);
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
struct PromotingLoop {
  static constexpr bool PROMOTES = true;

  template <int PARTS, int N, class Reader, class F>
  AUTOGEMM_DEVICE static void run(Operands<Stage>& at, float (&acc)[PARTS][N], const Work& work, Reader& reader,
                                  F on_issued) {
    float partial[N];
    const auto begin = [&](int turn) {
      pin(partial);
      begin_mmas();
#pragma unroll
      for (int i = 0; i < Stage::MMAS; ++i) {
        const int mma = turn / PARTS * Stage::MMAS + i;
        Wgmma<WIDTH>::issue(partial, at.left(mma, turn % PARTS), at.right(mma), i > 0);
      }
      commit_mmas();
    };
    bool is_full = false;
#pragma unroll 1
    for (int step = 0; step < work.steps.count; ++step) {
      if (!is_full) at.ring.wait_until_full();
      reader.prepare(at.stages[at.ring.stage], at.ring.stage, step);
      begin(0);
      const auto scale = reader.template scales<PARTS>(at.ring.stage);
#pragma unroll
      for (int turn = 0; turn < Stage::BLOCKS * PARTS; ++turn) {
        if (turn > 0) begin(turn);
        const int part = turn % PARTS;
        const bool is_last = turn == Stage::BLOCKS * PARTS - 1;
        const uint32_t empty = at.ring.empty();
        if (is_last) at.ring.advance(), is_full = __all_sync(~0u, at.ring.is_full());
        wait_for_mmas<0>();
        pin(partial);
        if (is_last) Operands<Stage>::release(empty);
#pragma unroll
        for (int i = 0; i < N; ++i) acc[part][i] = fmaf(partial[i], scale(part, i), acc[part][i]);
      }
    }
    on_issued();
  }
};

}  // namespace autogemm::hopper
