// Hopper's own instructions, under plain names.
#pragma once

#include <cuda.h>

#include "autogemm/common/ptx.cuh"

namespace autogemm::hopper {

// True in one lane of a converged warp.
AUTOGEMM_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

template <int REGISTERS>
AUTOGEMM_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS>
AUTOGEMM_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// ---- Clusters

AUTOGEMM_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
AUTOGEMM_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

AUTOGEMM_DEVICE uint32_t in_peer(uint32_t address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Stores 16 bytes in a peer, and counts them on its barrier.
AUTOGEMM_DEVICE void send(uint32_t peer_address, uint4 v, uint32_t peer_barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
               ::"r"(peer_address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(peer_barrier) : "memory");
}

// ---- mbarriers

AUTOGEMM_DEVICE void init_barrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
AUTOGEMM_DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
AUTOGEMM_DEVICE void arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
AUTOGEMM_DEVICE void arrive_in_peer(uint32_t barrier, int rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_peer(barrier, rank)) : "memory");
}
AUTOGEMM_DEVICE void arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
AUTOGEMM_DEVICE bool has_passed(uint32_t barrier, uint32_t parity) {
  uint32_t passed;
  asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
               : "=r"(passed) : "r"(barrier), "r"(parity) : "memory");
  return passed;
}
AUTOGEMM_DEVICE void wait(uint32_t barrier, uint32_t parity) {
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
               ::"r"(barrier), "r"(parity) : "memory");
}

// ---- Copies

enum class Eviction : uint64_t { normal = 0x1000000000000000, first = 0x12F0000000000000 };

// In a tensor map's order: along the unit stride first.
struct Coordinate {
  int element, line, batch;
};

AUTOGEMM_DEVICE void prefetch(const CUtensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

AUTOGEMM_DEVICE void tma_prefetch(const CUtensorMap& map, Coordinate at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
               ::"l"(&map), "r"(at.element), "r"(at.line), "r"(at.batch));
}

AUTOGEMM_DEVICE void tma_load(uint32_t to, const CUtensorMap& map, Coordinate at, uint32_t barrier, Eviction eviction) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, %3, %4}], [%5], %6;"
               ::"r"(to), "l"(&map), "r"(at.element), "r"(at.line), "r"(at.batch), "r"(barrier),
                 "l"(uint64_t(eviction)) : "memory");
}

AUTOGEMM_DEVICE void bulk_load(uint32_t to, const void* global, int bytes, uint32_t barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(to), "l"(global), "r"(bytes), "r"(barrier) : "memory");
}

// To the same address and barrier in each block of the mask `ranks`.
AUTOGEMM_DEVICE void tma_multicast(uint32_t to, const CUtensorMap& map, Coordinate at, uint32_t barrier,
                                   Eviction eviction, uint16_t ranks) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;"
               ::"r"(to), "l"(&map), "r"(at.element), "r"(at.line), "r"(at.batch), "r"(barrier), "h"(ranks),
                 "l"(uint64_t(eviction)) : "memory");
}

// Each thread that wrote what TMA or wgmma is to read calls this first.
AUTOGEMM_DEVICE void publish_writes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

AUTOGEMM_DEVICE void tma_store(const CUtensorMap& map, Coordinate at, uint32_t from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
               ::"l"(&map), "r"(at.element), "r"(at.line), "r"(at.batch), "r"(from) : "memory");
}
AUTOGEMM_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until all but this thread's last PENDING stores have read their shared memory.
template <int PENDING>
AUTOGEMM_DEVICE void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

AUTOGEMM_DEVICE void arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Four or two 8x8 matrices of 16-bit elements. Lane i gives the address of row i % 8 of matrix i / 8.
AUTOGEMM_DEVICE void store_matrices(uint32_t to, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(to), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}
AUTOGEMM_DEVICE void store_matrices(uint32_t to, uint32_t a, uint32_t b) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(to), "r"(a), "r"(b) : "memory");
}

AUTOGEMM_DEVICE void store_transposed(uint32_t to, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(to), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

// ---- wgmma. The instruction itself lists its registers, so Jinja writes it.

AUTOGEMM_DEVICE void begin_mmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
AUTOGEMM_DEVICE void commit_mmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
AUTOGEMM_DEVICE void wait_for_mmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

}  // namespace autogemm::hopper
