// The epilogue of a warpgroup whose accumulators have N down their rows: slabs of 64 output columns, by ROWS.
//
// It is computed as the accumulators lie, and turned on its way through shared memory. Eight threads then store
// each row, which lets a routed GEMM put it anywhere.
#pragma once

#include "autogemm/hopper/loader.cuh"

namespace autogemm::hopper {

template <class EpilogueFusion, int SLAB_COUNT, int ROWS>
class SwappedEpilogue {
 public:
  using Fusion = EpilogueFusion;
  static constexpr int SLABS = SLAB_COUNT;
  static constexpr bool MAY_MOVE_ROWS = true, MAY_MOVE_COLUMNS = true;
  using Accumulators = float[Fusion::PRODUCTS * SLABS][ROWS / 2];  // a gated GEMM's: the gate's, then the other's

 private:
  using Inputs = typename Fusion::Inputs;
  using Out = typename Fusion::Out;
  static constexpr int CHUNK = 32, LINE = MMA_ROWS * sizeof(Out), ROWS_PER_THREAD = ceil_div(ROWS, WARPGROUP);
  static_assert(sizeof(Out) == 2 && ROWS % 16 == 0 && ROWS_PER_THREAD <= 2 && (Fusion::PRODUCTS == 1 || SLABS == 1));

  struct alignas(16) Buffers {
    uint8_t chunks[2][CHUNK * LINE];
    float by_row[1 + Inputs::of_kind(Kind::col)][ROWS];  // each row's place in the output, then its inputs

    AUTOGEMM_DEVICE int& place(int row) { return reinterpret_cast<int*>(by_row[0])[row]; }
  };

 public:
  template <int CONSUMERS>
  using Shared = Buffers[CONSUMERS];

  struct Maps {  // none, since threads store the rows
    void describe(Host&, EpilogueArguments<Fusion>&) {}
    void complete(Host&) const {}
    AUTOGEMM_DEVICE void prefetch(const EpilogueArguments<Fusion>&) const {}
  };

  AUTOGEMM_DEVICE SwappedEpilogue(const EpilogueArguments<Fusion>& args, const Shape&, const Maps&, Buffers* shared,
                                  Seat seat)
      : args_(args), shared_(shared[seat.warp / 4]), seat_(seat) {}

  // Comes before the main loop, which hides the latency of these loads.
  template <class Rows>
  AUTOGEMM_DEVICE void begin(const Work& work, const Rows& rows, int n) {
    batch_ = work.batch, rows_ = work.row_end - work.row, col_ = work.col + seat_.slab * MMA_ROWS, n_ = n;
#pragma unroll
    for (int i = 0; i < ROWS_PER_THREAD; ++i) places_[i] = rows[work.row + min(thread() + i * WARPGROUP, rows_ - 1)];
    Inputs::for_each([&](auto input) {
      const auto at = [&](int row, int col) {
        const int batch = input.kind == Kind::row ? work.b_batch : batch_;
        return input.at(args_.inputs[input.index], batch, row, min(col, n - 1));
      };
#pragma unroll
      for (int i = 0; i < (input.kind == Kind::row ? 2 * SLABS : input.kind == Kind::one ? 1 : ROWS_PER_THREAD); ++i) {
        if constexpr (decltype(input)::kind == Kind::full) {
#pragma unroll
          for (int j = 0; j < 2 * SLABS; ++j) prefetch_to_l2(at(places_[i], col_ + j * MMA_ROWS / 2));
        } else {
          held_[input.index][i] = bits_at(at(places_[i % ROWS_PER_THREAD], column(i / 2, 2 * i)));
        }
      }
    });
  }

  AUTOGEMM_DEVICE void finish(const Accumulators& acc) const {
    sync();  // the last tile has left
#pragma unroll
    for (int i = 0; i < ROWS_PER_THREAD; ++i) {
      if (thread() + i * WARPGROUP >= ROWS) continue;
      shared_.place(thread() + i * WARPGROUP) = places_[i];
      Inputs::for_each([&](auto input) {
        if constexpr (decltype(input)::kind == Kind::col) {
          const float value = from_bits<typename decltype(input)::Type>(held_[input.index][i]);
          shared_.by_row[1 + Inputs::of_kind(Kind::col, input.index)][thread() + i * WARPGROUP] = value;
        }
      });
    }
    sync();
    chunks<0>(acc);
  }

