// A loader fills the stages of the ring. The producer thread issues its TMA loads, HELPER_WARPS more warps copy
// what TMA cannot, and each consumer sees a full stage through a Reader.
#pragma once

#include "autogemm/hopper/pipeline.cuh"
#include "autogemm/hopper/tensor_map.cuh"

namespace autogemm::hopper {

struct Seat {
  int warp, slab;  // a consumer's warp within its block, and its warpgroup's first slab of the left tile
  int first_row = slab * MMA_ROWS + warp % 4 * WARP_ROWS;
};

// Loads A and B by TMA. Other loaders derive from it, and replace what they do otherwise.
template <class RingStage, int B_COUNT>
struct TmaLoader {
  using Stage = RingStage;
  using A = typename Stage::A;
  using B = typename Stage::B;
  static constexpr int HELPER_WARPS = 0, EXTRA_STEPS = 0;  // the latter after those of K
  static constexpr bool SYNCS_CONSUMERS = false;  // its Readers wait for each other, so none may sit a tile out

  CUtensorMap a, b[B_COUNT];
  int a_batch_step, b_batch_step[B_COUNT], b_widths[B_COUNT];  // an operand that is broadcast has a step of 0
  int a_tile_bytes;  // less than a whole tile's, where A has fewer rows

  struct Shared {
    Barriers<Stage::COUNT> ring;
  };

  struct Reader {
    // May change a full stage, the ring's `index`-th, before the MMAs of the tile's `step` read it.
    AUTOGEMM_DEVICE void prepare(Stage&, int index, int step) {}
    // Gives a function from an accumulator's part and element to the scale of its sum over that stage.
    template <int PARTS>
    AUTOGEMM_DEVICE auto scales(int index) const { return [](int, int) { return 1.f; }; }
  };

  template <class Gemm>
  AUTOGEMM_DEVICE Reader reader(const Gemm&, Shared&, const Work&, Seat) const { return {}; }

  // Where one tile's operands come from. A step is a stage's worth of K.
  struct Sources {
    Source a, b, up;
    Share share_a, share_b;
  };

  AUTOGEMM_DEVICE Sources sources(const Work& work, Share share_a = {}, Share share_b = {}) const {
    const Source rows{a, work.row, work.batch * a_batch_step, work.k_first};
    return {rows, columns(work, 0), columns(work, Stage::PRODUCTS - 1), share_a, share_b};
  }

  AUTOGEMM_DEVICE void prefetch_maps() const {
    prefetch(a);
    for (const CUtensorMap& map : b) prefetch(map);
  }

  // What a stage's barrier counts besides the producer's arrival: the helpers' arrivals, and TMA's bytes.
  AUTOGEMM_DEVICE int helper_arrivals(const Shape&) const { return 0; }
  AUTOGEMM_DEVICE int stage_bytes(int step) const { return Stage::BLOCKS * (Stage::B_BYTES + a_tile_bytes); }

  template <class AnyShared>
  AUTOGEMM_DEVICE void load_a(const Sources& from, Stage& to, AnyShared&, typename Stage::Ring ring, int step) const {
#pragma unroll
    for (int i = 0; i < Stage::BLOCKS; ++i) {
      const uint32_t tile = address_of(to.blocks[i]) + Stage::A_OFFSET;
      A::load(tile, from.a, step * Stage::BLOCKS + i, ring.full(), Eviction::normal, from.share_a);
    }
  }

  AUTOGEMM_DEVICE void load_b(const Sources& from, Stage& to, int step, uint32_t barrier, Eviction eviction) const {
    constexpr int BLOCKS = Stage::BLOCKS;
#pragma unroll
    for (int i = 0; i < Stage::PRODUCTS * BLOCKS; ++i) {
      const uint32_t tile = address_of(to.blocks[i % BLOCKS]) + i / BLOCKS * B::BYTES;
      B::load(tile, i < BLOCKS ? from.b : from.up, step * BLOCKS + i % BLOCKS, barrier, eviction, from.share_b);
    }
  }

  // These two move the tiles at an edge back inside. Lines start on 16 bytes, so a tile moves along them in 8s.
  static void keep_rows_inside(Host& host) {
    constexpr int STEP = A::k_major ? 1 : 8;
    if (host.shape.m >= A::rows) host.shape.last_row = ceil_div(host.shape.m - A::rows, STEP) * STEP;
  }
  static void keep_columns_inside(Host& host) {
    if (B::is_packed || host.b_width(B_COUNT - 1) < B::rows) return;
    host.shape.last_col = ceil_div(host.shape.n - B::rows, 8) * 8;
  }

  void describe(Host& host) {
    describe_b(host);
    describe_a(host, host.a(), host.shape.k);
  }

  // For two other matrices, of the same M and N and of this depth.
  void describe(Host& host, const View& left, const View& right, int k) {
    describe_b(host, 0, right, k);
    describe_a(host, left, k);
  }

