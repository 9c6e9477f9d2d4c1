// The epilogue of one warpgroup's PARTS x 64 rows by COLS columns, straight from its accumulators.
//
// Each warp takes turns of 16 rows by a span, which is a chunk of the first output or else a head. It stores chunks of
// 16 rows by up to 128 bytes, through shared memory, with no wider barrier.
//
// A lone warp hides no latency: a branch costs it 30 cycles, and a fence 300 while MMAs keep shared memory busy. So a
// turn skips nothing past an edge, and its stores share a fence with the next turn's loads.
#pragma once

#include "autogemm/common/sums.cuh"
#include "autogemm/hopper/loader.cuh"
#include "autogemm/hopper/matrix_inputs.cuh"

namespace autogemm::hopper {

template <int WIDTH, class... Each>
__host__ __device__ constexpr int chunks_in(OutputList<Each...>) {
  return (0 + ... + (Each::is_sum ? 0 : ceil_div(WIDTH, CHUNK_COLS<typename Each::Type>)));
}

// Each warp has BUFFERS chunks on their way out, and SLOTS on their way in.
template <class EpilogueFusion, int PARTS, int COLS, int BUFFERS, int SLOTS>
class TileEpilogue {
 public:
  using Fusion = EpilogueFusion;
  // A gated GEMM's hold the gate's COLS columns and then the other product's.
  using Accumulators = typename Fusion::Acc[PARTS][Fusion::PRODUCTS * COLS / 2];
  static constexpr int SLABS = PARTS;
  // Whether a tile at an edge may be moved back over its neighbour. A sum would count twice, and a head be cut.
  static constexpr bool MAY_MOVE_ROWS = !Fusion::Outputs::has_sums, MAY_MOVE_COLUMNS = MAY_MOVE_ROWS && !Fusion::HEAD;

 private:
  using Inputs = typename Fusion::Inputs;
  using Outputs = typename Fusion::Outputs;
  static constexpr int ROWS = PARTS * MMA_ROWS, COLS_PER_THREAD = ceil_div(COLS, WARPGROUP);
  static constexpr int HELD = COLS_PER_THREAD > 2 * PARTS ? COLS_PER_THREAD : 2 * PARTS;
  static constexpr int ROW_VECTORS = Inputs::of_kind(Kind::row);
  static constexpr int FIRST_CHUNK = CHUNK_COLS<typename Fusion::Out>;
  static constexpr int HEAD = Fusion::HEAD ? Fusion::HEAD : 1, SPAN = HEAD > FIRST_CHUNK ? HEAD : FIRST_CHUNK;
  static_assert(COLS % HEAD == 0);
  using Matrices = MatrixInputs<Fusion, PARTS, COLS, SPAN, SLOTS>;

 public:
  template <int CONSUMERS>
  struct Shared {
    uint8_t chunks[CONSUMERS * 4][(BUFFERS + SLOTS) * CHUNK_BYTES];
    float row_vectors[CONSUMERS][ROW_VECTORS ? ROW_VECTORS * COLS : 2];
    uint64_t barriers[SLOTS ? CONSUMERS * 4 * SLOTS : 1];
  };

  struct Maps {
    struct {
      CUtensorMap whole, last;  // a tile whose width is no multiple of a chunk's ends in a narrower one
    } of[Fusion::OUTPUTS];      // set only where the outputs are aligned
    typename Matrices::Maps inputs;
    SumsOfTiles<Fusion, ROWS, COLS> sums;

    void describe(Host& host, const EpilogueArguments<Fusion>& args) {
      Outputs::for_each([&](auto output) {
        using Out = typename decltype(output)::Type;
        constexpr int WHOLE = CHUNK_COLS<Out>;
        if (output.is_sum || !args.is_aligned) return;
        const Matrix rows = host.rows_of(args.out[output.index]);
        if (COLS >= WHOLE) encode<Out>(host, of[output.index].whole, rows, WHOLE, WARP_ROWS);
        if (COLS % WHOLE) encode<Out>(host, of[output.index].last, rows, COLS % WHOLE, WARP_ROWS);
      });
      inputs.describe(host, args);
      sums.describe(host, args);
    }

    // Launches what comes after the GEMM.
    void complete(Host& host) const { sums.add_up(host); }

    AUTOGEMM_DEVICE void prefetch(const EpilogueArguments<Fusion>& args) const {
      if (args.is_aligned) hopper::prefetch(COLS >= FIRST_CHUNK ? of[0].whole : of[0].last);
    }
  };

