// The loader of fp8 with block scales. A stage is one k-block, and a helper warp fetches its scales.
#pragma once

#include "autogemm/hopper/loader.cuh"

namespace autogemm::hopper {

constexpr int SCALE_BLOCK = 128;

template <class Tma, int SLOT_A, int SLOT_B>
struct BlockScaleLoader : Tma {
  using Stage = typename Tma::Stage;
  using Ring = typename Stage::Ring;
  static constexpr int HELPER_WARPS = 1, ROWS = Stage::A::rows;

  View scales[2];

  // One for each row of A, and those of the two blocks that a tile of B can touch.
  struct alignas(16) Scales {
    float a[ROWS + 4], b[2];
  };

  struct Shared {
    Scales scales[Stage::COUNT];
    Barriers<Stage::COUNT> ring;
  };

  struct Reader : Tma::Reader {
    const Shared& shared;
    int row, col;  // the first of this warp's 16, among a stage's scales; and where the tile starts

    template <int PARTS>
    AUTOGEMM_DEVICE auto scales(int index) const {
      if constexpr (Stage::IS_SWAPPED) {
        return by_column(shared.scales[index]);
      } else {
        return by_row<PARTS>(shared.scales[index], row, col);
      }
    }
  };

  static void keep_columns_inside(Host&) {}  // a tile that was moved could touch one more block
  void describe(Host& host) { Tma::describe(host), scales[0] = host.input(SLOT_A), scales[1] = host.input(SLOT_B); }

  template <class Gemm>
  AUTOGEMM_DEVICE Reader reader(const Gemm& gemm, Shared& shared, const Work& work, Seat seat) const {
    const int skipped = decltype(gemm.rows)::IS_GROUPED ? work.row % 4 * loads_vectors(gemm.shape) : 0;
    return {{}, shared, seat.first_row + skipped, work.col};
  }

  AUTOGEMM_DEVICE int helper_arrivals(const Shape& shape) const { return loads_vectors(shape) ? 2 : WARP; }

  template <class Gemm>
  AUTOGEMM_DEVICE void help(const Gemm& gemm, Stage*, Shared& shared, Ring& ring, const Work& work, int) const {
    if (!loads_vectors(gemm.shape)) return load_each(shared.scales, ring, gemm.shape.n, work);
    if (lane_index() == 0) load_vectors(shared.scales, ring, gemm.shape.n, work);
    __syncwarp();
  }

 private:
  // Whether A is the left tile, and its scales lie in whole vectors of 16 bytes, down each column.
  AUTOGEMM_DEVICE bool loads_vectors(const Shape& shape) const {
    const View& a = scales[0];
    return !Stage::IS_SWAPPED && a.stride.row == 1 && (uintptr_t(a.data) | 4 * (a.stride.col | shape.m)) % 16 == 0;
  }

  // A whole warp fills each stage's scales, and adds its 32 arrivals to the producer's one. Rows past the
  // edge keep whatever was there, for sums that are never stored.
  AUTOGEMM_DEVICE void load_each(Scales* stages, Ring& ring, int n, const Work& work) const {
    const int block = min(work.col + lane_index() * SCALE_BLOCK, n - 1) / SCALE_BLOCK;
    const float* a = scales[0].at<float>(0, work.row + lane_index(), work.steps.first);
    const float* b = scales[1].at<float>(work.b_batch, work.steps.first, block);
    const int rows_left = min(ROWS, work.row_end - work.row) - lane_index();
#pragma unroll 1
    for (int step = 0; step < work.steps.count; ++step, ring.advance()) {
      ring.wait_until_empty();
      Scales& stage = stages[ring.stage];
#pragma unroll
      for (int i = 0; i < ROWS; i += WARP) {
        copy_async_if(i < rows_left, stage.a + lane_index() + i, a + i * scales[0].stride.row);
      }
      copy_async_if(lane_index() < 2, stage.b + lane_index(), b);
      arrive_after_copies(ring.full());
      a += scales[0].stride.col, b += scales[1].stride.row;
    }
  }

  // For vectors, one thread with two arrivals does: large tiles leave shared memory no cycle to spare. A group may
  // start within a vector, and its tile's first scale then lies at `work.row % 4`.
  AUTOGEMM_DEVICE void load_vectors(Scales* stages, Ring& ring, int n, const Work& work) const {
    const int first = work.row & -4, bytes = max(min(work.row + ROWS, work.row_end) - first + 3, 0) / 4 * 16;
    const float* a = scales[0].at<float>(0, first, work.steps.first);
    const float* b = scales[1].at<float>(work.b_batch, work.steps.first, min(work.col, n - 1) / SCALE_BLOCK);
    const bool has_second = work.col / SCALE_BLOCK < (n - 1) / SCALE_BLOCK;
#pragma unroll 1
    for (int step = 0; step < work.steps.count; ++step, ring.advance()) {
      ring.wait_until_empty();
      Scales& stage = stages[ring.stage];
      arrive_expecting(ring.full(), bytes);
      if (bytes) bulk_load(address_of(stage.a), a, bytes, ring.full());
      copy_async_if(true, stage.b, b);
      copy_async_if(has_second, stage.b + 1, b + scales[1].stride.col);
      arrive_after_copies(ring.full());
      a += scales[0].stride.col, b += scales[1].stride.row;
    }
  }

  // For a left tile that is A. The tile of B passes into a second block of scales, if its width lets it.
  template <int PARTS>
  AUTOGEMM_DEVICE static auto by_row(const Scales& scales, int row, int col) {
    constexpr int STEP = Stage::B::rows & -Stage::B::rows;  // tiles start at multiples of this
    Values<2 * PARTS> mine[2];
#pragma unroll
    for (int i = 0; i < 2 * PARTS; ++i) {
      const float a = scales.a[row + i / 2 * MMA_ROWS + fragment_row(2 * i)];
      mine[0].at[i] = a * scales.b[0], mine[1].at[i] = a * scales.b[1];
    }
    const int edge = STEP >= SCALE_BLOCK ? SCALE_BLOCK : SCALE_BLOCK - col % SCALE_BLOCK;
    return [=](int part, int i) {
      const int first = i / 4 * 8, which = 2 * part + i / 2 % 2;
      const bool is_past = first >= SCALE_BLOCK || (first >= STEP && first / STEP * STEP >= edge);
      return is_past ? mine[1].at[which] : mine[0].at[which];
    };
  }

  // For a right tile that is A. The tile of B lies in one block.
  AUTOGEMM_DEVICE static auto by_column(const Scales& scales) {
    Values<ROWS / 4> mine;
#pragma unroll
    for (int i = 0; i < ROWS / 4; ++i) mine.at[i] = scales.a[fragment_col(i / 2 * 4 + i % 2)] * scales.b[0];
    return [=](int, int i) { return mine.at[i / 4 * 2 + i % 2]; };
  }
};

}  // namespace autogemm::hopper
