// The host's side of a call: its checks, workspace and launches, and the entry points of autogemm.h.
#pragma once

#include "autogemm/common/epilogue.cuh"
#include "autogemm/common/launch.cuh"
#include "autogemm/common/repack.cuh"

namespace autogemm {

constexpr int MAX_CLUSTER = 8;  // the largest that is portable
constexpr bool HAS_CLUSTERS = __CUDA_ARCH_LIST__ >= 900;  // and dependent launch, which came with them

// `prepare` and `run` walk through the same code: the first only counts the workspace and checks.
// The first error sticks, and nothing is launched after it.
class Host {
 public:
  const autogemm_plan& plan;
  const bool is_rehearsal;
  Shape shape;
  int status = AUTOGEMM_OK;

  // Kernels write rows. For a column-major output they are given the transposed product.
  Host(const autogemm_plan& plan, const autogemm_call& call, bool is_rehearsal, bool is_transposed)
      : plan(plan), is_rehearsal(is_rehearsal),
        shape{is_transposed ? plan.n : plan.m, is_transposed ? plan.m : plan.n, plan.k, plan.batch,
              max(plan.splits, 1)},
        call_(call), is_transposed_(is_transposed) {
    a_ = is_transposed ? view(call.b[0], plan.b[0]) : view(call.a, plan.a);
    constexpr int LARGEST = INT_MAX - 4096;  // coordinates run up to a cluster's tiles past the edge
    require(plan.m > 0 && plan.n > 0 && plan.k > 0 && plan.batch > 0 && plan.splits >= 0 && plan.swizzle > 0);
    require(plan.m < LARGEST && plan.n < LARGEST && plan.k < LARGEST);
  }

  bool require(bool condition) {
    if (!condition && status == AUTOGEMM_OK) status = AUTOGEMM_UNSUPPORTED;
    return status == AUTOGEMM_OK;
  }

  int64_t workspace_bytes() const { return workspace_used_; }

  void* take_workspace(int64_t bytes) {
    void* start = static_cast<char*>(call_.workspace) + workspace_used_;
    workspace_used_ += ceil_div<int64_t>(bytes, 256) * 256;
    require(is_rehearsal || (call_.workspace && workspace_used_ <= plan.workspace_bytes));
    return start;
  }

  // Not so once it is repacked, or where the problem's A takes its place.
  bool reads_b_in_place() const { return !is_transposed_ && !has_repacked_; }

  View a() const { return a_; }
  void replace_a(const View& copy) { a_ = copy; }
  View b(int index) const { return is_transposed_ ? view(call_.a, plan.a) : view(call_.b[index], plan.b[index]); }
  int b_width(int index) const { return is_transposed_ ? shape.n : plan.b_widths[index]; }
  View input(int index) const { return view(call_.inputs[index], plan.inputs[index]); }

  // The one matrix of A, for threads to read 16 bytes at a time.
  template <class T>
  Matrix aligned_a(int rows) {
    return in_vectors<T>({const_cast<void*>(call_.a), 1, rows, shape.k, 0, plan.a.row, plan.a.col});
  }

  // `x`, or else a copy whose lines are whole vectors of 16 bytes, with zeros at their ends.
  template <class T>
  Matrix in_vectors(const Matrix& x) {
    return x.is_aligned<T>() && x.length * sizeof(T) % 16 == 0 ? x : repacked<T>(x);
  }

  // Fills in what every Gemm has, however it is tiled.
  template <class Gemm>
  void describe(Gemm& gemm) {
    gemm.shape = shape;
    describe_fusion(gemm.fusion);
    gemm.rows.describe(*this, gemm.fusion);
    gemm.loader.describe(*this);
  }

  Matrix rows_of(const View& v) const {
    return {v.data, v.stride.batch ? shape.batch : 1, shape.m, shape.n, v.stride.batch, v.stride.row, v.stride.col};
  }

  template <class T>
  Matrix repacked(const Matrix& from) {
    const int64_t pitch = ceil_div<int64_t>(from.length * sizeof(T), 128) * 128 / sizeof(T);
    const int64_t size = pitch * from.lines, vectors = ceil_div<int64_t>(from.length * sizeof(T), 16) * from.lines;
    const Matrix to{take_workspace(from.count * size * sizeof(T)), from.count, from.lines, from.length,
                    from.count > 1 ? size : 0, pitch, 1};
    require(vectors <= INT_MAX);
    has_repacked_ = true;
    const dim3 grid(ceil_div<int64_t>(vectors, REPACK_THREADS), from.count < 65535 ? from.count : 65535);
    launch(repack<BitsOf<T>>, grid, REPACK_THREADS, 0, 1, from, to);
    return to;
  }