  template <int CONSUMERS>
  AUTOGEMM_DEVICE TileEpilogue(const EpilogueArguments<Fusion>& args, const Shape& shape, const Maps& maps,
                               Shared<CONSUMERS>& shared, Seat seat)
      : args_(args), shape_(shape), maps_(maps), buffers_(shared.chunks[seat.warp]),
        matrices_(args, maps.inputs, buffers_ + BUFFERS * CHUNK_BYTES, shared.barriers + seat.warp * SLOTS),
        vectors_(shared.row_vectors[seat.warp / 4]), seat_(seat) {}

  // Comes before the main loop, which hides the latency of these loads. A row vector belongs to the tile's B.
  template <class Rows>
  AUTOGEMM_DEVICE void begin(const Work& work, const Rows&, int n) {
    batch_ = work.batch, row_ = work.row + seat_.first_row, col_ = work.col, row_end_ = work.row_end, n_ = n;
    matrices_.begin(corner());
    Inputs::for_each([&](auto input) { fetch(input, input.kind == Kind::row ? work.b_batch : work.batch); });
  }

  AUTOGEMM_DEVICE void finish(const Accumulators& acc) {
    share_row_vectors();
    RowSums rows = {};
    typename Matrices::Pairs loaded = {};
    matrices_.start(corner(), loaded);
    spans<0>(acc, loaded, rows);
    Outputs::for_each([&](auto output) {
#pragma unroll
      for (int i = 0; i < 2 * PARTS * (output.form == Form::row_sum); ++i) {
        const int row = row_of(i);
        maps_.sums.leave_row(output.index, rows[output.index][i], row, col_, shape_);
      }
    });
  }

  // In place of `finish`.
  AUTOGEMM_DEVICE void abandon() const { matrices_.abandon(); }

  // Shared memory must outlast the stores that read it.
  AUTOGEMM_DEVICE void drain() const { wait_for_store_reads<0>(); }

 private:
  using RowSums = float[Fusion::OUTPUTS][2 * PARTS];

  // Of one output in one turn. It starts OFFSET columns into the span.
  template <class Output, int OFFSET, int WIDTH>
  struct Chunk : Output {
    static constexpr int offset = OFFSET, width = WIDTH;
  };

  AUTOGEMM_DEVICE static int thread() { return threadIdx.x % WARPGROUP; }
  AUTOGEMM_DEVICE Coordinate corner() const { return {col_, row_, batch_}; }

  // A thread has two rows in each part.
  AUTOGEMM_DEVICE int row_of(int i) const { return row_ + i / 2 * MMA_ROWS + fragment_row(2 * i); }

  // A vector or a scalar.
  template <class In>
  AUTOGEMM_DEVICE void fetch(In, int batch) {
    constexpr int COUNT = In::kind == Kind::row ? COLS_PER_THREAD : In::kind == Kind::col ? 2 * PARTS : !In::is_matrix;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const int row = min(row_of(i), row_end_ - 1), col = min(col_ + i * WARPGROUP + thread(), n_ - 1);
      held_[In::index][i] = bits_at(In::at(args_.inputs[In::index], batch, row, col));
    }
  }

  AUTOGEMM_DEVICE void share_row_vectors() const {
    if constexpr (ROW_VECTORS > 0) {
      sync_threads(1 + seat_.warp / 4, WARPGROUP);  // the last tile's are no longer in use
      Inputs::for_each([&](auto input) {
        if constexpr (decltype(input)::kind == Kind::row) {
#pragma unroll
          for (int i = 0; i < COLS_PER_THREAD; ++i) {
            const int col = i * WARPGROUP + thread();
            const float value = from_bits<typename decltype(input)::Type>(held_[input.index][i]);
            if (col < COLS) vectors_[Inputs::of_kind(Kind::row, input.index) * COLS + col] = value;
          }
        }
      });
      sync_threads(1 + seat_.warp / 4, WARPGROUP);
    }
  }

