// Partial sums of a split K: how they travel, add up and leave through the epilogue.
//
// They travel as quads: the four elements that a thread holds of one 16x8 patch. Splits are always
// added in the same order, so the result is deterministic.
#pragma once

#include "autogemm/hopper/main_loop.cuh"

namespace autogemm::hopper {

template <class Acc>
struct alignas(16) Quad {
  Acc at[4];

  template <int N>
  AUTOGEMM_DEVICE static Quad of(const Acc (&acc)[N], int patch) {
    return {acc[4 * patch], acc[4 * patch + 1], acc[4 * patch + 2], acc[4 * patch + 3]};
  }
  AUTOGEMM_DEVICE void operator+=(Quad other) {
#pragma unroll
    for (int i = 0; i < 4; ++i) at[i] += other.at[i];
  }
  AUTOGEMM_DEVICE uint4 bits() const { return *reinterpret_cast<const uint4*>(at); }
};

// A patch of the output, with the row and column at which to stop. If SWAPPED, its 16 run along N.
template <bool SWAPPED>
struct Patch {
  int batch, first_row, first_col, row_end, col_end;

  AUTOGEMM_DEVICE int row(int i) const { return first_row + (SWAPPED ? fragment_col(i) : fragment_row(i)); }
  AUTOGEMM_DEVICE int col(int i) const { return first_col + (SWAPPED ? fragment_row(i) : fragment_col(i)); }
  AUTOGEMM_DEVICE bool holds(int i) const { return row(i) < row_end && col(i) < col_end; }
};

// While the main loop runs, so that `finish` does not wait for device memory.
template <class Fusion, bool SWAPPED>
AUTOGEMM_DEVICE void prefetch_inputs(const EpilogueArguments<Fusion>& args, Patch<SWAPPED> patch) {
  Fusion::Inputs::for_each([&](auto input) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (patch.holds(i)) prefetch_to_l1(input.at(args.inputs[input.index], patch.batch, patch.row(i), patch.col(i)));
    }
  });
}

// Runs the epilogue on a thread's finished sums, and stores them at any strides.
template <class Fusion, class Acc, bool SWAPPED>
AUTOGEMM_DEVICE void finish(const EpilogueArguments<Fusion>& args, const Quad<Acc> (&sums)[Fusion::PRODUCTS],
                            Patch<SWAPPED> patch) {
  using Out = typename Fusion::Out;
  float inputs[4][Fusion::Inputs::room] = {};
  Fusion::Inputs::for_each([&](auto input) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (!patch.holds(i)) continue;
      inputs[i][input.index] = widen(*input.at(args.inputs[input.index], patch.batch, patch.row(i), patch.col(i)));
    }
  });
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto values = Fusion::apply(sums[0].at[i], sums[Fusion::PRODUCTS - 1].at[i], inputs[i], args.scalars);
#pragma unroll
    for (int output = 0; output < Fusion::OUTPUTS; ++output) {
      Out* to = args.out[output].template at<Out>(patch.batch, patch.row(i), patch.col(i));
      if (patch.holds(i)) *to = narrow<Out>(values.at[output]);
    }
  }
}

}  // namespace autogemm::hopper
