// A warp's way out: 16 rows by up to 128 bytes at a time, through shared memory, with no wider barrier.
#pragma once

#include "autogemm/common/arguments.cuh"
#include "autogemm/hopper/ptx.cuh"

namespace autogemm::hopper {

constexpr int CHUNK_ROW_BYTES = 128, CHUNK_BYTES = WARP_ROWS * CHUNK_ROW_BYTES;

// A tile whose width is no multiple of a chunk's ends in a narrower one, which has a map of its own.
struct OutputMaps {
  CUtensorMap whole, last;
};

// Where a chunk goes. Rows and columns from the ends on are not written.
struct Destination {
  const OutputMaps& maps;
  const View& view;
  int batch, row, col, row_end, col_end;
  bool by_tma;
};

template <class Out, int BUFFERS>
class Staging {
 public:
  static constexpr int CHUNK_COLS = CHUNK_ROW_BYTES / sizeof(Out);

  AUTOGEMM_DEVICE explicit Staging(uint8_t* buffers) : buffers_(buffers) {}

  // `values` are a thread's, in the accumulator's order.
  template <class T, int N>
  AUTOGEMM_DEVICE void store(const T (&values)[N], const Destination& to) {
    constexpr int COLS = 2 * N;
    uint8_t* buffer = buffers_ + next_ * CHUNK_BYTES;
    next_ = (next_ + 1) % BUFFERS;
    if (elect_one()) wait_for_store_reads<BUFFERS - 1>();
    __syncwarp();
    write<COLS>(buffer, values);
    publish_writes();
    __syncwarp();
    if (!to.by_tma) copy_out<COLS>(buffer, to);
    if (elect_one()) {
      const CUtensorMap& map = COLS == CHUNK_COLS ? to.maps.whole : to.maps.last;
      if (to.by_tma) tma_store(map, {to.col, to.row, to.batch}, address_of(buffer));
      commit_stores();
    }
  }

  // Shared memory must outlast the stores that read it.
  AUTOGEMM_DEVICE void drain() const {
    if (elect_one()) wait_for_store_reads<0>();
  }

 private:
  // A whole chunk is swizzled as its tensor map says, and is free of bank conflicts.
  template <int COLS>
  AUTOGEMM_DEVICE static int offset(int row, int col) {
    const int byte = col * sizeof(Out);
    return row * COLS * sizeof(Out) + (COLS == CHUNK_COLS ? byte ^ row % 8 * 16 : byte);
  }

  template <int COLS, class T, int N>
  AUTOGEMM_DEVICE static void write(uint8_t* buffer, const T (&values)[N]) {
    if constexpr (sizeof(Out) == 2) {
#pragma unroll
      for (int i = 0; i < N; i += 8) {
        const auto pair = [&](int j) { return pack(Out{}, values[i + j], values[i + j + 1]); };
        const uint32_t at = address_of(buffer) + offset<COLS>(lane_index() % 16, 2 * i + lane_index() / 16 * 8);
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
        *reinterpret_cast<Pair*>(buffer + offset<COLS>(fragment_row(i), fragment_col(i))) = {values[i], values[i + 1]};
      }
    }
  }

  // For what TMA cannot write: rows that are not aligned to 16 bytes, and the last rows of a group.
  template <int COLS>
  AUTOGEMM_DEVICE static void copy_out(const uint8_t* buffer, const Destination& to) {
    const int rows = to.row_end - to.row, cols = min(COLS, to.col_end - to.col);
    Out* out = to.view.at<Out>(to.batch, to.row, to.col);
#pragma unroll 4
    for (int row = 0; row < WARP_ROWS; ++row, out += to.view.stride.row) {
#pragma unroll
      for (int first = 0; first < COLS; first += WARP) {
        const int col = first + lane_index();
        if (row < rows && col < cols) out[col] = *reinterpret_cast<const Out*>(buffer + offset<COLS>(row, col));
      }
    }
  }

  uint8_t* buffers_;
  uint32_t next_ = 0;
};

}  // namespace autogemm::hopper
