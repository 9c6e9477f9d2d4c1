// PTX instructions, which take the operands of an `asm` in their order. Each is done as soon as it is issued, but for
// a TMA load: that spoils its place at once, and lands only when a thread waits for it.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "cuda.h"
#include "cuda_runtime.h"

namespace ptx {

using emulator::cluster, emulator::self, emulator::shared, emulator::SHARED_BYTES;

inline void missing(const char* text) { fprintf(stderr, "the emulator lacks: %s\n", text), abort(); }

inline void ex2(float& x) { x = exp2f(x); }
inline void rcp(float& x) { x = 1 / x; }
inline void div(float& a, float b) { a /= b; }
inline void max(float& a, float b) { a = a > b || a != a ? a : b; }
inline void min(float& a, float b) { a = a < b || a != a ? a : b; }

inline uint32_t to_bf16(float x) {
  const uint32_t bits = __float_as_uint(x);
  return x == x ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : 0x7FFF;
}
inline void cvt_rn_bf16x2(uint32_t& bits, float high, float low) { bits = to_bf16(high) << 16 | to_bf16(low); }
inline void cvt_f32_f16(float& x, uint16_t bits) { x = __builtin_bit_cast(_Float16, bits); }

// ---- Threads

inline void mov_u32(uint32_t& lane) { lane = threadIdx.x % 32; }
inline void elect(uint32_t& is_elected) { __syncwarp(), is_elected = threadIdx.x % 32 == 0; }
inline void bar_sync(int barrier, int threads) { meet(barrier, threads, false); }
inline void bar_arrive(int barrier, int threads) { cluster.named[self->rank][barrier].arrive(threads); }
inline void bar_red_or(uint32_t& any, int barrier, int threads, int holds) { any = meet(barrier, threads, holds); }
inline void barrier_cluster_arrive() { self->cluster_round = cluster.whole.arrive(cluster.threads); }
inline void barrier_cluster_wait() { emulator::wait_until([] { return cluster.whole.round != self->cluster_round; }); }
inline void mapa(uint32_t& address, int rank) { address = rank * SHARED_BYTES + address % SHARED_BYTES; }

// ---- mbarriers

struct Mbarrier {
  int32_t bytes;
  int16_t pending, arrivals : 15;
  uint16_t phase : 1;

