// The epilogue of one warpgroup's PARTS x 64 rows by COLS columns, straight from its accumulators.
//
// Each warp stores chunks of 16 rows by up to 128 bytes, through shared memory, with no wider barrier.
#pragma once

#include "autogemm/hopper/loader.cuh"

namespace autogemm::hopper {

// Each warp has BUFFERS chunks on their way out.
template <class EpilogueFusion, int PARTS, int COLS, int BUFFERS>
class TileEpilogue {
 public:
  using Fusion = EpilogueFusion;
  // A gated GEMM's hold the gate's COLS columns and then the other product's.
  using Accumulators = typename Fusion::Acc[PARTS][Fusion::PRODUCTS * COLS / 2];
  static constexpr int SLABS = PARTS;

 private:
  using Inputs = typename Fusion::Inputs;
  using Out = typename Fusion::Out;
  static constexpr int ROWS = PARTS * MMA_ROWS, COLS_PER_THREAD = ceil_div(COLS, WARPGROUP);
  static constexpr int HELD = COLS_PER_THREAD > 2 * PARTS ? COLS_PER_THREAD : 2 * PARTS;
  static constexpr int ROW_VECTORS = Inputs::of_kind(Kind::row);
  static constexpr int CHUNK_COLS = 128 / sizeof(Out), CHUNK_BYTES = WARP_ROWS * 128;

 public:
  template <int CONSUMERS>
  struct Shared {
    uint8_t chunks[CONSUMERS * 4][BUFFERS * CHUNK_BYTES];
    float row_vectors[CONSUMERS][ROW_VECTORS ? ROW_VECTORS * COLS : 2];
  };

  struct Maps {
    struct {
      CUtensorMap whole, last;  // a tile whose width is no multiple of a chunk's ends in a narrower one
    } of[Fusion::OUTPUTS];      // set only where the outputs are aligned

    // Makes them, and repacks a full input that cannot be read in pairs.
    void describe(Host& host, EpilogueArguments<Fusion>& args) {
      for (int i = 0; i < Fusion::OUTPUTS && args.is_aligned; ++i) {
        const Matrix rows = host.rows_of(args.out[i]);
        if (COLS >= CHUNK_COLS) encode<Out>(host, of[i].whole, rows, CHUNK_COLS, WARP_ROWS);
        if (COLS % CHUNK_COLS) encode<Out>(host, of[i].last, rows, COLS % CHUNK_COLS, WARP_ROWS);
      }
      Inputs::for_each([&](auto input) {
        if constexpr (decltype(input)::kind == Kind::full) {
          using T = typename decltype(input)::Type;
          Matrix rows = host.rows_of(args.inputs[input.index]);
          if (rows.length % 2 || !rows.is_aligned<T>(2 * sizeof(T))) rows = host.repacked<T>(rows);
          args.inputs[input.index] = {rows.data, {rows.batch_stride, rows.pitch, 1}};
        }
      });
    }

    AUTOGEMM_DEVICE void prefetch(const EpilogueArguments<Fusion>& args) const {
      if (args.is_aligned) hopper::prefetch(COLS >= CHUNK_COLS ? of[0].whole : of[0].last);
    }
  };

  template <int CONSUMERS>
  AUTOGEMM_DEVICE TileEpilogue(const EpilogueArguments<Fusion>& args, const Shape& shape, const Maps& maps,
                               Shared<CONSUMERS>& shared, Seat seat)
      : args_(args), shape_(shape), maps_(maps), buffers_(shared.chunks[seat.warp]),
        vectors_(shared.row_vectors[seat.warp / 4]), seat_(seat) {}

  // Comes before the main loop, which hides the latency of these loads. A row vector belongs to the tile's B.
  template <class Rows>
  AUTOGEMM_DEVICE void begin(const Work& work, const Rows&, int n) {
    batch_ = work.batch, row_ = work.row + seat_.slab * MMA_ROWS, col_ = work.col, row_end_ = work.row_end, n_ = n;
    Inputs::for_each([&](auto input) { fetch(input, input.kind == Kind::row ? work.b_batch : work.batch); });
  }

  AUTOGEMM_DEVICE void finish(const Accumulators& acc) {
    share_row_vectors();
    chunks<0>(acc, row_ + seat_.warp % 4 * WARP_ROWS);
  }

  // Shared memory must outlast the stores that read it.
  AUTOGEMM_DEVICE void drain() const {
    if (elect_one()) wait_for_store_reads<0>();
  }

 private:
  AUTOGEMM_DEVICE static int thread() { return threadIdx.x % WARPGROUP; }
  AUTOGEMM_DEVICE int clamp_row(int row) const { return min(row, row_end_ - 1); }

