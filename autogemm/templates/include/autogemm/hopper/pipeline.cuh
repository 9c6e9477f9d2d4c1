// The ring of stages in shared memory, and the tiles that TMA fills them with.
#pragma once

#include "autogemm/common/packed.cuh"
#include "autogemm/hopper/ptx.cuh"

namespace autogemm::hopper {

// A k-block is 128 bytes of K, whatever the element: the span of the swizzle, and four MMAs.
constexpr int K_BLOCK_BYTES = 128, MMAS_PER_K_BLOCK = 4;
constexpr int SLAB_BYTES = MMA_ROWS * K_BLOCK_BYTES, MOST_SHARED_BYTES = 227 << 10;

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

// An operand's tensor map, and where in it a tile starts.
struct Source {
  const CUtensorMap& map;
  int row, batch, k;
};

// This block's part in loading a tile that several share: which slice it loads, and for which ranks.
struct Share {
  int slice = 0;
  uint16_t ranks = 0;
};

// What every sort of tile does with its boxes, which it lists in `for_each_box`.
template <class Self, int SHARERS>
struct Boxes {
  static constexpr int sharers = SHARERS;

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

// RECORDS records of each slab of 64 columns of B. TMA sees a slab as a matrix of lines, and so gives zeros past
// the end of K. The slabs of all groups are one run.
template <class T, class Format, int COLUMNS, int RECORDS>
struct PackedTile : Boxes<PackedTile<T, Format, COLUMNS, RECORDS>, 1> {
  using Record = Codes<T, Format>;
  static constexpr bool is_packed = true;
  static constexpr int rows = COLUMNS, records = RECORDS, SLABS = COLUMNS / MMA_ROWS;
  static constexpr int SLAB = RECORDS * Record::RECORD_BYTES, BYTES = SLABS * SLAB, BOX_LINES = SLAB / LINE_BYTES;
  static_assert(COLUMNS % MMA_ROWS == 0 && BOX_LINES <= 256);

  template <class F>
  AUTOGEMM_DEVICE static void for_each_box(Source from, int block, Share, F visit) {
    visit(Coordinate{0, block * BOX_LINES, from.batch + from.row / MMA_ROWS}, 0);
  }
};

// One of the COUNT stages of a ring: BLOCKS blocks, each with a tile of B for each product, and then one of A.
// The MMA takes 64 rows of a "left" tile and the whole of a "right" one. B is the left one in a swapped kernel.
template <class TileA, class TileB, int PRODUCT_COUNT, int BLOCK_COUNT, int STAGES, bool SWAPPED>
struct Stage {
  using A = TileA;
  using B = TileB;
  using Ring = Cursor<STAGES>;
  static constexpr bool IS_SWAPPED = SWAPPED;
  static constexpr int COUNT = STAGES, PRODUCTS = PRODUCT_COUNT, BLOCKS = BLOCK_COUNT, DEPTH = BLOCKS * A::DEPTH;
  static constexpr int B_BYTES = PRODUCTS * B::BYTES, A_OFFSET = ceil_div(B_BYTES, 1024) * 1024;
  static constexpr int BLOCK_BYTES = A_OFFSET + A::BYTES, MMAS = A::MMAS;  // of a block

  uint8_t blocks[BLOCKS][BLOCK_BYTES];
};

}  // namespace autogemm::hopper
