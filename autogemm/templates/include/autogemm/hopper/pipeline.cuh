// The ring of stages in shared memory, and the tiles that TMA fills them with.
#pragma once

#include "autogemm/hopper/arguments.cuh"

namespace autogemm::hopper {

// A k-block is 128 bytes of K, whatever the element: the span of the swizzle, and four MMAs.
constexpr int K_BLOCK_BYTES = 128, MMAS_PER_K_BLOCK = 4;
constexpr int MMA_ROWS = 64, SLAB_BYTES = MMA_ROWS * K_BLOCK_BYTES;
constexpr int SCALE_BLOCK = 128, MOST_SHARED_BYTES = 227 << 10;

template <int STAGES>
struct Barriers {
  uint64_t full[STAGES], empty[STAGES];

  AUTOGEMM_DEVICE void init(int fillers, int emptiers) {
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage) {
      init_barrier(address_of(full + stage), fillers);
      init_barrier(address_of(empty + stage), emptiers);
    }
  }
};

// One role's place in the ring.
template <int STAGES>
struct Cursor {
  uint32_t barriers;
  int stage = 0;
  uint32_t phase = 0;

  AUTOGEMM_DEVICE static Cursor of_thread(const Barriers<STAGES>& ring) { return {address_of(&ring)}; }
  AUTOGEMM_DEVICE static Cursor of_warp(const Barriers<STAGES>& ring) { return {uniform(address_of(&ring))}; }
  AUTOGEMM_DEVICE uint32_t full() const { return barriers + 8 * stage; }
  AUTOGEMM_DEVICE uint32_t empty() const { return barriers + 8 * (STAGES + stage); }
  AUTOGEMM_DEVICE bool is_full() const { return has_passed(full(), phase); }
  AUTOGEMM_DEVICE void wait_until_full() const { wait(full(), phase); }
  AUTOGEMM_DEVICE void wait_until_empty() const { wait(empty(), phase ^ 1); }

  AUTOGEMM_DEVICE void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
  AUTOGEMM_DEVICE void skip(uint32_t steps) {
    steps += stage;
    phase ^= steps / STAGES & 1;
    stage = steps % STAGES;
  }
};

// This block's part in loading a tile that several share: which slice it loads, and for which ranks.
struct Share {
  int slice = 0;
  uint16_t ranks = 0;
};

// What every sort of tile does with its boxes, which it lists in `for_each_box`.
template <class Self, int SHARERS>
struct Boxes {
  AUTOGEMM_DEVICE static void load(uint32_t to, Source from, int block, uint32_t barrier, Eviction eviction,
                                   Share share = {}) {
    Self::for_each_box(from, block, share, [&](Coordinate at, int offset) {
      if constexpr (SHARERS == 1) {
        tma_load(to + offset, from.map, at, barrier, eviction);
      } else {
        tma_multicast(to + offset, from.map, at, barrier, eviction, share.ranks);
      }
    });
  }

  AUTOGEMM_DEVICE static void prefetch(Source from, int block, Share share = {}) {
    Self::for_each_box(from, block, share, [&](Coordinate at, int) { tma_prefetch(from.map, at); });
  }
};

// SPANS k-blocks of ROWS rows of A, or columns of B. If K is not the unit stride, it lies in slabs of 64.
template <class T, int ROWS, bool K_MAJOR, int SHARERS = 1, int SPANS = 1>
struct Tile : Boxes<Tile<T, ROWS, K_MAJOR, SHARERS, SPANS>, SHARERS> {
  using Element = T;
  static constexpr bool k_major = K_MAJOR, is_packed = false;
  static constexpr int rows = ROWS, spans = SPANS;
  static constexpr int SPAN_DEPTH = K_BLOCK_BYTES / sizeof(T), SPAN_BYTES = ROWS * K_BLOCK_BYTES;
  static constexpr int DEPTH = SPANS * SPAN_DEPTH, BYTES = SPANS * SPAN_BYTES, MMAS = SPANS * MMAS_PER_K_BLOCK;
  static constexpr int BOX_LINES = (K_MAJOR ? ROWS : DEPTH) / SHARERS, SLAB = SLAB_BYTES;
  static_assert(BOX_LINES % 8 == 0 && (K_MAJOR || (ROWS % MMA_ROWS == 0 && sizeof(T) == 2 && SPANS == 1)));