 protected:
  void describe_b(Host& host) {
    for (int i = 0; i < B_COUNT; ++i) describe_b(host, i, host.b(i), host.shape.k);
  }

 private:
  void describe_a(Host& host, const View& v, int k) {
    // Rows that are never loaded hold old bytes, which reach only sums that are never stored.
    const int m = host.shape.m;
    const bool is_short = A::k_major && A::BOX_LINES == A::rows && m < A::rows;
    a_tile_bytes = is_short ? m * A::spans * K_BLOCK_BYTES : A::BYTES;
    a_batch_step = describe_tiles<A>(host, a, v, m, k, v.stride.row, v.stride.col, is_short ? m : A::BOX_LINES);
  }

  void describe_b(Host& host, int i, const View& v, int k) {
    const int width = b_widths[i] = host.b_width(i);
    host.require(width > 0 && (i == B_COUNT - 1 || Stage::PRODUCTS == 2 || width % B::rows == 0));
    if constexpr (B::is_packed) {
      b_batch_step[i] = describe_records(host, b[i], v, width);
    } else {
      b_batch_step[i] = describe_tiles<B>(host, b[i], v, width, k, v.stride.col, v.stride.row, B::BOX_LINES);
    }
  }

  // The B that are not a gated GEMM's two products lie side by side. No tile straddles two.
  AUTOGEMM_DEVICE Source columns(const Work& work, int which) const {
    int col = work.col;
    while (Stage::PRODUCTS == 1 && which < B_COUNT - 1 && col >= b_widths[which]) col -= b_widths[which++];
    return {b[which], col, work.b_batch * b_batch_step[which], work.k_first};
  }

  // These two give the operand's step from one matrix to the next.
  template <class Tile>
  static int describe_tiles(Host& host, CUtensorMap& map, const View& v, int rows, int k, int64_t row_stride,
                            int64_t k_stride, int box_lines) {
    using T = typename Tile::Element;
    const int count = v.stride.batch ? host.shape.batch : 1;
    const Matrix x = Tile::k_major ? Matrix{v.data, count, rows, k, v.stride.batch, row_stride, k_stride}
                                   : Matrix{v.data, count, k, rows, v.stride.batch, k_stride, row_stride};
    encode<T>(host, map, readable<T>(host, x), Tile::SPAN_DEPTH, box_lines);
    return count > 1;
  }

  static int describe_records(Host& host, CUtensorMap& map, const View& v, int columns) {
    constexpr int LINE = LINE_BYTES / sizeof(uint32_t);
    const int64_t lines = int64_t{ceil_div(host.shape.k, RECORD_DEPTH)} * B::Record::RECORD_BYTES / LINE_BYTES;
    const int64_t pitch = v.stride.row, step = pitch > 0 ? v.stride.batch / pitch : 0;
    const int64_t slabs = (host.shape.batch - 1) * step + ceil_div(columns, MMA_ROWS);
    const Matrix x{v.data, int(slabs), int(lines), LINE, pitch, LINE, v.stride.col};
    host.require(x.is_aligned<uint32_t>() && pitch >= lines * LINE && step * pitch == v.stride.batch);
    host.require(slabs < INT_MAX / 2 && lines < INT_MAX / 2);
    encode<uint32_t>(host, map, x, LINE, B::BOX_LINES, B::SLABS);
    return step;
  }
};

// For groups along K, whose last stage runs on into the next group. The TEAM threads that share a tile clear that
// part. Both tiles have their lines across K.
template <class Tma, int TEAM>
struct DepthGroupLoader : Tma {
  using Stage = typename Tma::Stage;
  static constexpr bool SYNCS_CONSUMERS = true;

  struct Reader : Tma::Reader {
    int depth, team;

    AUTOGEMM_DEVICE void prepare(Stage& stage, int, int step) {
      constexpr int VECTORS_PER_LINE = K_BLOCK_BYTES / 16, VECTORS = Stage::BLOCK_BYTES / 16, LINES = Stage::A::DEPTH;
      if (depth >= (step + 1) * Stage::DEPTH) return;
      const int kept = depth - step * Stage::DEPTH;
#pragma unroll 1
      for (int i = threadIdx.x % TEAM; i < Stage::BLOCKS * VECTORS; i += TEAM) {
        if (i / VECTORS * LINES + i / VECTORS_PER_LINE % LINES >= kept) reinterpret_cast<uint4*>(stage.blocks)[i] = {};
      }
      publish_writes();
      sync_threads(4 + team, TEAM);
    }
  };

  template <class Gemm>
  AUTOGEMM_DEVICE Reader reader(const Gemm&, typename Tma::Shared&, const Work& work, Seat seat) const {
    return {{}, work.depth, seat.warp / 4 / (TEAM / WARPGROUP)};
  }
};

}  // namespace autogemm::hopper
