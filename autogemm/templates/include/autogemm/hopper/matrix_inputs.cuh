// Brings a warp its part of the matrices among an epilogue's inputs, by TMA, through a ring of chunks of its own.
//
// A load straight into an accumulator's layout touches eight lines for 128 bytes, on a path that wgmma keeps busy, and
// is then waited for. cp.async would not do either: ptxas counts its groups and TMA's stores on one scoreboard.
#pragma once

#include "autogemm/hopper/tensor_map.cuh"

namespace autogemm::hopper {

// A chunk is a warp's 16 rows by up to 128 bytes. A whole one is swizzled, and so is free of bank conflicts.
constexpr int CHUNK_BYTES = WARP_ROWS * 128;
template <class T>
constexpr int CHUNK_COLS = 128 / sizeof(T);

template <class T, int WIDTH = CHUNK_COLS<T>>
AUTOGEMM_DEVICE int chunk_offset(int row, int col) {
  const int byte = col * sizeof(T);
  return row * WIDTH * sizeof(T) + (WIDTH == CHUNK_COLS<T> ? byte ^ row % 8 * 16 : byte);
}

// An epilogue goes through a tile's COLS columns in turns: each of the PARTS slabs of a SPAN, and then the next span.
// It must take every turn, even past an edge. `corner` is where the warp's rows of the tile start.
template <class Fusion, int PARTS, int COLS, int SPAN, int SLOTS>
class MatrixInputs {
  using Inputs = typename Fusion::Inputs;
  static constexpr int TURNS = ceil_div(COLS, SPAN) * PARTS, RING = SLOTS ? SLOTS : 1;

  __host__ __device__ static constexpr int matrices_before(int index) {
    return Inputs::of_kind(Kind::full, index) + Inputs::of_kind(Kind::head, index);
  }

 public:
  using Pairs = uint2[Inputs::room][SPAN / 4];  // a thread's of each matrix in one turn, in the accumulator's order

  struct Maps {
    std::conditional_t<SLOTS == 0, char, CUtensorMap> of[SLOTS ? matrices_before(Inputs::count) : 1];

    void describe(Host& host, const EpilogueArguments<Fusion>& args) {
      for_each_matrix([&](auto input) {
        using T = typename decltype(input)::Type;
        Matrix rows = host.rows_of(args.inputs[input.index]);
        if (input.kind == Kind::head) rows.length = Fusion::HEAD;
        encode<T>(host, map_of(*this, input), readable<T>(host, rows), CHUNK_COLS<T>, WARP_ROWS);
      });
    }
  };

  // A barrier for each slot follows `barriers`.
  AUTOGEMM_DEVICE MatrixInputs(const EpilogueArguments<Fusion>& args, const Maps& maps, uint8_t* slots,
                               uint64_t* barriers)
      : args_(args), maps_(maps), slots_(slots), barriers_(address_of(barriers)) {
    if (SLOTS == 0) return;
    if (elect_one()) {
#pragma unroll
      for (int index = 0; index < SLOTS; ++index) init_barrier(barrier(index), 1);
      publish_barriers();
    }
    __syncwarp();
  }

  // Before the main loop. The chunks that have no slot yet come as far as L2.
  AUTOGEMM_DEVICE void begin(Coordinate corner) const {
    if (SLOTS == 0 || !elect_one()) return;
#pragma unroll
    for (int index = 0; index < count(); ++index) {
      index < SLOTS ? request(index, corner) : locate(index, corner, tma_prefetch);
    }
  }

  // Takes the first turn.
  AUTOGEMM_DEVICE void start(Coordinate corner, Pairs& pairs) const {
    take(0, corner, pairs);
    if (SLOTS > 0 && publish_reads()) refill(0, corner);
  }

  // It leaves the last slots that it reads to `refill`. Past the last turn, neither does anything.
  AUTOGEMM_DEVICE void take(int turn, Coordinate corner, Pairs& pairs) const {
    if (turn == TURNS) return;
    const int first = turn * count() / TURNS;
    int index = first;
    for_each_matrix([&](auto input) {
      constexpr int PER_CHUNK = CHUNK_COLS<typename decltype(input)::Type> / 4, DISTINCT = columns_of(input) / 4;
      auto& own = pairs[input.index];
#pragma unroll
      for (int i = 0; i < DISTINCT; i += PER_CHUNK, ++index) {
        if (index > first && (index - first) % RING == 0 && publish_reads()) replace(index - SLOTS, index, corner);
        wait(barrier(index), index / RING % 2);
        read(input, slot(index), own + i, DISTINCT - i);
      }
#pragma unroll
      for (int i = DISTINCT; i < SPAN / 4; ++i) own[i] = own[i - DISTINCT];  // for each head
    });
  }

