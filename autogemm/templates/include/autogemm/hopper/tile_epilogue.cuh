// The epilogue of one warpgroup's PARTS x 64 rows by COLS columns, straight from its accumulators.
//
// Each warp computes a span of 16 rows at a time, which is a chunk of the first output or else a head. It stores chunks
// of 16 rows by up to 128 bytes, through shared memory, with no wider barrier.
#pragma once

#include "autogemm/common/sums.cuh"
#include "autogemm/hopper/loader.cuh"
#include "autogemm/hopper/matrix_inputs.cuh"

namespace autogemm::hopper {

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
    matrices_.begin({col_, row_, batch_});
    Inputs::for_each([&](auto input) { fetch(input, input.kind == Kind::row ? work.b_batch : work.batch); });
  }

  AUTOGEMM_DEVICE void finish(const Accumulators& acc) {
    share_row_vectors();
    RowSums rows = {};
    spans<0>(acc, rows);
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
  AUTOGEMM_DEVICE void drain() const {
    if (elect_one()) wait_for_store_reads<0>();
  }

 private:
  using RowSums = float[Fusion::OUTPUTS][2 * PARTS];

  AUTOGEMM_DEVICE static int thread() { return threadIdx.x % WARPGROUP; }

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
  AUTOGEMM_DEVICE void spans(const Accumulators& acc, RowSums& rows) {
    constexpr int WIDTH = COLS - FIRST_COL < SPAN ? COLS - FIRST_COL : SPAN;
    float columns[Fusion::OUTPUTS][WIDTH / 4] = {};
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      uint2 loaded[Inputs::room][WIDTH / 4] = {};
      matrices_.take(FIRST_COL / SPAN * PARTS + part, {col_, row_, batch_}, loaded);
      const int row = row_ + part * MMA_ROWS;
      if (row >= row_end_ || col_ + FIRST_COL >= n_) continue;
      typename Fusion::Value values[Fusion::OUTPUTS][WIDTH / 2];
      const auto sum_of = [&](int product, int i) { return acc[part][(product * COLS + FIRST_COL) / 2 + i]; };
      const auto input_of = [&](auto input, int i) {
        const float2 pair = input_pair(input, loaded[input.index][i / 2], part, FIRST_COL / 2 + i / 2 * 2);
        return i % 2 ? pair.y : pair.x;
      };
      args_.template apply<WIDTH / 2>(sum_of, input_of, [&](int output, int i, auto x) { values[output][i] = x; });
      // TMA stops only at the matrix's edge. What lies past any other end is another tile's.
      const bool by_tma = args_.is_aligned && (row + WARP_ROWS <= row_end_ || row_end_ == shape_.m) &&
                          (col_ + FIRST_COL + WIDTH <= n_ || n_ == shape_.n);
      Outputs::for_each([&](auto output) {
        constexpr int I = output.index;
        if constexpr (!output.is_sum) store<WIDTH>(output, values[I], row, col_ + FIRST_COL, by_tma);
        // What lies past an edge may be anything.
#pragma unroll
        for (int i = 0; i < WIDTH / 2 * output.is_sum; ++i) {
          if (output.form == Form::row_sum && col_ + FIRST_COL + fragment_col(i) < n_) {
            rows[I][2 * part + i / 2 % 2] += values[I][i];
          }
          if (output.form == Form::col_sum && row + fragment_row(i) < row_end_) {
            columns[I][i / 4 * 2 + i % 2] += values[I][i];
          }
        }
      });
    }
    Outputs::for_each([&](auto output) {
      if constexpr (output.form == Form::col_sum) {
        maps_.sums.leave_columns(output.index, columns[output.index], row_, col_ + FIRST_COL, shape_);
      }
    });
    if constexpr (FIRST_COL + WIDTH < COLS) spans<FIRST_COL + WIDTH>(acc, rows);
  }

  // LEFT columns of an output, a chunk at a time. `values` are a thread's, in the accumulator's order.
  template <int LEFT, class Output, class T>
  AUTOGEMM_DEVICE void store(Output output, const T* values, int row, int col, bool by_tma) {
    using Out = typename Output::Type;
    constexpr int WIDTH = LEFT < CHUNK_COLS<Out> ? LEFT : CHUNK_COLS<Out>;
    uint8_t* buffer = buffers_ + next_ * CHUNK_BYTES;
    next_ = (next_ + 1) % BUFFERS;
    if (elect_one()) wait_for_store_reads<BUFFERS - 1>();
    __syncwarp();
    write<Out, WIDTH>(buffer, values);
    publish_writes();
    __syncwarp();
    if (!by_tma) copy_out<Out, WIDTH>(buffer, args_.out[output.index], row, col);
    if (elect_one()) {
      const CUtensorMap& map = WIDTH == CHUNK_COLS<Out> ? maps_.of[output.index].whole : maps_.of[output.index].last;
      if (by_tma) tma_store(map, {col, row, batch_}, address_of(buffer));
      commit_stores();
    }
    if constexpr (WIDTH < LEFT) store<LEFT - WIDTH>(output, values + WIDTH / 2, row, col + WIDTH, by_tma);
  }

  template <class Out, int WIDTH, class T>
  AUTOGEMM_DEVICE static void write(uint8_t* buffer, const T* values) {
    constexpr int N = WIDTH / 2;
    if constexpr (sizeof(Out) == 2) {
      const int lane = lane_index();
#pragma unroll
      for (int i = 0; i < N; i += 8) {
        const auto pair = [&](int j) { return pack(Out{}, values[i + j], values[i + j + 1]); };
        const uint32_t at = address_of(buffer) + chunk_offset<Out, WIDTH>(lane % 16, 2 * i + lane / 16 * 8);
        if (i + 8 <= N) {
          store_matrices(at, pair(0), pair(2), pair(4), pair(6));
        } else {
          store_matrices(at, pair(0), pair(2));
        }
      }
    } else {
      struct alignas(8) Pair {
        Out first, second;
      };
#pragma unroll
      for (int i = 0; i < N; i += 2) {
        const int at = chunk_offset<Out, WIDTH>(fragment_row(i), fragment_col(i));
        *reinterpret_cast<Pair*>(buffer + at) = {values[i], values[i + 1]};
      }
    }
  }

  // For what TMA cannot write: rows that are not aligned to 16 bytes, and a chunk that is partly another tile's.
  template <class Out, int WIDTH>
  AUTOGEMM_DEVICE void copy_out(const uint8_t* buffer, const View& to, int first_row, int first_col) const {
    const int rows = row_end_ - first_row, cols = min(WIDTH, n_ - first_col);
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
