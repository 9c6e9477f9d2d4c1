// Partial sums of a split K: how they travel, add up and leave through the epilogue.
//
// They travel as quads, the four elements that a thread holds of one 16x8 patch, and leave as runs,
// four neighbours in a row. Splits are always added in the same order, so the result is deterministic.
#pragma once

#include "autogemm/common/epilogue.cuh"

namespace autogemm {

template <class T>
struct alignas(4 * sizeof(T)) Quad {
  T at[4];

  template <int N>
  AUTOGEMM_DEVICE static Quad of(const T (&acc)[N], int patch) {
    return {acc[4 * patch], acc[4 * patch + 1], acc[4 * patch + 2], acc[4 * patch + 3]};
  }
  AUTOGEMM_DEVICE void operator+=(Quad other) {
#pragma unroll
    for (int i = 0; i < 4; ++i) at[i] += other.at[i];
  }
  AUTOGEMM_DEVICE Quad crossed() const { return {at[1], at[0], at[3], at[2]}; }
  AUTOGEMM_DEVICE uint4 bits() const { return *reinterpret_cast<const uint4*>(at); }

  // Neighbouring lanes trade halves: the even one gets a run of the upper row, the odd one of the lower.
  AUTOGEMM_DEVICE Quad to_run() const {
    const bool is_odd = lane_index() % 2;
    const T first = __shfl_xor_sync(~0u, is_odd ? at[0] : at[2], 1);
    const T second = __shfl_xor_sync(~0u, is_odd ? at[1] : at[3], 1);
    return is_odd ? Quad{first, second, at[2], at[3]} : Quad{at[0], at[1], first, second};
  }
};

// A run's way through the epilogue. All that needs no sum is done first, while the sums are awaited.
template <class Fusion>
class Run {
  using Out = typename Fusion::Out;

 public:
  Run() = default;

  // What lies at or past the work's last row or `col_end` is not stored, and reads the last element before them.
  template <class Rows>
  AUTOGEMM_DEVICE Run(const EpilogueArguments<Fusion>& args, const Work& work, Rows rows, int row, int col, int col_end)
      : count_(row < work.row_end ? col_end - col : 0) {
    row = rows[min(row, work.row_end - 1)];
#pragma unroll
    for (int output = 0; output < Fusion::OUTPUTS; ++output) {
      to_[output] = args.out[output].template at<Out>(work.batch, row, 0) + col;
    }
    Fusion::Inputs::for_each([&](auto input) {
      const int batch = input.kind == Kind::row ? work.b_batch : work.batch;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        inputs_[i][input.index] = widen(*input.at(args.inputs[input.index], batch, row, min(col + i, col_end - 1)));
      }
    });
    pin(to_), pin(count_);
  }

  template <bool IS_ALIGNED, class Acc>
  AUTOGEMM_DEVICE void store(const EpilogueArguments<Fusion>& args, const Quad<Acc> (&sums)[Fusion::PRODUCTS]) const {
    Quad<Out> runs[Fusion::OUTPUTS];
    args.template apply<4>([&](int product, int i) { return sums[product].at[i]; },
                           [&](auto input, int i) { return inputs_[i][input.index]; },
                           [&](int output, int i, auto value) { runs[output].at[i] = narrow<Out>(value); });
#pragma unroll
    for (int output = 0; output < Fusion::OUTPUTS; ++output) {
      if constexpr (IS_ALIGNED) {
        if (count_ > 0) *reinterpret_cast<Quad<Out>*>(to_[output]) = runs[output];
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (i < count_) to_[output][i] = runs[output].at[i];
        }
      }
    }
  }

 private:
  Out* to_[Fusion::OUTPUTS];
  int count_;
  float inputs_[4][Fusion::Inputs::room];
};

template <class Fusion, class Acc, int N>
AUTOGEMM_DEVICE void store_runs(const EpilogueArguments<Fusion>& args, const Run<Fusion> (&runs)[N],
                                const Quad<Acc> (&sums)[N][Fusion::PRODUCTS]) {
  if (args.is_aligned) {
#pragma unroll
    for (int i = 0; i < N; ++i) runs[i].template store<true>(args, sums[i]);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) runs[i].template store<false>(args, sums[i]);
  }
}

}  // namespace autogemm