  // By one lane, after a fence.
  AUTOGEMM_DEVICE void refill(int turn, Coordinate corner) const {
    const int each = count() / TURNS;
    if (SLOTS > 0 && turn < TURNS) replace(turn * each + (each - 1) / RING * RING, (turn + 1) * each, corner);
  }

  // In place of the turns, for a piece of a tile that another block finishes.
  AUTOGEMM_DEVICE void abandon() const {
#pragma unroll
    for (int index = 0; index < min(SLOTS, count()); ++index) {
      wait(barrier(index), 0);
      __syncwarp();
      if (elect_one()) skip_phase(index);
    }
  }

 private:
#pragma nv_exec_check_disable
  template <class F>
  __host__ __device__ __forceinline__ static void for_each_matrix(F visit) {
    Inputs::for_each([&](auto input) {
      if constexpr (decltype(input)::is_matrix) visit(input);
    });
  }
  template <class AnyMaps, class In>
  __host__ __device__ static auto& map_of(AnyMaps& maps, In) { return maps.of[matrices_before(In::index)]; }

  // These two are of one matrix in one turn.
  template <class In>
  __host__ __device__ static constexpr int columns_of(In) { return In::kind == Kind::head ? Fusion::HEAD : SPAN; }
  template <class In>
  AUTOGEMM_DEVICE static int chunks_of(In input) { return ceil_div(columns_of(input), CHUNK_COLS<typename In::Type>); }

  // The chunks of a whole tile.
  AUTOGEMM_DEVICE static int count() {
    int chunks = 0;
    for_each_matrix([&](auto input) { chunks += TURNS * chunks_of(input); });
    return chunks;
  }

  template <class F>
  AUTOGEMM_DEVICE void locate(int index, Coordinate corner, F visit) const {
    const int turn = index * TURNS / count();
    int chunk = index - turn * count() / TURNS;
    for_each_matrix([&](auto input) {
      if (chunk >= 0 && chunk < chunks_of(input)) {
        const int col = input.kind == Kind::head ? 0 : corner.element + turn / PARTS * SPAN;
        visit(map_of(maps_, input), Coordinate{col + chunk * CHUNK_COLS<typename decltype(input)::Type>,
                                               corner.line + turn % PARTS * MMA_ROWS,
                                               args_.inputs[input.index].stride.batch ? corner.batch : 0});
      }
      chunk -= chunks_of(input);
    });
  }

  AUTOGEMM_DEVICE uint8_t* slot(int index) const { return slots_ + index % RING * CHUNK_BYTES; }
  AUTOGEMM_DEVICE uint32_t barrier(int index) const { return barriers_ + index % RING * 8; }

  // TMA must not overtake them. True in the lane that is to refill their slots.
  AUTOGEMM_DEVICE static bool publish_reads() { return publish_writes(), __syncwarp(), elect_one(); }

  // Each of these chunks gives its slot to a later one.
  AUTOGEMM_DEVICE void replace(int first, int end, Coordinate corner) const {
#pragma unroll
    for (int index = first; index < end; ++index) request(index + SLOTS, corner);
  }

  // Past the last chunk, it evens out a slot's phases. Each tile then starts at phase 0, which saves a register.
  AUTOGEMM_DEVICE void request(int index, Coordinate corner) const {
    if (index < count()) {
      arrive_expecting(barrier(index), CHUNK_BYTES);
      locate(index, corner, [&](auto& map, Coordinate at) {
        tma_load(address_of(slot(index)), map, at, barrier(index), Eviction::normal);
      });
    } else if (index / RING % 2) {
      skip_phase(index);
    }
  }

  // PTX wants each phase seen before an arrival in the next. A loop here would cost the uniform registers.
  AUTOGEMM_DEVICE void skip_phase(int index) const { arrive(barrier(index)), has_passed(barrier(index), 1); }

  // A chunk's pairs, as far as they are `wanted`.
  template <class In>
  AUTOGEMM_DEVICE static void read(In, const uint8_t* chunk, uint2* pairs, int wanted) {
    using T = typename In::Type;
    const int lane = lane_anew();
#pragma unroll
    for (int i = 0; i < min(CHUNK_COLS<T> / 4, wanted); i += sizeof(T) == 2 ? 4 : 1) {
      if constexpr (sizeof(T) == 2) {
        uint32_t words[4];
        load_matrices(words, address_of(chunk) + chunk_offset<T>(lane % 16, 4 * i + lane / 16 * 8));
#pragma unroll
        for (int j = 0; j < 4 && i + j < wanted; ++j) pairs[i + j].x = words[j];
      } else {
        pairs[i] = *reinterpret_cast<const uint2*>(chunk + chunk_offset<T>(fragment_row(2 * i), fragment_col(2 * i)));
      }
    }
  }

  const EpilogueArguments<Fusion>& args_;
  const Maps& maps_;
  uint8_t* slots_;
  uint32_t barriers_;
};

}  // namespace autogemm::hopper
