// An epilogue's sums along rows and columns.
//
// Each warp adds up what it holds, and leaves that share in the workspace. A second kernel adds the shares in a fixed
// order, so the bits repeat and no warp waits for another.
#pragma once

#include "autogemm/common/host.cuh"

namespace autogemm {

// `count` lines of `length` sums, which add up to the output.
struct Shares {
  float *data, *out;
  int count, length;
  int64_t out_stride;

  AUTOGEMM_DEVICE float& at(int line, int index) const { return data[int64_t{line} * length + index]; }
};

template <int OUTPUTS>
struct AllShares {
  Shares of[OUTPUTS];  // of no length, for an output that is no sum
};

constexpr int ADDING_WARPS = 16;

// A lane takes one sum, and each warp every ADDING_WARPS-th of its shares.
template <int OUTPUTS>
__global__ void __launch_bounds__(ADDING_WARPS * WARP) add_shares(const __grid_constant__ AllShares<OUTPUTS> all) {
  __shared__ float of_warp[ADDING_WARPS][WARP];
  const Shares& shares = all.of[blockIdx.y];
  const int warp = threadIdx.x / WARP, index = blockIdx.x * WARP + lane_index();
  const int count = index < shares.length ? shares.count : 0;
  wait_for_previous_kernel();
  let_next_kernel_start();
  float sum = 0;
#pragma unroll 8
  for (int line = warp; line < count; line += ADDING_WARPS) sum += shares.at(line, index);
  of_warp[warp][lane_index()] = sum;
  __syncthreads();
  if (warp > 0 || count == 0) return;
#pragma unroll
  for (int other = 1; other < ADDING_WARPS; ++other) sum += of_warp[other][lane_index()];
  shares.out[index * shares.out_stride] = sum;
}

// For warpgroups that each hold ROWS by COLS elements, at multiples of those.
template <class Fusion, int ROWS, int COLS>
struct SumsOfTiles : AllShares<Fusion::OUTPUTS> {
  void describe(Host& host, const EpilogueArguments<Fusion>& args) {
    const int m = host.shape.m, n = host.shape.n;
    Fusion::Outputs::for_each([&](auto output) {
      const View& out = args.out[output.index];
      Shares& shares = this->of[output.index] = {nullptr, static_cast<float*>(out.data)};
      if (output.form == Form::row_sum) shares.count = ceil_div(n, COLS), shares.length = m;
      if (output.form == Form::col_sum) shares.count = ceil_div(m, ROWS) * 4, shares.length = n;
      shares.out_stride = output.form == Form::row_sum ? out.stride.row : out.stride.col;
      const int64_t bytes = int64_t{4} * shares.count * shares.length;
      if (output.is_sum) shares.data = static_cast<float*>(host.take_workspace(bytes));
    });
  }

  // After the GEMM.
  void add_up(Host& host) const {
    if constexpr (Fusion::Outputs::has_sums) {
      int longest = 0;
      for (const Shares& shares : this->of) longest = max(longest, shares.length);
      const AllShares<Fusion::OUTPUTS>& all = *this;
      const dim3 grid(ceil_div(longest, WARP), Fusion::OUTPUTS);
      host.launch(add_shares<Fusion::OUTPUTS>, grid, ADDING_WARPS * WARP, 0, 1, all);
    }
  }

  // A warp's share of a row, from each lane's. `col` is the warpgroup's first.
  AUTOGEMM_DEVICE void leave_row(int output, float sum, int row, int col, const Shape& shape) const {
    sum = sum_of_row(sum);
    if (lane_index() % 4 == 0 && row < shape.m && col < shape.n) this->of[output].at(col / COLS, row) = sum;
  }

  // A warp's share of the 4 N columns from `col` on, of which each lane has N. `row` is the warp's first.
  template <int N>
  AUTOGEMM_DEVICE void leave_columns(int output, float (&sums)[N], int row, int col, const Shape& shape) const {
    static_assert(N % 8 == 0);
    halve<N / 2>(sums, 16), halve<N / 4>(sums, 8), halve<N / 8>(sums, 4);  // eight lanes hold each column
    const int line = row / ROWS * 4 + row % MMA_ROWS / WARP_ROWS;
#pragma unroll
    for (int i = 0; i < N / 8; ++i) {
      const int held = lane_index() / 4 * (N / 8) + i, own = col + fragment_col(held / 2 * 4 + held % 2);
      if (line < this->of[output].count && own < shape.n) this->of[output].at(line, own) = sums[i];
    }
  }

 private:
  // Two lanes trade halves of their sums, and keep one each. To choose between elements, and not between their
  // values, would make an index of the lane and put the array in local memory.
  template <int HALF>
  AUTOGEMM_DEVICE static void halve(float* sums, int distance) {
    const bool is_upper = lane_index() & distance;
#pragma unroll
    for (int i = 0; i < HALF; ++i) {
      const float lower = sums[i], upper = sums[i + HALF];
      sums[i] = (is_upper ? upper : lower) + of_other_lane(is_upper ? lower : upper, distance);
    }
  }
};

}  // namespace autogemm