  // Lets a kernel have its shared memory, and counts the blocks that can run at once, in whole clusters.
  template <class Gemm>
  int resident_blocks(void (*kernel)(Gemm), int cluster) {
    constexpr int SHARED_BYTES = sizeof(typename Gemm::Shared);
    static PerDevice known[MAX_CLUSTER];
    int clusters = 0;
    if (!require(cluster <= MAX_CLUSTER)) return 0;
    status = known[cluster - 1].get(clusters, [&](int device) {
      cudaLaunchAttribute attribute = Launch{{}, {}, 0, nullptr, dim3(cluster)}.cluster_attribute();
      const cudaLaunchConfig_t config{dim3(cluster), dim3(Gemm::THREADS), SHARED_BYTES, nullptr, &attribute, 1};
      const cudaError_t error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SHARED_BYTES);
      if (error) return error;
      if constexpr (HAS_CLUSTERS) return cudaOccupancyMaxActiveClusters(&clusters, kernel, &config);
      return cudaDeviceGetAttribute(&clusters, cudaDevAttrMultiProcessorCount, device);  // at least
    });
    require(clusters > 0);
    return clusters * cluster;
  }

  // A dependent launch sets itself up while the kernel before it ends. After one that does not let it, that costs
  // half a microsecond, so a call's first kernel is one only if the plan asks.
  template <class... Args>
  void launch(void (*kernel)(Args...), dim3 grid, int threads, int shared_bytes, int cluster, const Args&... args) {
    if (is_rehearsal || status != AUTOGEMM_OK) return;
    const bool is_dependent = HAS_CLUSTERS && (plan.overlap || has_launched_);
    has_launched_ = true;
    const Launch start{grid, dim3(threads), shared_bytes, cudaStream_t(call_.stream), dim3(cluster), is_dependent};
    status = start(kernel, args...);
  }

 private:
  template <class Fusion>
  void describe_fusion(EpilogueArguments<Fusion>& args) {
    args.is_aligned = shape.n * sizeof(typename Fusion::Out) % 16 == 0;
    Fusion::Outputs::for_each([&](auto output) {
      constexpr int I = output.index, MORE = I - AUTOGEMM_MAX_OUTPUTS;
      if constexpr (MORE < 0) args.out[I] = view(call_.out[I], plan.out[I]);
      if constexpr (MORE >= 0) args.out[I] = view(call_.more_out[MORE], plan.more_out[MORE]);
      args.is_aligned &= output.is_sum || rows_of(args.out[I]).template is_aligned<typename decltype(output)::Type>();
      require(output.is_sum || args.out[I].stride.col == 1);
    });
    for (int i = 0; i < Fusion::Inputs::count; ++i) args.inputs[i] = input(i);
    for (int i = 0; i < AUTOGEMM_MAX_SCALARS; ++i) args.scalars[i] = call_.scalars[i];
  }

  View view(const void* data, autogemm_strides s) const {
    return {const_cast<void*>(data), is_transposed_ ? autogemm_strides{s.batch, s.col, s.row} : s};
  }

  const autogemm_call& call_;
  View a_;
  bool is_transposed_, has_repacked_ = false, has_launched_ = false;
  int64_t workspace_used_ = 0;
};

// A Gemm is its kernel's one argument. It has THREADS, Shared, `cluster_size(shape)` and `launch(host, kernel)`.
template <class Gemm>
int prepare(void (*kernel)(Gemm), autogemm_plan& plan, const autogemm_call& call, bool is_transposed) {
  Host host(plan, call, /*is_rehearsal=*/true, is_transposed);
  plan.blocks = host.resident_blocks(kernel, Gemm::cluster_size(host.shape));
  if (host.status == AUTOGEMM_OK) Gemm::launch(host, kernel);
  plan.workspace_bytes = host.workspace_bytes();
  return host.status;
}

template <class Gemm>
int run(void (*kernel)(Gemm), const autogemm_plan& plan, const autogemm_call& call, bool is_transposed) {
  Host host(plan, call, /*is_rehearsal=*/false, is_transposed);
  if (host.require(plan.blocks > 0)) Gemm::launch(host, kernel);
  return host.status;
}

}  // namespace autogemm