  static Mbarrier& at(uint32_t address) { return *reinterpret_cast<Mbarrier*>(shared + address); }
  void count(int arrived, int more_bytes) {
    pending -= arrived, bytes += more_bytes, emulator::has_moved = true;
    if (pending == 0 && bytes == 0) pending = arrivals, phase ^= 1;
  }
};

inline void mbarrier_init(uint32_t at, int16_t arrivals) { Mbarrier::at(at) = {0, arrivals, arrivals, 0}; }
inline void mbarrier_arrive(uint32_t at, int bytes = 0) { Mbarrier::at(at).count(1, bytes); }
inline void cp_async_mbarrier_arrive(uint32_t at) { mbarrier_arrive(at); }
inline void mbarrier_test_wait(uint32_t& passed, uint32_t at, uint32_t parity) {
  passed = Mbarrier::at(at).phase != parity;
}
inline void mbarrier_try_wait(uint32_t at, uint32_t parity) {
  emulator::wait_until([&] {
    while (Mbarrier::at(at).phase == parity && emulator::loads.count(at)) emulator::loads.extract(at).mapped()();
    return Mbarrier::at(at).phase != parity;
  });
}

// ---- Memory

inline void atom_acq_rel_gpu_global_add(uint64_t& before, unsigned long long* word) { before = (*word)++; }
inline void ld_acquire(uint64_t& value, const unsigned long long* word) { value = *word; }

inline void cp_async_cg(int condition, uint32_t to, const void* from, int bytes) {
  if (condition) memcpy(memset(shared + to, 0, 16), from, bytes);
}

inline void cp_async_ca(int condition, uint32_t to, const void* from) {
  if (condition) memcpy(shared + to, from, 4);
}
inline void cp_async_bulk_shared(uint32_t to, const void* from, int bytes, uint32_t barrier) {
  memcpy(shared + to, from, bytes), Mbarrier::at(barrier).count(0, -bytes);
}

inline uint8_t* swizzled(uint32_t address) { return shared + (address ^ address / 128 % 8 * 16); }

// Calls `copy(in shared memory, in global memory or null)` for each element of a box. Gives its bytes.
template <class F>
int for_box(const CUtensorMap& map, uint32_t start, int64_t element, int64_t line, int64_t batch, F copy) {
  if (start % 128) missing("a misaligned box");
  uint32_t address = start;
  for (int64_t z = batch; z < batch + map.box[2]; ++z) {
    for (int64_t y = line; y < line + map.box[1]; ++y) {
      for (int64_t x = element; x < element + map.box[0]; ++x, address += map.element_bytes) {
        const bool is_inside = x >= 0 && x < map.sizes[0] && y >= 0 && y < map.sizes[1] && z < map.sizes[2];
        uint8_t* global = map.data + x * map.element_bytes + y * map.strides[0] + z * map.strides[1];
        copy(map.is_swizzled ? swizzled(address) : shared + address, is_inside ? global : nullptr);
      }
    }
  }
  return address - start;
}

inline void cp_async_bulk_tensor_3d_shared(uint32_t to, const CUtensorMap* map, int x, int y, int z, uint32_t barrier,
                                           uint64_t) {
  for_box(*map, to, x, y, z, [&](uint8_t* own, const uint8_t*) { memset(own, 0xFF, map->element_bytes); });
  emulator::has_moved = true;
  emulator::loads.emplace(barrier, [=] {
    const int bytes = for_box(*map, to, x, y, z, [&](uint8_t* own, const uint8_t* global) {
      global ? memcpy(own, global, map->element_bytes) : memset(own, 0, map->element_bytes);
    });
    Mbarrier::at(barrier).count(0, -bytes);
  });
}
inline void cp_async_bulk_tensor_3d_shared(uint32_t to, const CUtensorMap* map, int x, int y, int z, uint32_t barrier,
                                           uint16_t ranks, uint64_t eviction) {
  for (int rank = 0; ranks >> rank; ++rank) {
    mapa(to, rank), mapa(barrier, rank);
    if (ranks >> rank & 1) cp_async_bulk_tensor_3d_shared(to, map, x, y, z, barrier, eviction);
  }
}
inline void cp_async_bulk_tensor_3d_global(const CUtensorMap* map, int x, int y, int z, uint32_t from) {
  for_box(*map, from, x, y, z, [&](const uint8_t* own, uint8_t* global) {
    if (global) memcpy(global, own, map->element_bytes);
  });
}

// Of 8x8 matrices. Lane i gives the address of row i % 8 of matrix i / 8.
template <bool TRANSPOSES, class... Words>
void stmatrix(uint32_t to, Words... words) {
  const uint32_t* rows = emulator::of_all_lanes(to);
  const int line = threadIdx.x % 32 / 4, first = threadIdx.x % 4 * 2;
  for (uint32_t word : {words...}) {
    for (int i = 0; i < 2; ++i, word >>= 16) {
      memcpy(shared + (TRANSPOSES ? rows[first + i] + 2 * line : rows[line] + 2 * (first + i)), &word, 2);
    }
    rows += 8;
  }
}

inline void ldmatrix_sync_aligned_m8n8_x4_shared(uint32_t& a, uint32_t& b, uint32_t& c, uint32_t& d, uint32_t from) {
  const uint32_t* rows = emulator::of_all_lanes(from) + threadIdx.x % 32 / 4;
  for (uint32_t* word : {&a, &b, &c, &d}) memcpy(word, shared + *rows + threadIdx.x % 4 * 4, 4), rows += 8;
}

// ---- wgmma

struct bf16 {
  uint16_t bits;
  float value() const { return __uint_as_float(bits << 16); }
};
struct e4m3 {
  uint8_t bits;
  float value() const { return __uint_as_float((bits & 0x80) << 24 | (bits & 0x7F) << 20) * 0x1p120f; }
};
struct s8 {
  int8_t bits;
  int value() const { return bits; }
};

template <class T, bool IS_TRANSPOSED>
T element(uint64_t descriptor, int row, int k) {
  const auto field = [&](int bit) { return uint32_t(descriptor >> bit & 0x3FFF) * 16; };
  const int line = IS_TRANSPOSED ? k : row, byte = (IS_TRANSPOSED ? row : k) * sizeof(T);
  const uint32_t address = field(0) + byte / 128 * field(16) + line / 8 * field(32) + line % 8 * 128 + byte % 128;
  return *reinterpret_cast<T*>(swizzled(self->rank * SHARED_BYTES + address));
}

// A thread's two rows of the left operand: from shared memory, or from the registers of its four lanes.
template <class T, bool IS_TRANSPOSED, int DEPTH>
void read_left(T (&rows)[2][DEPTH], uint64_t descriptor) {
  const int upper = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
  for (int k = 0; k < DEPTH; ++k) {
    for (int half : {0, 1}) rows[half][k] = element<T, IS_TRANSPOSED>(descriptor, upper + 8 * half, k);
  }
}
template <class T, bool, int DEPTH>
void read_left(T (&rows)[2][DEPTH], const uint32_t (&fragment)[4]) {
  for (int i = 0; i < 4; ++i) {
    memcpy(rows[i % 2] + i / 2 * DEPTH / 2, emulator::of_all_lanes(fragment[i]) + threadIdx.x % 32 / 4 * 4, 16);
  }
}

template <int N, class T, bool TRANSPOSES_LEFT = false, bool TRANSPOSES_RIGHT = false, class Sum, class Left>
void wgmma(Sum* sums, const Left& left, uint64_t right, bool accumulates) {
  T rows[2][32 / sizeof(T)];
  read_left<T, TRANSPOSES_LEFT>(rows, left);
  if (!accumulates) memset(sums, 0, N / 2 * sizeof(Sum));
  for (int k = 0; k < 32 / sizeof(T); ++k) {
    const Sum upper = rows[0][k].value(), lower = rows[1][k].value();
    for (int i = 0; i < N / 4; ++i) {
      const Sum factor = element<T, TRANSPOSES_RIGHT>(right, i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2, k).value();
      sums[i / 2 * 4 + i % 2] += upper * factor, sums[i / 2 * 4 + i % 2 + 2] += lower * factor;
    }
  }
}

// A lane may then release a stage for its whole warp.
inline void wgmma_wait_group(int) { __syncwarp(); }

}  // namespace ptx
