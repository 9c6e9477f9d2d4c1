// The loader of a routed GEMM, whose rows of A lie anywhere and so come by cp.async.
#pragma once

#include "autogemm/hopper/loader.cuh"

namespace autogemm::hopper {

template <class Tma, int WARPS>
struct GatherLoader : Tma {
  using Stage = typename Tma::Stage;
  using Shared = typename Tma::Shared;
  static constexpr int HELPER_WARPS = WARPS;

  struct Reader : Tma::Reader {
    AUTOGEMM_DEVICE void prepare(Stage&, int, int) { publish_writes(); }
  };

  void describe(Host& host) { this->describe_b(host), this->a_tile_bytes = 0; }

  template <class Gemm>
  AUTOGEMM_DEVICE Reader reader(const Gemm&, Shared&, const Work&, Seat) const { return {}; }
  AUTOGEMM_DEVICE void prefetch_maps() const {
    for (const CUtensorMap& map : this->b) prefetch(map);
  }
  AUTOGEMM_DEVICE int helper_arrivals(const Shape&) const { return WARPS * WARP; }
  AUTOGEMM_DEVICE void load_a(const typename Tma::Sources&, Stage&, Shared&, typename Stage::Ring, int) const {}

  // The helpers fill each stage's tile of A, eight lanes to a line, and each lane arrives. Rows past the group's
  // end keep whatever was there, for sums that are never stored.
  template <class Gemm>
  AUTOGEMM_DEVICE void help(const Gemm& gemm, Stage* stages, Shared&, typename Stage::Ring& ring, const Work& work,
                            int warp) const {
    const auto& routing = gemm.rows;
    const int k = gemm.shape.k;
    using A = typename Stage::A;
    constexpr int AT_ONCE = 4 * WARPS, PASSES = ceil_div(A::rows, AT_ONCE), SIZE = sizeof(typename A::Element);
    const int first_row = 4 * warp + lane_index() / 8, vector = lane_index() % 8;
    const int rows = min(A::rows, work.row_end - work.row);
    uint32_t sources[PASSES];
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      sources[pass] = routing.top.quotient(routing[work.row + min(first_row + pass * AT_ONCE, rows - 1)]);
    }
    int64_t byte = int64_t{work.steps.first} * Stage::DEPTH * SIZE + vector * 16;
#pragma unroll 1
    for (int step = 0; step < work.steps.count; ++step, ring.advance()) {
      ring.wait_until_empty();
#pragma unroll 1
      for (int span = 0; span < Stage::BLOCKS * A::spans; ++span, byte += K_BLOCK_BYTES) {
        const int bytes = max(min(int64_t{k} * SIZE - byte, int64_t{16}), int64_t{0});
        const uint8_t* from = routing.a + (bytes ? byte : 0);
        const uint32_t tile = address_of(stages[ring.stage].blocks[span / A::spans]) + Stage::A_OFFSET;
        const uint32_t to = tile + span % A::spans * A::SPAN_BYTES;
        pin(sources);  // or the compiler would keep a whole address for each
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {  // the swizzle repeats after two
          const int offset = A::offset(first_row + pass % 2 * AT_ONCE, vector) + pass / 2 * 2 * AT_ONCE * K_BLOCK_BYTES;
          const uint8_t* source = from + uint64_t{sources[pass]} * routing.a_pitch;
          copy_async_if(pass * AT_ONCE < rows - first_row, to + offset, source, bytes);
        }
      }
      arrive_after_copies(ring.full());
    }
  }
};

}  // namespace autogemm::hopper
