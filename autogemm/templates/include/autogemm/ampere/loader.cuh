// The operands of a call, and where in them a thread's copies start.
#pragma once

#include "autogemm/ampere/tiles.cuh"
#include "autogemm/common/rows.cuh"

namespace autogemm::ampere {

// The B are a gated GEMM's two PRODUCTS, or else lie side by side. No warp straddles two.
template <class Rows, class TileA, class TileB, int B_COUNT, int PRODUCTS>
struct Loader {
  using A = TileA;
  using B = TileB;

  Operand a, b[B_COUNT];
  int b_widths[B_COUNT];

  void describe(Host& host) {
    if constexpr (!Rows::IS_ROUTED) a = A::describe(host);
    for (int i = 0; i < B_COUNT; ++i) {
      const int width = b_widths[i] = host.b_width(i);
      host.require(width > 0 && (i == B_COUNT - 1 || PRODUCTS == 2 || width % B::columns == 0));
      b[i] = B::describe(host, host.b(i), width);
    }
  }

  AUTOGEMM_DEVICE typename A::Source source_of_a(const Work& work, const Rows& rows) const {
    if constexpr (Rows::IS_ROUTED) {
      const auto line_of = [&](int row) { return rows.top.quotient(rows[min(row, work.row_end - 1)]); };
      return A::source({rows.a, 0, rows.a_pitch}, work, line_of);
    } else {
      return A::source(a, work, [](int row) { return row; });
    }
  }

  // For the warp that has the tile's columns from `first` on.
  AUTOGEMM_DEVICE typename B::Source source_of_b(const Work& work, int first, int product) const {
    int col = work.col + first, which = product;
    while (PRODUCTS == 1 && which < B_COUNT - 1 && col >= b_widths[which]) col -= b_widths[which++];
    return B::source(b[which], work.b_batch, col, b_widths[which]);
  }
};

}  // namespace autogemm::ampere
