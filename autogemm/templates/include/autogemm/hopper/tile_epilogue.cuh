// The epilogue of one warpgroup's PARTS x 64 rows by COLS columns, straight from its accumulators.
#pragma once

#include "autogemm/hopper/host.cuh"
#include "autogemm/hopper/staging.cuh"

namespace autogemm::hopper {

template <int OUTPUTS>
struct Outputs {
  OutputMaps maps[OUTPUTS];
  bool is_aligned;  // else the maps are unset
  Eviction eviction;
};

template <class Fusion, int PARTS, int COLS>
class TileEpilogue {
  using Inputs = typename Fusion::Inputs;
  static constexpr int ROWS = PARTS * MMA_ROWS, COLS_PER_THREAD = ceil_div(COLS, WARPGROUP);
  static constexpr int HELD = COLS_PER_THREAD > 2 * PARTS ? COLS_PER_THREAD : 2 * PARTS;

 public:
  using RowVectors = float[Inputs::row_vectors ? Inputs::row_vectors * COLS : 2];

  // Makes the outputs' maps, and repacks a full input that cannot be read in pairs.
  static void describe(Host& host, EpilogueArguments<Fusion>& args, Outputs<Fusion::OUTPUTS>& outputs) {
    using Out = typename Fusion::Out;
    constexpr int CHUNK_COLS = CHUNK_ROW_BYTES / sizeof(Out);
    outputs.is_aligned = host.shape.splits == 1 && host.shape.n * sizeof(Out) % 16 == 0;
    for (const View& out : args.out) {
      host.require(out.stride.col == 1);
      outputs.is_aligned &= Host::is_aligned<Out>(host.rows_of(out));
    }
    for (int i = 0; i < Fusion::OUTPUTS && outputs.is_aligned; ++i) {
      const Matrix rows = host.rows_of(args.out[i]);
      if (COLS >= CHUNK_COLS) host.encode<Out>(outputs.maps[i].whole, rows, CHUNK_COLS, CHUNK_ROWS);
      if (COLS % CHUNK_COLS) host.encode<Out>(outputs.maps[i].last, rows, COLS % CHUNK_COLS, CHUNK_ROWS);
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

  // Made before the main loop, which hides the latency of these loads.
  AUTOGEMM_DEVICE TileEpilogue(const EpilogueArguments<Fusion>& args, int batch, int row, int col, int row_end, int n)
      : args_(args), batch_(batch), row_(row), col_(col), row_end_(row_end), n_(n) {
    Inputs::for_each([&](auto input) { begin(input); });
  }

  // A gated GEMM's accumulators hold the gate's COLS columns and then the other product's.
  template <class Acc, int N, class Store>
  AUTOGEMM_DEVICE void run(const Acc (&acc)[PARTS][N], const Outputs<Fusion::OUTPUTS>& outputs, Store& staging,
                           RowVectors& vectors, int warp, bool is_grouped) const {
    share_row_vectors(vectors, warp / 4);
    chunks<0>(acc, outputs, staging, vectors, row_ + warp % 4 * CHUNK_ROWS, is_grouped);
  }

 private:
  AUTOGEMM_DEVICE static int thread() { return threadIdx.x % WARPGROUP; }
  AUTOGEMM_DEVICE int clamp_row(int row) const { return min(row, row_end_ - 1); }

  template <class In>
  AUTOGEMM_DEVICE void begin(In) {
    using T = typename In::Type;
    const auto at = [&](int row, int col) { return In::at(args_.inputs[In::index], batch_, clamp_row(row), min(col, n_ - 1)); };
    if constexpr (In::kind == Kind::full) {
      constexpr int STEP = 64 / sizeof(T), PER_ROW = ceil_div(COLS, STEP);
#pragma unroll 1
      for (int i = thread(); i < ROWS * PER_ROW; i += WARPGROUP) prefetch_to_l2(at(row_ + i / PER_ROW, col_ + i % PER_ROW * STEP));
    } else {
      // Held as bits: to convert one would be to wait for it.
      using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
#pragma unroll
      for (int i = 0; i < (In::kind == Kind::row ? COLS_PER_THREAD : In::kind == Kind::col ? 2 * PARTS : 1); ++i) {
        const int row = row_ + i / 2 * MMA_ROWS + thread() / WARP * CHUNK_ROWS + fragment_row(2 * i);
        held_[In::index][i] = *reinterpret_cast<const Bits*>(at(row, col_ + i * WARPGROUP + thread()));
      }
    }
  }

  template <class In>
  AUTOGEMM_DEVICE float held(In, int i) const {
    if constexpr (sizeof(typename In::Type) == 2) {
      return widen(typename In::Type{uint16_t(held_[In::index][i])});
    } else {
      return __uint_as_float(held_[In::index][i]);
    }
  }

  AUTOGEMM_DEVICE void share_row_vectors(RowVectors& vectors, int warpgroup) const {
    if constexpr (Inputs::row_vectors > 0) {
      sync_threads(1 + warpgroup, WARPGROUP);  // the last tile's are no longer in use
      Inputs::for_each([&](auto input) {
        if constexpr (decltype(input)::kind == Kind::row) {
#pragma unroll
          for (int i = 0; i < COLS_PER_THREAD; ++i) {
            const int col = i * WARPGROUP + thread();
            if (col < COLS) vectors[Inputs::row_slot(input.index) * COLS + col] = held(input, i);
          }
        }
      });
      sync_threads(1 + warpgroup, WARPGROUP);
    }
  }

  // For elements i and i + 1 of an accumulator. The host sees to it that a full input has aligned pairs.
  template <class In>
  AUTOGEMM_DEVICE float2 input_pair(In input, const RowVectors& vectors, int part, int row, int i) const {
    if constexpr (In::kind == Kind::row) {
      return *reinterpret_cast<const float2*>(vectors + Inputs::row_slot(In::index) * COLS + fragment_col(i));
    } else if constexpr (In::kind == Kind::full) {
      struct alignas(2 * sizeof(typename In::Type)) Pair {
        typename In::Type first, second;
      };
      const auto* line = In::at(args_.inputs[In::index], batch_, clamp_row(row + fragment_row(i)), 0) + col_;
      Pair pair = {};
      if (fragment_col(i) < n_ - col_) pair = *reinterpret_cast<const Pair*>(line + fragment_col(i));
      return {widen(pair.first), widen(pair.second)};
    } else {
      const float value = held(input, In::kind == Kind::col ? 2 * part + i / 2 % 2 : 0);
      return {value, value};
    }
  }

  template <int FIRST_COL, class Acc, int N, class Store>
  AUTOGEMM_DEVICE void chunks(const Acc (&acc)[PARTS][N], const Outputs<Fusion::OUTPUTS>& outputs, Store& staging,
                              const RowVectors& vectors, int first_row, bool is_grouped) const {
    constexpr int WIDTH = COLS - FIRST_COL < Store::CHUNK_COLS ? COLS - FIRST_COL : Store::CHUNK_COLS;
    constexpr int OTHER_PRODUCT = (Fusion::PRODUCTS - 1) * COLS / 2;
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      const int row = first_row + part * MMA_ROWS;
      if (row >= row_end_ || col_ + FIRST_COL >= n_) break;
      typename Fusion::Value values[Fusion::OUTPUTS][WIDTH / 2];
#pragma unroll
      for (int j = 0; j < WIDTH / 2; j += 2) {
        const int i = FIRST_COL / 2 + j;
        float inputs[2][Inputs::room];
        Inputs::for_each([&](auto input) {
          const float2 pair = input_pair(input, vectors, part, row, i);
          inputs[0][input.index] = pair.x, inputs[1][input.index] = pair.y;
        });
#pragma unroll
        for (int e = 0; e < 2; ++e) {
          const auto result = Fusion::apply(acc[part][i + e], acc[part][i + e + OTHER_PRODUCT], inputs[e], args_.scalars);
#pragma unroll
          for (int output = 0; output < Fusion::OUTPUTS; ++output) values[output][j + e] = result.at[output];
        }
      }
      const bool by_tma = outputs.is_aligned && (!is_grouped || row + CHUNK_ROWS <= row_end_);
#pragma unroll
      for (int output = 0; output < Fusion::OUTPUTS; ++output) {
        staging.store(values[output], {outputs.maps[output], args_.out[output], batch_, row, col_ + FIRST_COL, row_end_,
                                       n_, by_tma, outputs.eviction});
      }
    }
    if constexpr (FIRST_COL + WIDTH < COLS) chunks<FIRST_COL + WIDTH>(acc, outputs, staging, vectors, first_row, is_grouped);
  }

  const EpilogueArguments<Fusion>& args_;
  int batch_, row_, col_, row_end_, n_;
  uint32_t held_[Inputs::room][HELD];
};

}  // namespace autogemm::hopper