  // For elements i and i + 1 of an accumulator.
  template <class In>
  AUTOGEMM_DEVICE float2 input_pair(In, uint2 loaded, int part, int i) const {
    using T = typename In::Type;
    if constexpr (In::kind == Kind::row) {
      const int offset = Inputs::of_kind(Kind::row, In::index) * COLS + i / 4 * 8;
      // Volatile, since to keep a whole head's for the thread's second row would spill.
      using Pair = std::conditional_t<(Fusion::HEAD > 0), const volatile uint64_t, const uint64_t>;
      const uint64_t bits = *reinterpret_cast<Pair*>(vectors_ + fragment_col(0) + offset);
      return {__uint_as_float(bits), __uint_as_float(bits >> 32)};
    } else if constexpr (In::is_matrix) {
      return {from_bits<T>(loaded.x), from_bits<T>(sizeof(T) == 2 ? loaded.x >> 16 : loaded.y)};
    } else {
      const float value = from_bits<T>(held_[In::index][In::kind == Kind::col ? 2 * part + i / 2 % 2 : 0]);
      return {value, value};
    }
  }

  template <int FIRST_COL>
  AUTOGEMM_DEVICE void spans(const Accumulators& acc, typename Matrices::Pairs& loaded, RowSums& rows) {
    constexpr int WIDTH = COLS - FIRST_COL < SPAN ? COLS - FIRST_COL : SPAN;
    const int col = col_ + FIRST_COL;
    float columns[Fusion::OUTPUTS][WIDTH / 4] = {};
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      const int row = row_ + part * MMA_ROWS;
      typename Fusion::Value values[Fusion::OUTPUTS][WIDTH / 2];
      const auto sum_of = [&](int product, int i) { return acc[part][(product * COLS + FIRST_COL) / 2 + i]; };
      const auto input_of = [&](auto input, int i) {
        const float2 pair = input_pair(input, loaded[input.index][i / 2], part, FIRST_COL / 2 + i / 2 * 2);
        return i % 2 ? pair.y : pair.x;
      };
      args_.template apply<WIDTH / 2>(sum_of, input_of, [&](int output, int i, auto x) { values[output][i] = x; });
      Outputs::for_each([&](auto output) {
        constexpr int I = output.index;
        // What lies past an edge may be anything.
#pragma unroll
        for (int i = 0; i < WIDTH / 2 * output.is_sum; ++i) {
          if (output.form == Form::row_sum && col + fragment_col(i) < n_) rows[I][2 * part + i / 2 % 2] += values[I][i];
          if (output.form == Form::col_sum && row + fragment_row(i) < row_end_) {
            columns[I][i / 4 * 2 + i % 2] += values[I][i];
          }
        }
      });
      store<WIDTH>(values, row, col, FIRST_COL / SPAN * PARTS + part + 1, loaded);
    }
    Outputs::for_each([&](auto output) {
      if constexpr (output.form == Form::col_sum) {
        maps_.sums.leave_columns(output.index, columns[output.index], row_, col, shape_);
      }
    });
    if constexpr (FIRST_COL + WIDTH < COLS) spans<FIRST_COL + WIDTH>(acc, loaded, rows);
  }

  // Calls `visit(chunk, place)` for COUNT of a turn's chunks, from the `first` on.
  template <int WIDTH, int COUNT, class F>
  AUTOGEMM_DEVICE static void for_chunks(int first, F visit) {
    int index = 0;
    Outputs::for_each([&](auto output) {
      chunks_from<0, WIDTH * !output.is_sum>(output, [&](auto chunk) {
        if (index >= first && index < first + COUNT) visit(chunk, index - first);
        ++index;
      });
    });
  }
  template <int OFFSET, int END, class Output, class F>
  AUTOGEMM_DEVICE static void chunks_from(Output output, F visit) {
    constexpr int WHOLE = CHUNK_COLS<typename Output::Type>;
    if constexpr (OFFSET < END) {
      visit(Chunk<Output, OFFSET, (END - OFFSET < WHOLE ? END - OFFSET : WHOLE)>{});
      chunks_from<OFFSET + WHOLE, END>(output, visit);
    }
  }

  // A turn's outputs, of which `values` are a thread's. It also takes the inputs of the `next`.
  template <int WIDTH, class T>
  AUTOGEMM_DEVICE void store(const T (&values)[Fusion::OUTPUTS][WIDTH / 2], int row, int col, int next,
                             typename Matrices::Pairs& loaded) {
    constexpr int CHUNKS = chunks_in<WIDTH>(Outputs{}), TOGETHER = chunks_in<SPAN>(Outputs{}) == BUFFERS ? BUFFERS : 1;
    // TMA stops only at the matrix's edge. What lies past any other end is another tile's.
    const bool by_tma = args_.is_aligned & (row + WARP_ROWS <= row_end_ | row_end_ == shape_.m) &
                        (col + WIDTH <= n_ | n_ == shape_.n);
#pragma unroll
    for (int first = 0; first < CHUNKS; first += TOGETHER) {
      const bool takes = first + TOGETHER >= CHUNKS;
      uint8_t* buffers = buffers_ + next_ * CHUNK_BYTES;
      next_ = (next_ + TOGETHER) % BUFFERS;
      const auto for_each = [&](auto visit) {
        for_chunks<WIDTH, TOGETHER>(first, [&](auto chunk, int place) { visit(chunk, buffers + place * CHUNK_BYTES); });
      };
      wait_for_store_reads<BUFFERS / TOGETHER - 1>();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < WIDTH / 2; i += 8) {  // in step, lest one output wait in registers for all of another
        for_each([&](auto chunk, uint8_t* buffer) { write(chunk, buffer, values[chunk.index] + chunk.offset / 2, i); });
      }
      if (takes) matrices_.take(next, corner(), loaded);
      publish_writes();
      __syncwarp();
      if (elect_one()) {
        if (takes) matrices_.refill(next, corner());
        for_each([&](auto chunk, uint8_t* buffer) {
          const auto& maps = maps_.of[chunk.index];
          const CUtensorMap& map = chunk.width == CHUNK_COLS<typename decltype(chunk)::Type> ? maps.whole : maps.last;
          if (by_tma) tma_store(map, {col + chunk.offset, row, batch_}, address_of(buffer));
        });
        commit_stores();
      }
      if (!by_tma) {
        for_each([&](auto chunk, uint8_t* buffer) { copy_out(chunk, buffer, row, col + chunk.offset); });
      }
    }
  }

  // Up to eight of a thread's `values`, which are in the accumulator's order.
  template <class Piece, class T>
  AUTOGEMM_DEVICE static void write(Piece, uint8_t* buffer, const T* values, int first) {
    using Out = typename Piece::Type;
    constexpr int WIDTH = Piece::width;
    const int count = min(WIDTH / 2 - first, 8);
    if constexpr (sizeof(Out) == 2) {
      const int lane = lane_index();
      const auto pair = [&](int i) { return pack(Out{}, values[first + i], values[first + i + 1]); };
      const uint32_t at = address_of(buffer) + chunk_offset<Out, WIDTH>(lane % 16, 2 * first + lane / 16 * 8);
      if (count == 8) store_matrices(at, pair(0), pair(2), pair(4), pair(6));
      if (count == 4) store_matrices(at, pair(0), pair(2));
    } else {
      struct alignas(8) Pair {
        Out first, second;
      };
#pragma unroll
      for (int i = first; i < first + count; i += 2) {
        const int at = chunk_offset<Out, WIDTH>(fragment_row(i), fragment_col(i));
        *reinterpret_cast<Pair*>(buffer + at) = {values[i], values[i + 1]};
      }
    }
  }

  // For what TMA cannot write: rows that are not aligned to 16 bytes, and a chunk that is partly another tile's.
  template <class Piece>
  AUTOGEMM_DEVICE void copy_out(Piece, const uint8_t* buffer, int first_row, int first_col) const {
    using Out = typename Piece::Type;
    constexpr int WIDTH = Piece::width;
    const View& to = args_.out[Piece::index];
    const int rows = row_end_ - first_row, cols = min(WIDTH, n_ - first_col);
    if (rows <= 0 || cols <= 0) return;
    Out* out = to.at<Out>(batch_, first_row, first_col);
#pragma unroll 4
    for (int row = 0; row < WARP_ROWS; ++row, out += to.stride.row) {
#pragma unroll
      for (int first = 0; first < WIDTH; first += WARP) {
        const int col = first + lane_index();
        const uint8_t* from = buffer + chunk_offset<Out, WIDTH>(row, col);
        if (row < rows && col < cols) out[col] = *reinterpret_cast<const Out*>(from);
      }
    }
  }

  const EpilogueArguments<Fusion>& args_;
  const Shape& shape_;
  const Maps& maps_;
  uint8_t* buffers_;
  Matrices matrices_;
  uint32_t next_ = 0;
  float* vectors_;
  Seat seat_;
  int batch_, row_, col_, row_end_, n_;  // the row is the warp's first
  uint32_t held_[Inputs::room][HELD];
};

}  // namespace autogemm::hopper
