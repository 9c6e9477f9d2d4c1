// Which B each row of A meets, and which row of the output it makes. SLOT is an index among the call's inputs.
#pragma once

#include "autogemm/common/host.cuh"

namespace autogemm {

struct SameRows {
  static constexpr bool IS_GROUPED = false, IS_ROUTED = false;

  template <class Fusion>
  void describe(Host&, const EpilogueArguments<Fusion>&) {}
  AUTOGEMM_DEVICE int operator[](int row) const { return row; }
};

// The call says where each group ends: along M, or along K.
template <int SLOT>
struct GroupedRows : SameRows {
  static constexpr bool IS_GROUPED = true;
  View ends;

  template <class Fusion>
  void describe(Host& host, const EpilogueArguments<Fusion>&) { ends = host.input(SLOT); }
};

constexpr int SORT_THREADS = 1024, SORTED_AT_ONCE = 8;

// A block for each group. The order within a group is left to chance, since no row's bits depend on its place.
// A row whose index no B has gets zeros.
template <class Fusion>
__global__ void __launch_bounds__(SORT_THREADS)
    sort_rows(int32_t* ends, int32_t* rows, View indices, Shape shape, EpilogueArguments<Fusion> epilogue) {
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
    if (chosen == group) rows[atomicAdd(&next, 1)] = row;
  });
  __syncthreads();
  if (threadIdx.x == 0) ends[group] = next;

  const int warps = blockDim.x / WARP;
  for (int64_t row = group * warps + threadIdx.x / WARP; has_strays && row < shape.m; row += groups * warps) {
    if (uint32_t(*indices.at<const int32_t>(0, row, 0)) < groups) continue;
    for (const View& out : epilogue.out) {
      for (int col = lane_index(); col < shape.n; col += WARP) *out.at<typename Fusion::Out>(0, row, col) = {};
    }
  }
}

// Row i of the output is row i / TOP of A, times the B that an index chooses. A first kernel sorts the rows by
// their B. The GEMM then runs as a grouped one, which gathers its rows of A and scatters those of the output.
template <class T, int SLOT, int TOP>
struct RoutedRows {
  using Element = T;
  static constexpr bool IS_GROUPED = true, IS_ROUTED = true;
  int32_t* sorted;  // the rows of the output, in the order of the groups
  const uint8_t* a;
  uint32_t a_pitch;  // in bytes
  HostDivisor top;
  View ends;

  template <class Fusion>
  void describe(Host& host, const EpilogueArguments<Fusion>& epilogue) {
    const Shape& shape = host.shape;
    const Matrix lines = host.aligned_a<Element>(ceil_div(shape.m, TOP));
    host.require(lines.pitch * sizeof(Element) <= UINT_MAX);
    const auto numbers = [&](int64_t count) { return static_cast<int32_t*>(host.take_workspace(4 * count)); };
    int32_t* const group_ends = numbers(shape.batch);
    *this = {numbers(shape.m), static_cast<uint8_t*>(lines.data), uint32_t(lines.pitch * sizeof(Element)),
             HostDivisor::of(TOP), {group_ends, {0, 0, 1}}};
    const int threads = shape.m <= SORT_THREADS ? WARPGROUP : SORT_THREADS;
    host.launch(sort_rows<Fusion>, shape.batch, threads, 0, 1, group_ends, sorted, host.input(SLOT), shape, epilogue);
  }

  AUTOGEMM_DEVICE int operator[](int row) const { return sorted[row]; }
};

constexpr int COPY_THREADS = 256;

// A warp for each row. Those whose index no B has come last, and have no place among the sorted.
template <class Routing>
__global__ void __launch_bounds__(COPY_THREADS) copy_rows(Routing routing, uint4* to, int vectors, int groups) {
  const int row = blockIdx.x * (COPY_THREADS / WARP) + threadIdx.x / WARP;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (row >= *routing.ends.template at<const int32_t>(0, 0, groups - 1)) return;
  const uint8_t* line = routing.a + uint64_t{routing.top.quotient(routing[row])} * routing.a_pitch;
  const uint4* from = reinterpret_cast<const uint4*>(line);
  to += int64_t{row} * vectors;
  for (int first = lane_index(); first < vectors; first += 4 * WARP) {
    uint4 held[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) held[i] = from[min(first + i * WARP, vectors - 1)];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i * WARP < vectors) to[first + i * WARP] = held[i];
    }
  }
}

// A second kernel copies A in the order of the groups, and the GEMM has no rows to gather. That pays where each is
// read by many tiles.
template <class Routing>
struct CopiedRows : Routing {
  template <class Fusion>
  void describe(Host& host, const EpilogueArguments<Fusion>& epilogue) {
    Routing::describe(host, epilogue);
    const Shape& shape = host.shape;
    constexpr int PER_VECTOR = 16 / sizeof(typename Routing::Element);
    const int vectors = ceil_div(shape.k, PER_VECTOR);
    uint4* const copy = static_cast<uint4*>(host.take_workspace(int64_t{16} * vectors * shape.m));
    const Routing& routing = *this;
    const int blocks = ceil_div(shape.m, COPY_THREADS / WARP);
    host.launch(copy_rows<Routing>, blocks, COPY_THREADS, 0, 1, routing, copy, vectors, shape.batch);
    host.replace_a({copy, {0, int64_t{vectors} * PER_VECTOR, 1}});
  }
};

}  // namespace autogemm