  template <class F>
  AUTOGEMM_DEVICE static void for_each_box(Source from, int block, Share share, F visit) {
    const int k = from.k + block * DEPTH, line = share.slice * BOX_LINES;
#pragma unroll
    for (int i = 0; i < (K_MAJOR ? SPANS : ROWS / MMA_ROWS); ++i) {
      visit(K_MAJOR ? Coordinate{k + i * SPAN_DEPTH, from.row + line, from.batch}
                    : Coordinate{from.row + i * MMA_ROWS, k + line, from.batch},
            i * (K_MAJOR ? SPAN_BYTES : SLAB_BYTES) + line * K_BLOCK_BYTES);
    }
  }

  // Of the 16 bytes `vector` of a row, in a tile whose unit stride is K.
  AUTOGEMM_DEVICE static int offset(int row, int vector) {
    return vector / 8 * SPAN_BYTES + row * K_BLOCK_BYTES + (vector ^ row) % 8 * 16;
  }

  // For one of the tile's MMAs. `units` is the tile's address, over 16.
  AUTOGEMM_DEVICE static uint64_t descriptor(uint32_t units, int mma) {
    constexpr uint32_t step = (K_MAJOR ? K_BLOCK_BYTES : DEPTH * K_BLOCK_BYTES) / MMAS_PER_K_BLOCK / 16;
    constexpr uint32_t next_slab = K_MAJOR ? 1 : SLAB_BYTES / 16;
    constexpr uint64_t next_8_lines = 8 * K_BLOCK_BYTES / 16, swizzle_128_bytes = 1;
    const uint32_t within = mma / MMAS_PER_K_BLOCK * (SPAN_BYTES / 16) + mma % MMAS_PER_K_BLOCK * step;
    return (units + within + (next_slab << 16)) | next_8_lines << 32 | swizzle_128_bytes << 62;
  }
};

// A stage is BLOCKS blocks. Each has a tile of B for each product, and then one of A.
template <class TileA, class TileB, int PRODUCTS, int BLOCK_COUNT>
struct Stage {
  using A = TileA;
  using B = TileB;
  static constexpr int BLOCKS = BLOCK_COUNT, DEPTH = BLOCKS * A::DEPTH, B_BYTES = PRODUCTS * B::BYTES;
  static constexpr int A_OFFSET = ceil_div(B_BYTES, 1024) * 1024, BLOCK_BYTES = A_OFFSET + A::BYTES;

  uint8_t blocks[BLOCKS][BLOCK_BYTES];

  // Where one tile's operands come from. A step is a stage's worth of K.
  struct Sources {
    Source a, b, up;
    Share share_a, share_b;

    template <int B_COUNT>
    AUTOGEMM_DEVICE static Sources of(const Operands<B_COUNT>& operands, const Work& work, Share a = {}, Share b = {}) {
      const auto columns = [&](int which) { return operands.template columns_of_b<PRODUCTS>(work, which); };
      return {operands.rows_of_a(work), columns(0), columns(PRODUCTS - 1), a, b};
    }

    AUTOGEMM_DEVICE void load_a(Stage& to, int step, uint32_t barrier) const {
#pragma unroll
      for (int i = 0; i < BLOCKS; ++i) {
        A::load(address_of(to.blocks[i]) + A_OFFSET, a, step * BLOCKS + i, barrier, Eviction::normal, share_a);
      }
    }

    AUTOGEMM_DEVICE void load_b(Stage& to, int step, uint32_t barrier, Eviction eviction) const {
#pragma unroll
      for (int i = 0; i < PRODUCTS * BLOCKS; ++i) {
        const uint32_t tile = address_of(to.blocks[i % BLOCKS]) + i / BLOCKS * B::BYTES;
        B::load(tile, i < BLOCKS ? b : up, step * BLOCKS + i % BLOCKS, barrier, eviction, share_b);
      }
    }

