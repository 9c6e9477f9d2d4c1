// A consumer warpgroup's pass over K, into PARTS accumulators.
//
// `run(operands, acc, work, reader, on_issued)` sees each stage through a loader's Reader, and calls `on_issued` once
// it has issued its last MMA. A team calls `start` before its first tile. Wgmma<WIDTH> is the instruction, which
// Jinja writes.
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

  // Of packed weights, which are always the left tile.
  AUTOGEMM_DEVICE const uint8_t* record(int index, int part) const {
    return stages[ring.stage].blocks[0] + own_left + part * PART_BYTES + index * Left::Record::RECORD_BYTES;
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

  AUTOGEMM_DEVICE static void start() {}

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
    typename Stage::B::Record codes[PARTS];
#pragma unroll
    for (int first = 0; first < Stage::MMAS; first += BATCH) {
      uint32_t fragments[PARTS][BATCH][4];
#pragma unroll
      for (int part = 0; part < PARTS; ++part) {
        if (first % MMAS_PER_RECORD == 0) codes[part].load(at.record(first / MMAS_PER_RECORD, part));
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

// The left operand of a promoting loop. A turn sums MMAS of one part: here a k-block, where it lies.
template <class Stage, int PARTS, bool IS_PACKED = Stage::B::is_packed>
struct Turns {
  static constexpr int MMAS = Stage::MMAS;

  AUTOGEMM_DEVICE void fetch(const Operands<Stage>&, int) {}
  AUTOGEMM_DEVICE void begin(int) {}
  AUTOGEMM_DEVICE uint64_t left(const Operands<Stage>& at, int mma, int part) const { return at.left(mma, part); }
  AUTOGEMM_DEVICE float scale(int) const { return 1; }
};

// Here a group of packed weights. Its codes load while the turn before it runs. They are decoded only after that,
// since ptxas does not always keep new fragments out of the registers of those in flight.
template <class Stage, int PARTS>
struct Turns<Stage, PARTS, true> {
  using Record = typename Stage::B::Record;
  static constexpr int GROUPS = Record::GROUPS, MMAS = MMAS_PER_K_BLOCK / GROUPS;

  Record codes[PARTS];
  uint32_t fragments[MMAS][4];
  float scales[2];

  AUTOGEMM_DEVICE void fetch(const Operands<Stage>& at, int turn) {
    const int part = turn % PARTS, group = turn / PARTS;
    if (group % GROUPS == 0) codes[part].load(at.record(group / GROUPS, part));
  }
  AUTOGEMM_DEVICE void begin(int turn) {
    const int part = turn % PARTS, group = turn / PARTS % GROUPS;
#pragma unroll
    for (int i = 0; i < MMAS; ++i) codes[part].decode_to_bytes(fragments[i], group * MMAS + i);
    scales[0] = codes[part].scale_of_bytes(group, 0), scales[1] = codes[part].scale_of_bytes(group, 1);
    pin(fragments);
  }
  AUTOGEMM_DEVICE auto& left(const Operands<Stage>&, int mma, int) const { return fragments[mma % MMAS]; }
  AUTOGEMM_DEVICE float scale(int i) const { return scales[i / 2 % 2]; }
};

// fp8 MMAs add in about 14 bits, so each k-block is summed apart, and then scaled and promoted into fp32. So is each
// group of weights whose scale cannot go into a byte.
//
// One warpgroup must promote while another multiplies. Left alone they may fall into step, so the TEAM that shares
// a tile issues its MMAs in turn. Whatever else a step needs hides behind them, even the loop's branch.
template <class Stage, template <int> class Wgmma, int WIDTH, int TEAM>
struct PromotingLoop {
  static constexpr bool PROMOTES = true;

  AUTOGEMM_DEVICE static void start() {
    if (TEAM > 1 && member() == TEAM - 1) pass_turn(TEAM - 1);
  }

  template <int PARTS, int N, class Reader, class F>
  AUTOGEMM_DEVICE static void run(Operands<Stage>& at, float (&acc)[PARTS][N], const Work& work, Reader& reader,
                                  F on_issued) {
    const bool may_lack_one = !Stage::IS_SWAPPED && work.row + (TEAM - 1) * PARTS * MMA_ROWS >= work.row_end;
    const bool takes_turns = TEAM > 1 && !may_lack_one;
    const int own = member();
    Turns<Stage, PARTS> turns;
    constexpr int MMAS = decltype(turns)::MMAS, TURNS = Stage::BLOCKS * Stage::MMAS / MMAS * PARTS;
    typename Wgmma<WIDTH>::Sum partial[N];
    const auto issue = [&](int turn) {
      turns.begin(turn), pin(partial);
      if (takes_turns) sync_threads(BARRIER + own, 2 * WARPGROUP);
      begin_mmas();
#pragma unroll
      for (int i = 0; i < MMAS; ++i) {
        const int mma = turn / PARTS * MMAS + i;
        Wgmma<WIDTH>::issue(partial, turns.left(at, mma, turn % PARTS), at.right(mma), i > 0);
      }
      commit_mmas();
      if (takes_turns) pass_turn(own);
    };
    const auto enter = [&](int step) { reader.prepare(at.stages[at.ring.stage], at.ring.stage, step), issue(0); };
    const auto leave = [&](bool has_next) {
      const auto scale = reader.template scales<PARTS>(at.ring.stage);
#pragma unroll
      for (int turn = 0; turn < TURNS; ++turn) {
        if (turn > 0) issue(turn);
        const int part = turn % PARTS;
        const bool is_last = turn == TURNS - 1;
        const uint32_t empty = at.ring.empty();
        if (is_last) at.ring.advance();
        if (is_last && has_next) at.ring.wait_until_full();
        if (!is_last || has_next) turns.fetch(at, (turn + 1) % TURNS);
        wait_for_mmas<0>();
        pin(partial);
        if (is_last) Operands<Stage>::release(empty);
#pragma unroll
        for (int i = 0; i < N; ++i) acc[part][i] = fmaf(partial[i], scale(part, i) * turns.scale(i), acc[part][i]);
      }
    };
    at.ring.wait_until_full();
    turns.fetch(at, 0);
    enter(0);
#pragma unroll 1
    for (int step = 1; step < work.steps.count; ++step) leave(true), enter(step);
    leave(false);
    on_issued();
  }

 private:
  static constexpr int BARRIER = 8;  // and one more for each further member

  AUTOGEMM_DEVICE static int member() { return uniform(threadIdx.x / WARPGROUP); }
  AUTOGEMM_DEVICE static void pass_turn(int own) { pass_threads(BARRIER + (own + 1) % TEAM, 2 * WARPGROUP); }
};

}  // namespace autogemm::hopper
