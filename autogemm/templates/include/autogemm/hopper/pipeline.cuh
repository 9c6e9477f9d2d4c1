// The ring of stages in shared memory, and the tiles that TMA fills them with.
#pragma once

#include "autogemm/hopper/arguments.cuh"

namespace autogemm::hopper {

// A k-block is 128 bytes of K, whatever the element: the span of the swizzle, and four MMAs.
constexpr int K_BLOCK_BYTES = 128, MMAS_PER_K_BLOCK = 4;
constexpr int MMA_ROWS = 64, SLAB_BYTES = MMA_ROWS * K_BLOCK_BYTES;
constexpr int SCALE_BLOCK = 128;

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

  AUTOGEMM_DEVICE explicit Cursor(const Barriers<STAGES>& ring) : barriers(address_of(&ring)) {}
  AUTOGEMM_DEVICE uint32_t full() const { return barriers + 8 * stage; }
  AUTOGEMM_DEVICE uint32_t empty() const { return barriers + 8 * (STAGES + stage); }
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

// One k-block of ROWS rows of A, or columns of B. If K is not the unit stride, it lies in slabs of 64.
template <class T, int ROWS, bool K_MAJOR, int SHARERS = 1>
struct Tile {
  using Element = T;
  static constexpr bool k_major = K_MAJOR;
  static constexpr int rows = ROWS, DEPTH = K_BLOCK_BYTES / sizeof(T), BYTES = ROWS * K_BLOCK_BYTES;
  static constexpr int BOX_LINES = (K_MAJOR ? ROWS : DEPTH) / SHARERS;
  static_assert(BOX_LINES % 8 == 0 && (K_MAJOR || (ROWS % MMA_ROWS == 0 && sizeof(T) == 2)));

  AUTOGEMM_DEVICE static void load(uint32_t to, Source from, int k_block, uint32_t barrier, Eviction eviction,
                                   Share share = {}) {
    for_each_box(from, k_block, share, [&](Coordinate at, int offset) {
      if constexpr (SHARERS == 1) {
        tma_load(to + offset, from.map, at, barrier, eviction);
      } else {
        tma_multicast(to + offset, from.map, at, barrier, eviction, share.ranks);
      }
    });
  }

  AUTOGEMM_DEVICE static void prefetch(Source from, int k_block, Share share) {
    for_each_box(from, k_block, share, [&](Coordinate at, int) { tma_prefetch(from.map, at); });
  }

  template <class F>
  AUTOGEMM_DEVICE static void for_each_box(Source from, int k_block, Share share, F visit) {
    const int k = k_block * DEPTH, line = share.slice * BOX_LINES;
#pragma unroll
    for (int slab = 0; slab < (K_MAJOR ? 1 : ROWS / MMA_ROWS); ++slab) {
      visit(K_MAJOR ? Coordinate{k, from.row + line, from.batch}
                    : Coordinate{from.row + slab * MMA_ROWS, k + line, from.batch},
            slab * SLAB_BYTES + line * K_BLOCK_BYTES);
    }
  }

  // For one of a k-block's MMAs. `units` is the tile's address within the block, over 16.
  AUTOGEMM_DEVICE static uint64_t descriptor(uint32_t units, int mma) {
    constexpr uint32_t step = (K_MAJOR ? K_BLOCK_BYTES : DEPTH * K_BLOCK_BYTES) / MMAS_PER_K_BLOCK / 16;
    constexpr uint32_t next_slab = K_MAJOR ? 1 : SLAB_BYTES / 16;
    constexpr uint64_t next_8_lines = 8 * K_BLOCK_BYTES / 16, swizzle_128_bytes = 1;
    return (units + mma * step + (next_slab << 16)) | next_8_lines << 32 | swizzle_128_bytes << 62;
  }
};

// The scales of one k-block: one for each row of A, and one for the tile of B, which lies in one block.
template <int ROWS>
struct alignas(8) BlockScales {
  float a[ROWS], b;
};

// A whole warp fills each stage's scales, and adds its 32 arrivals to the producer's one. Rows past the
// edge keep whatever was there, for sums that are never stored.
template <int ROWS, int STAGES>
AUTOGEMM_DEVICE void load_scales(BlockScales<ROWS> (&stages)[STAGES], Cursor<STAGES>& ring, const View (&scales)[2],
                                 const Shape& shape, int row, int col, Steps steps) {
  const float* a = scales[0].at<float>(0, row + lane_index(), steps.first);
  const float* b = scales[1].at<float>(0, steps.first, min(col, shape.n - 1) / SCALE_BLOCK);
  const int rows_left = min(ROWS, shape.m - row) - lane_index();
#pragma unroll 1
  for (int step = 0; step < steps.count; ++step, ring.advance(), a += scales[0].stride.col, b += scales[1].stride.row) {
    ring.wait_until_empty();
    BlockScales<ROWS>& stage = stages[ring.stage];
#pragma unroll
    for (int i = 0; i < ROWS; i += WARP) {
      copy_async_if(i < rows_left, stage.a + lane_index() + i, a + i * scales[0].stride.row);
    }
    copy_async_if(lane_index() == 0, &stage.b, b);
    arrive_after_copies(ring.full());
  }
}

}  // namespace autogemm::hopper