  AUTOGEMM_DEVICE void abandon() const {}
  AUTOGEMM_DEVICE void drain() const {}

 private:
  template <int TURN>
  AUTOGEMM_DEVICE void chunks(const Accumulators& acc) const {
    constexpr int FIRST = TURN / SLABS * CHUNK, SLAB = TURN % SLABS;
    constexpr int COUNT = ROWS - FIRST < CHUNK ? ROWS - FIRST : CHUNK;
    if (FIRST >= rows_) return;
    float values[Fusion::OUTPUTS][COUNT / 2];
    args_.template apply<COUNT / 2>([&](int product, int i) { return acc[product * SLABS + SLAB][FIRST / 2 + i]; },
                                    [&](auto input, int i) { return input_of(input, SLAB, FIRST / 2 + i); },
                                    [&](int output, int i, float value) { values[output][i] = value; });
#pragma unroll
    for (int output = 0; output < Fusion::OUTPUTS; ++output) {
      uint8_t* chunk = shared_.chunks[(TURN * Fusion::OUTPUTS + output) % 2];
      write(chunk, values[output]);
      sync();
      copy_out<COUNT>(chunk, args_.out[output], FIRST, SLAB);
    }
    if constexpr (TURN + 1 < ceil_div(ROWS, CHUNK) * SLABS) chunks<TURN + 1>(acc);
  }

  AUTOGEMM_DEVICE static int thread() { return threadIdx.x % WARPGROUP; }
  AUTOGEMM_DEVICE void sync() const { sync_threads(1 + seat_.warp / 4, WARPGROUP); }
  AUTOGEMM_DEVICE int column(int slab, int i) const {
    return col_ + slab * MMA_ROWS + thread() / WARP * 16 + fragment_row(i);
  }
  AUTOGEMM_DEVICE static int offset(int row, int vector) { return row * LINE + (vector ^ row % 8) * 16; }

  template <class In>
  AUTOGEMM_DEVICE float input_of(In, int slab, int i) const {
    if constexpr (In::kind == Kind::col) {
      return shared_.by_row[1 + Inputs::of_kind(Kind::col, In::index)][fragment_col(i)];
    } else if constexpr (In::kind == Kind::full) {
      const int row = shared_.place(fragment_col(i)), col = min(column(slab, i), n_ - 1);
      return widen(*In::at(args_.inputs[In::index], batch_, row, col));
    } else {
      return from_bits<typename In::Type>(held_[In::index][In::kind == Kind::row ? 2 * slab + i / 2 % 2 : 0]);
    }
  }

  template <int N>
  AUTOGEMM_DEVICE static void write(uint8_t* chunk, const float (&values)[N]) {
#pragma unroll
    for (int i = 0; i < N; i += 8) {
      const auto pair = [&](int j) { return pack(Out{}, values[i + j], values[i + j + 1]); };
      const int row = 2 * i + lane_index() / 16 * 8 + lane_index() % 8;
      const int vector = thread() / WARP * 2 + lane_index() / 8 % 2;
      store_transposed(address_of(chunk) + offset(row, vector), pair(0), pair(2), pair(4), pair(6));
    }
  }

  template <int COUNT>
  AUTOGEMM_DEVICE void copy_out(const uint8_t* chunk, const View& out, int first, int slab) const {
    const int vector = thread() % 8, col = col_ + slab * MMA_ROWS + 8 * vector;
#pragma unroll
    for (int i = 0; i < COUNT; i += WARPGROUP / 8) {
      const int row = i + thread() / 8;
      const Out* from = reinterpret_cast<const Out*>(chunk + offset(row, vector));
      Out* to = out.at<Out>(batch_, shared_.place(first + row), 0) + col;
      if (args_.is_aligned) {
        const uint4 bits = *reinterpret_cast<const uint4*>(from);
        if (first + row < rows_ && col < n_) *reinterpret_cast<uint4*>(to) = bits;
      } else if (first + row < rows_) {
#pragma unroll 1
        for (int j = 0; j < min(8, n_ - col); ++j) to[j] = from[j];
      }
    }
  }

  const EpilogueArguments<Fusion>& args_;
  Buffers& shared_;
  Seat seat_;
  int batch_, rows_, col_, n_, places_[ROWS_PER_THREAD];
  uint32_t held_[Inputs::room][2 * SLABS];
};

}  // namespace autogemm::hopper