  template <class In>
  AUTOGEMM_DEVICE void fetch(In, int batch) {
    using T = typename In::Type;
    const auto at = [&](int row, int col) {
      return In::at(args_.inputs[In::index], batch, clamp_row(row), min(col, n_ - 1));
    };
    if constexpr (In::kind == Kind::full) {
      constexpr int STEP = 64 / sizeof(T), PER_ROW = ceil_div(COLS, STEP);
#pragma unroll 1
      for (int i = thread(); i < ROWS * PER_ROW; i += WARPGROUP) {
        const int row = row_ + i / PER_ROW, col = col_ + i % PER_ROW * STEP;
        if (row < row_end_ && col < n_) prefetch_to_l2(at(row, col));
      }
    } else {
#pragma unroll
      for (int i = 0; i < (In::kind == Kind::row ? COLS_PER_THREAD : In::kind == Kind::col ? 2 * PARTS : 1); ++i) {
        const int row = row_ + i / 2 * MMA_ROWS + thread() / WARP * WARP_ROWS + fragment_row(2 * i);
        held_[In::index][i] = bits_at(at(row, col_ + i * WARPGROUP + thread()));
      }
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

  // A thread's part of one chunk of a full input. The host sees to it that its pairs are aligned.
  template <class In, int PAIRS>
  AUTOGEMM_DEVICE void load_pairs(In, uint2 (&pairs)[PAIRS], int row, int col) const {
    col += fragment_col(0);
    const auto line = [&](int i) {
      return In::at(args_.inputs[In::index], batch_, clamp_row(row + fragment_row(i)), 0) + col;
    };
    const typename In::Type* lines[] = {line(0), line(2)};
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) pairs[i] = load_pair_if(i / 2 * 8 < n_ - col, lines[i % 2] + i / 2 * 8);
  }

  // For elements i and i + 1 of an accumulator.
  template <class In>
  AUTOGEMM_DEVICE float2 input_pair(In, uint2 loaded, int part, int i) const {
    using T = typename In::Type;
    if constexpr (In::kind == Kind::row) {
      const int offset = Inputs::of_kind(Kind::row, In::index) * COLS + i / 4 * 8;
      return *reinterpret_cast<const float2*>(vectors_ + fragment_col(0) + offset);
    } else if constexpr (In::kind == Kind::full) {
      return {from_bits<T>(loaded.x), from_bits<T>(sizeof(T) == 2 ? loaded.x >> 16 : loaded.y)};
    } else {
      const float value = from_bits<T>(held_[In::index][In::kind == Kind::col ? 2 * part + i / 2 % 2 : 0]);
      return {value, value};
    }
  }

  template <int FIRST_COL>
  AUTOGEMM_DEVICE void chunks(const Accumulators& acc, int first_row) {
    constexpr int WIDTH = COLS - FIRST_COL < CHUNK_COLS ? COLS - FIRST_COL : CHUNK_COLS;
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      const int row = first_row + part * MMA_ROWS;
      if (row >= row_end_ || col_ + FIRST_COL >= n_) break;
      uint2 loaded[Inputs::room][WIDTH / 4] = {};
      Inputs::for_each([&](auto input) {
        if constexpr (decltype(input)::kind == Kind::full) {
          load_pairs(input, loaded[input.index], row, col_ + FIRST_COL);
        }
      });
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
#pragma unroll
      for (int i = 0; i < Fusion::OUTPUTS; ++i) store<WIDTH>(values[i], i, row, col_ + FIRST_COL, by_tma);
    }
    if constexpr (FIRST_COL + WIDTH < COLS) chunks<FIRST_COL + WIDTH>(acc, first_row);
  }

  // One chunk of an output. `values` are a thread's, in the accumulator's order.
  template <int WIDTH, class Chunk>
  AUTOGEMM_DEVICE void store(const Chunk& values, int output, int row, int col, bool by_tma) {
    uint8_t* buffer = buffers_ + next_ * CHUNK_BYTES;
    next_ = (next_ + 1) % BUFFERS;
    if (elect_one()) wait_for_store_reads<BUFFERS - 1>();
    __syncwarp();
    write<WIDTH>(buffer, values);
    publish_writes();
    __syncwarp();
    if (!by_tma) copy_out<WIDTH>(buffer, args_.out[output], row, col);
    if (elect_one()) {
      const CUtensorMap& map = WIDTH == CHUNK_COLS ? maps_.of[output].whole : maps_.of[output].last;
      if (by_tma) tma_store(map, {col, row, batch_}, address_of(buffer));
      commit_stores();
    }
  }

  // A whole chunk is swizzled as its tensor map says, and is free of bank conflicts.
  template <int WIDTH>
  AUTOGEMM_DEVICE static int offset(int row, int col) {
    const int byte = col * sizeof(Out);
    return row * WIDTH * sizeof(Out) + (WIDTH == CHUNK_COLS ? byte ^ row % 8 * 16 : byte);
  }

  template <int WIDTH, class T, int N>
  AUTOGEMM_DEVICE static void write(uint8_t* buffer, const T (&values)[N]) {
    if constexpr (sizeof(Out) == 2) {
#pragma unroll
      for (int i = 0; i < N; i += 8) {
        const auto pair = [&](int j) { return pack(Out{}, values[i + j], values[i + j + 1]); };
        const uint32_t at = address_of(buffer) + offset<WIDTH>(lane_index() % 16, 2 * i + lane_index() / 16 * 8);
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
        *reinterpret_cast<Pair*>(buffer + offset<WIDTH>(fragment_row(i), fragment_col(i))) = {values[i], values[i + 1]};
      }
    }
  }

  // For what TMA cannot write: rows that are not aligned to 16 bytes, and a chunk that is partly another tile's.
  template <int WIDTH>
  AUTOGEMM_DEVICE void copy_out(const uint8_t* buffer, const View& to, int first_row, int first_col) const {
    const int rows = row_end_ - first_row, cols = min(WIDTH, n_ - first_col);
    Out* out = to.at<Out>(batch_, first_row, first_col);
#pragma unroll 4
    for (int row = 0; row < WARP_ROWS; ++row, out += to.stride.row) {
#pragma unroll
      for (int first = 0; first < WIDTH; first += WARP) {
        const int col = first + lane_index();
        if (row < rows && col < cols) out[col] = *reinterpret_cast<const Out*>(buffer + offset<WIDTH>(row, col));
      }
    }
  }

  const EpilogueArguments<Fusion>& args_;
  const Shape& shape_;
  const Maps& maps_;
  uint8_t* buffers_;
  uint32_t next_ = 0;
  float* vectors_;
  Seat seat_;
  int batch_, row_, col_, row_end_, n_;
  uint32_t held_[Inputs::room][HELD];
};

}  // namespace autogemm::hopper
