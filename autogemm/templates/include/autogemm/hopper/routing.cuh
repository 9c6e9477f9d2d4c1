// A routed GEMM: row i of the output is row i / top of A, times the B that an index chooses.
//
// A first kernel sorts the rows by their B. The GEMM then runs as a grouped one, which gathers its rows of A and
// scatters those of the output.
#pragma once

#include "autogemm/hopper/host.cuh"

namespace autogemm::hopper {

struct Routing {
  int32_t *ends, *rows;  // of each group; and of the output, in the order of the groups
  const uint8_t* a;
  uint32_t a_pitch;  // in bytes
  HostDivisor top;

  AUTOGEMM_DEVICE int operator[](int row) const { return rows[row]; }
};

constexpr int SORT_THREADS = 1024, SORTED_AT_ONCE = 8;

// A block for each group. The order within a group is left to chance, since no row's bits depend on its place.
// A row whose index no B has gets zeros.
template <class Fusion>
__global__ void __launch_bounds__(SORT_THREADS)
    sort_rows(Routing routing, View indices, Shape shape, EpilogueArguments<Fusion> epilogue) {
  __shared__ int next;
  const uint32_t group = blockIdx.x, groups = shape.batch;
  const auto for_each_row = [&](auto visit) {
#pragma unroll 1
    for (int64_t first = threadIdx.x; first < shape.m; first += SORTED_AT_ONCE * blockDim.x) {
      uint32_t chosen[SORTED_AT_ONCE];
#pragma unroll
      for (int i = 0; i < SORTED_AT_ONCE; ++i) {
        chosen[i] = *indices.at<const int32_t>(0, min(first + i * blockDim.x, int64_t{shape.m - 1}), 0);
      }
#pragma unroll
      for (int i = 0; i < SORTED_AT_ONCE; ++i) {
        if (first + i * blockDim.x < shape.m) visit(int(first + i * blockDim.x), chosen[i]);
      }
    }
  };
  if (threadIdx.x == 0) next = 0;
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  int before = 0, strays = 0;
  for_each_row([&](int, uint32_t chosen) { before += chosen < group, strays |= chosen >= groups; });
  before = __reduce_add_sync(~0u, before);
  if (lane_index() == 0) atomicAdd(&next, before);
  const bool has_strays = __syncthreads_or(strays);
  for_each_row([&](int row, uint32_t chosen) {
    if (chosen == group) routing.rows[atomicAdd(&next, 1)] = row;
  });
  __syncthreads();
  if (threadIdx.x == 0) routing.ends[group] = next;

  const int warps = blockDim.x / WARP;
  for (int64_t row = group * warps + threadIdx.x / WARP; has_strays && row < shape.m; row += groups * warps) {
    if (uint32_t(*indices.at<const int32_t>(0, row, 0)) < groups) continue;
    for (const View& out : epilogue.out) {
      for (int col = lane_index(); col < shape.n; col += WARP) *out.at<typename Fusion::Out>(0, row, col) = {};
    }
  }
}

// Launches the sort, and gives what the GEMM needs.
template <class T, class Fusion>
Routing route(Host& host, View indices, int top, const EpilogueArguments<Fusion>& epilogue) {
  const Shape& shape = host.shape;
  const Matrix a = host.aligned_a<T>(ceil_div(shape.m, top));
  host.require(a.pitch * sizeof(T) <= UINT_MAX);
  const auto numbers = [&](int64_t count) { return static_cast<int32_t*>(host.take_workspace(4 * count)); };
  const Routing routing{numbers(shape.batch), numbers(shape.m), static_cast<uint8_t*>(a.data),
                        uint32_t(a.pitch * sizeof(T)), HostDivisor::of(top)};
  const int threads = shape.m <= SORT_THREADS ? WARPGROUP : SORT_THREADS;
  host.launch(sort_rows<Fusion>, shape.batch, threads, 0, 1, routing, indices, shape, epilogue);
  return routing;
}

// WARPS warps fill each stage's tile of A, eight lanes to a line, and each lane arrives. Rows past the group's
// end keep whatever was there, for sums that are never stored.
template <int WARPS, class Stage, int STAGES>
AUTOGEMM_DEVICE void gather(Stage (&stages)[STAGES], Cursor<STAGES>& ring, const Routing& routing, int k,
                            const Work& work, int warp) {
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

}  // namespace autogemm::hopper