    AUTOGEMM_DEVICE void prefetch_b(int block) const {
      B::prefetch(b, block, share_b);
      if constexpr (PRODUCTS == 2) B::prefetch(up, block, share_b);
    }
  };

  // Makes zeros of all of K from `kept` on, in tiles whose lines run across K.
  AUTOGEMM_DEVICE void clear_from(int kept, int thread, int threads) {
    constexpr int VECTORS_PER_LINE = K_BLOCK_BYTES / 16, VECTORS = BLOCK_BYTES / 16;
#pragma unroll 1
    for (int i = thread; i < BLOCKS * VECTORS; i += threads) {
      const int k = i / VECTORS * A::DEPTH + i / VECTORS_PER_LINE % A::DEPTH;
      if (k >= kept) reinterpret_cast<uint4*>(blocks)[i] = {};
    }
  }
};

// The scales of one k-block: one for each row of A, and those of the two blocks that a tile of B can touch.
template <int ROWS>
struct alignas(16) BlockScales {
  float a[ROWS + 4], b[2];
};

// A whole warp fills each stage's scales, and adds its 32 arrivals to the producer's one. Rows past the
// edge keep whatever was there, for sums that are never stored.
template <int ROWS, int STAGES>
AUTOGEMM_DEVICE void load_scales(BlockScales<ROWS> (&stages)[STAGES], Cursor<STAGES>& ring, const View (&scales)[2],
                                 int n, const Work& work) {
  const int block = min(work.col + lane_index() * SCALE_BLOCK, n - 1) / SCALE_BLOCK;
  const float* a = scales[0].at<float>(0, work.row + lane_index(), work.steps.first);
  const float* b = scales[1].at<float>(work.b_batch, work.steps.first, block);
  const int rows_left = min(ROWS, work.row_end - work.row) - lane_index();
#pragma unroll 1
  for (int step = 0; step < work.steps.count; ++step, ring.advance()) {
    ring.wait_until_empty();
    BlockScales<ROWS>& stage = stages[ring.stage];
#pragma unroll
    for (int i = 0; i < ROWS; i += WARP) {
      copy_async_if(i < rows_left, stage.a + lane_index() + i, a + i * scales[0].stride.row);
    }
    copy_async_if(lane_index() < 2, stage.b + lane_index(), b);
    arrive_after_copies(ring.full());
    a += scales[0].stride.col, b += scales[1].stride.row;
  }
}

// Whether A's scales lie in whole vectors of 16 bytes, down each column.
AUTOGEMM_DEVICE bool are_vectors(const View& scales, int m) {
  return scales.stride.row == 1 && (reinterpret_cast<uintptr_t>(scales.data) | 4 * (scales.stride.col | m)) % 16 == 0;
}

// For those, one thread with two arrivals does: large tiles leave shared memory no cycle to spare. A group may
// start within a vector, and its tile's first scale then lies at `work.row % 4`.
template <int ROWS, int STAGES>
AUTOGEMM_DEVICE void load_scale_vectors(BlockScales<ROWS> (&stages)[STAGES], Cursor<STAGES>& ring,
                                        const View (&scales)[2], int n, const Work& work) {
  const int first = work.row & -4, bytes = max(min(work.row + ROWS, work.row_end) - first + 3, 0) / 4 * 16;
  const float* a = scales[0].at<float>(0, first, work.steps.first);
  const float* b = scales[1].at<float>(work.b_batch, work.steps.first, min(work.col, n - 1) / SCALE_BLOCK);
  const bool has_second = work.col / SCALE_BLOCK < (n - 1) / SCALE_BLOCK;
#pragma unroll 1
  for (int step = 0; step < work.steps.count; ++step, ring.advance()) {
    ring.wait_until_empty();
    BlockScales<ROWS>& stage = stages[ring.stage];
    arrive_expecting(ring.full(), bytes);
    if (bytes) bulk_load(address_of(stage.a), a, bytes, ring.full());
    copy_async_if(true, stage.b, b);
    copy_async_if(has_second, stage.b + 1, b + scales[1].stride.col);
    arrive_after_copies(ring.full());
    a += scales[0].stride.col, b += scales[1].stride.row;
  }
}

}  // namespace autogemm::hopper
