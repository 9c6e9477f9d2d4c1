// The epilogue of one warpgroup's PARTS x 64 rows by COLS columns, straight from its accumulators.
#pragma once

#include "autogemm/hopper/host.cuh"
#include "autogemm/hopper/staging.cuh"

namespace autogemm::hopper {

template <class Fusion, int PARTS, int COLS>
class TileEpilogue {
  using Inputs = typename Fusion::Inputs;
  static constexpr int ROWS = PARTS * MMA_ROWS, COLS_PER_THREAD = ceil_div(COLS, WARPGROUP);
  static constexpr int HELD = COLS_PER_THREAD > 2 * PARTS ? COLS_PER_THREAD : 2 * PARTS;
  static constexpr int ROW_VECTORS = Inputs::of_kind(Kind::row);

 public:
  using Maps = OutputMaps[Fusion::OUTPUTS];  // set only where the outputs are aligned
  using RowVectors = float[ROW_VECTORS ? ROW_VECTORS * COLS : 2];

  // Makes the outputs' maps, and repacks a full input that cannot be read in pairs.
  static void describe(Host& host, EpilogueArguments<Fusion>& args, Maps& maps) {
    using Out = typename Fusion::Out;
    constexpr int CHUNK_COLS = CHUNK_ROW_BYTES / sizeof(Out);
    for (int i = 0; i < Fusion::OUTPUTS && args.is_aligned; ++i) {
      const Matrix rows = host.rows_of(args.out[i]);
      if (COLS >= CHUNK_COLS) host.encode<Out>(maps[i].whole, rows, CHUNK_COLS, CHUNK_ROWS);
      if (COLS % CHUNK_COLS) host.encode<Out>(maps[i].last, rows, COLS % CHUNK_COLS, CHUNK_ROWS);
    }
    Inputs::for_each([&](auto input) {
      if constexpr (decltype(input)::kind == Kind::full) {
        using T = typename decltype(input)::Type;
        Matrix rows = host.rows_of(args.inputs[input.index]);
        if (rows.length % 2 || !Host::is_aligned<T>(rows, 2 * sizeof(T))) rows = host.repacked<T>(rows);
        args.inputs[input.index] = {rows.data, {rows.batch_stride, rows.pitch, 1}};
      }
    });
  }

  // Made before the main loop, which hides the latency of these loads. A row vector belongs to the tile's B.
  AUTOGEMM_DEVICE TileEpilogue(const EpilogueArguments<Fusion>& args, int batch, int b_batch, int row, int col,
                               int row_end, int n)
      : args_(args), batch_(batch), row_(row), col_(col), row_end_(row_end), n_(n) {
    Inputs::for_each([&](auto input) { begin(input, input.kind == Kind::row ? b_batch : batch); });
  }

  // A gated GEMM's accumulators hold the gate's COLS columns and then the other product's.
  template <class Acc, int N, class Store>
  AUTOGEMM_DEVICE void run(const Acc (&acc)[PARTS][N], const Maps& maps, Store& staging,
                           RowVectors& vectors, int warp, bool is_grouped) const {
    share_row_vectors(vectors, warp / 4);
    chunks<0>(acc, maps, staging, vectors, row_ + warp % 4 * CHUNK_ROWS, is_grouped);
  }

 private:
  AUTOGEMM_DEVICE static int thread() { return threadIdx.x % WARPGROUP; }
  AUTOGEMM_DEVICE int clamp_row(int row) const { return min(row, row_end_ - 1); }

  template <class In>
  AUTOGEMM_DEVICE void begin(In, int batch) {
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
        const int row = row_ + i / 2 * MMA_ROWS + thread() / WARP * CHUNK_ROWS + fragment_row(2 * i);
        held_[In::index][i] = bits_at(at(row, col_ + i * WARPGROUP + thread()));
      }
    }
  }

  AUTOGEMM_DEVICE void share_row_vectors(RowVectors& vectors, int warpgroup) const {
    if constexpr (ROW_VECTORS > 0) {
      sync_threads(1 + warpgroup, WARPGROUP);  // the last tile's are no longer in use
      Inputs::for_each([&](auto input) {
        if constexpr (decltype(input)::kind == Kind::row) {
#pragma unroll
          for (int i = 0; i < COLS_PER_THREAD; ++i) {
            const int col = i * WARPGROUP + thread();
            const float value = from_bits<typename decltype(input)::Type>(held_[input.index][i]);
            if (col < COLS) vectors[Inputs::of_kind(Kind::row, input.index) * COLS + col] = value;
          }
        }
      });
      sync_threads(1 + warpgroup, WARPGROUP);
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
  AUTOGEMM_DEVICE float2 input_pair(In, const RowVectors& vectors, uint2 loaded, int part, int i) const {
    using T = typename In::Type;
    if constexpr (In::kind == Kind::row) {
      const int offset = Inputs::of_kind(Kind::row, In::index) * COLS + i / 4 * 8;
      return *reinterpret_cast<const float2*>(vectors + fragment_col(0) + offset);
    } else if constexpr (In::kind == Kind::full) {
      return {from_bits<T>(loaded.x), from_bits<T>(sizeof(T) == 2 ? loaded.x >> 16 : loaded.y)};
    } else {
      const float value = from_bits<T>(held_[In::index][In::kind == Kind::col ? 2 * part + i / 2 % 2 : 0]);
      return {value, value};
    }
  }

  template <int FIRST_COL, class Acc, int N, class Store>
  AUTOGEMM_DEVICE void chunks(const Acc (&acc)[PARTS][N], const Maps& maps, Store& staging, const RowVectors& vectors,
                              int first_row, bool is_grouped) const {
    constexpr int WIDTH = COLS - FIRST_COL < Store::CHUNK_COLS ? COLS - FIRST_COL : Store::CHUNK_COLS;
    constexpr int OTHER_PRODUCT = (Fusion::PRODUCTS - 1) * COLS / 2;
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
#pragma unroll
      for (int j = 0; j < WIDTH / 2; j += 2) {
        const int i = FIRST_COL / 2 + j;
        float inputs[2][Inputs::room];
        Inputs::for_each([&](auto input) {
          const float2 pair = input_pair(input, vectors, loaded[input.index][j / 2], part, i);
          inputs[0][input.index] = pair.x, inputs[1][input.index] = pair.y;
        });
#pragma unroll
        for (int e = 0; e < 2; ++e) {
          const auto result =
              Fusion::apply(acc[part][i + e], acc[part][i + e + OTHER_PRODUCT], inputs[e], args_.scalars);
#pragma unroll
          for (int output = 0; output < Fusion::OUTPUTS; ++output) values[output][j + e] = result.at[output];
        }
      }
      const bool by_tma = args_.is_aligned && (!is_grouped || row + CHUNK_ROWS <= row_end_);
#pragma unroll
      for (int output = 0; output < Fusion::OUTPUTS; ++output) {
        staging.store(values[output], {maps[output], args_.out[output], batch_, row, col_ + FIRST_COL, row_end_,
                                       n_, by_tma});
      }
    }
    if constexpr (FIRST_COL + WIDTH < COLS) {
      chunks<FIRST_COL + WIDTH>(acc, maps, staging, vectors, first_row, is_grouped);
    }
  }

  const EpilogueArguments<Fusion>& args_;
  int batch_, row_, col_, row_end_, n_;
  uint32_t held_[Inputs::room][HELD];
};

}  // namespace autogemm::hopper
