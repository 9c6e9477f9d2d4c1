// The host's side of a launch: tensor maps, repacking and workspace.
#pragma once

#include "autogemm/hopper/packed.cuh"
#include "autogemm/hopper/repack.cuh"

namespace autogemm::hopper {

struct tf32 {  // TMA rounds an fp32 to this as it loads, where wgmma would truncate
  float value;
};

// `prepare` and `run` walk through the same code: the first only counts the workspace and checks.
// The first error sticks, and nothing is launched after it.
class Host {
 public:
  Shape shape;
  int status = AUTOGEMM_OK;

  // Kernels write rows. For a column-major output they are given the transposed product.
  Host(const autogemm_plan& plan, const autogemm_call& call, bool is_rehearsal, bool is_transposed)
      : shape{is_transposed ? plan.n : plan.m, is_transposed ? plan.m : plan.n, plan.k, plan.batch, plan.splits},
        plan_(plan), call_(call), is_rehearsal_(is_rehearsal), is_transposed_(is_transposed) {
    constexpr int LARGEST = INT_MAX - 4096;  // coordinates run up to a cluster's tiles past the edge
    require(plan.m > 0 && plan.n > 0 && plan.k > 0 && plan.batch > 0 && plan.splits > 0 && plan.swizzle > 0);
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
    require(is_rehearsal_ || (call_.workspace && workspace_used_ <= plan_.workspace_bytes));
    return start;
  }

  // Not so once it is repacked, or where the problem's A takes its place.
  bool reads_b_in_place() const { return !is_transposed_ && !has_repacked_; }

  View input(int index) const { return view(call_.inputs[index], plan_.inputs[index]); }

  // Lines start on 16 bytes, so a tile moves along them in steps of 8.
  template <class TileA>
  void keep_rows_inside() {
    constexpr int STEP = TileA::k_major ? 1 : 8;
    if (shape.m >= TileA::rows) shape.last_row = ceil_div(shape.m - TileA::rows, STEP) * STEP;
  }
  template <class TileB, int B_COUNT>
  void keep_columns_inside() {
    const int last_width = is_transposed_ ? shape.n : plan_.b_widths[B_COUNT - 1];
    if (last_width >= TileB::rows) shape.last_col = ceil_div(shape.n - TileB::rows, 8) * 8;
  }

  template <class TileA, int B_COUNT>
  void describe_a(Operands<B_COUNT>& operands) {
    const View a = is_transposed_ ? view(call_.b[0], plan_.b[0]) : view(call_.a, plan_.a);
    // Rows that are never loaded hold old bytes, which reach only sums that are never stored.
    const bool is_short = TileA::k_major && TileA::BOX_LINES == TileA::rows && shape.m < TileA::rows;
    operands.a_tile_bytes = is_short ? shape.m * TileA::spans * K_BLOCK_BYTES : TileA::BYTES;
    operands.a_batch_step =
        describe<TileA>(operands.a, a, shape.m, a.stride.row, a.stride.col, is_short ? shape.m : TileA::BOX_LINES);
  }

  // `part_step` is what the widths of B that lie side by side must be multiples of.
  template <class TileB, int B_COUNT>
  void describe_b(Operands<B_COUNT>& operands, int part_step) {
    for (int i = 0; i < B_COUNT; ++i) {
      const View b = is_transposed_ ? view(call_.a, plan_.a) : view(call_.b[i], plan_.b[i]);
      const int width = operands.b_widths[i] = is_transposed_ ? shape.n : plan_.b_widths[i];
      require(width > 0 && (i == B_COUNT - 1 || width % part_step == 0));
      if constexpr (TileB::is_packed) {
        operands.b_batch_step[i] = describe_packed<TileB>(operands.b[i], b, width);
      } else {
        operands.b_batch_step[i] =
            describe<TileB>(operands.b[i], b, width, b.stride.col, b.stride.row, TileB::BOX_LINES);
      }
    }
  }

  // The one matrix of A, for threads to read 16 bytes at a time.
  template <class T>
  Matrix aligned_a(int rows) {
    const Matrix a{const_cast<void*>(call_.a), 1, rows, shape.k, 0, plan_.a.row, plan_.a.col};
    return is_aligned<T>(a) ? a : repacked<T>(a);
  }

  template <class Fusion>
  void describe(EpilogueArguments<Fusion>& args) {
    args.is_aligned = shape.n * sizeof(typename Fusion::Out) % 16 == 0;
    for (int i = 0; i < Fusion::OUTPUTS; ++i) {
      args.out[i] = view(call_.out[i], plan_.out[i]);
      args.is_aligned &= is_aligned<typename Fusion::Out>(rows_of(args.out[i]));
      require(args.out[i].stride.col == 1);
    }
    for (int i = 0; i < Fusion::Inputs::count; ++i) args.inputs[i] = input(i);
    for (int i = 0; i < AUTOGEMM_MAX_SCALARS; ++i) args.scalars[i] = call_.scalars[i];
  }

  Matrix rows_of(const View& v) const {
    return {v.data, v.stride.batch ? shape.batch : 1, shape.m, shape.n, v.stride.batch, v.stride.row, v.stride.col};
  }

  template <class T>
  static bool is_aligned(const Matrix& x, int bytes = 16) {
    return x.step == 1 && (uintptr_t(x.data) | x.pitch * sizeof(T) | x.batch_stride * sizeof(T)) % bytes == 0;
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

  // Boxes of 128 bytes are swizzled, but for packed weights, whose boxes have `box_slabs`. Promotion to 256 bytes
  // streams 3% slower.
  template <class T>
  void encode(CUtensorMap& map, const Matrix& x, uint32_t box_length, uint32_t box_lines, uint32_t box_slabs = 0) {
    constexpr CUtensorMapDataType type = std::is_same_v<T, tf32> ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                         : sizeof(T) == 4        ? CU_TENSOR_MAP_DATA_TYPE_UINT32
                                         : sizeof(T) == 2        ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                                 : CU_TENSOR_MAP_DATA_TYPE_UINT8;
    const cuuint64_t sizes[] = {cuuint64_t(x.length), cuuint64_t(x.lines), cuuint64_t(x.count)};
    const cuuint64_t strides[] = {x.pitch * sizeof(T), (x.count > 1 ? x.batch_stride : x.pitch) * sizeof(T)};
    const cuuint32_t box[] = {box_length, box_lines, box_slabs ? box_slabs : 1}, steps[] = {1, 1, 1};
    const bool swizzles = box_length * sizeof(T) == 128 && !box_slabs;
    const auto swizzle = swizzles ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE;
    if (!require(encoder() && (strides[0] | strides[1]) < 1ull << 40) || is_rehearsal_) return;
    const auto attempt = [&] {
      return encoder()(&map, type, 3, x.data, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                       CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    };
    CUresult result = attempt();
    if (int device = 0; result == CUDA_ERROR_INVALID_CONTEXT) {  // this thread's first CUDA call
      if (cudaGetDevice(&device) == cudaSuccess && cudaSetDevice(device) == cudaSuccess) result = attempt();
    }
    status = result;
  }

  // How many blocks can run at once, in whole clusters.
  template <class... Args>
  int resident_blocks(void (*kernel)(Args...), int threads, int shared_bytes, int cluster) {
    cudaLaunchAttribute attribute = cluster_attribute(cluster);
    const cudaLaunchConfig_t config{dim3(cluster), dim3(threads), size_t(shared_bytes), nullptr, &attribute, 1};
    int clusters = 0;
    if (status == AUTOGEMM_OK) {
      status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
    }
    if (status == AUTOGEMM_OK) status = cudaOccupancyMaxActiveClusters(&clusters, kernel, &config);
    require(clusters > 0);
    return clusters * cluster;
  }

  // A dependent launch sets itself up while the kernel before it ends. After one that does not let it, that costs
  // half a microsecond, so a call's first kernel is one only if the plan asks.
  template <class... Args>
  void launch(void (*kernel)(Args...), dim3 grid, int threads, int shared_bytes, int cluster, const Args&... args) {
    if (is_rehearsal_ || status != AUTOGEMM_OK) return;
    cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                        cluster_attribute(cluster)};
    attributes[0].val.programmaticStreamSerializationAllowed = plan_.overlap || has_launched_;
    has_launched_ = true;
    const cudaLaunchConfig_t config{grid, dim3(threads), size_t(shared_bytes), cudaStream_t(call_.stream), attributes,
                                    cluster > 1 ? 2u : 1u};
    void* pointers[] = {const_cast<Args*>(&args)...};
    status = cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), pointers);
  }

 private:
  View view(const void* data, autogemm_strides s) const {
    return {const_cast<void*>(data), is_transposed_ ? autogemm_strides{s.batch, s.col, s.row} : s};
  }

  // Each gives the operand's step from one matrix to the next.
  template <class Tile>
  int describe(CUtensorMap& map, const View& v, int rows, int64_t row_stride, int64_t k_stride, int box_lines) {
    using T = typename Tile::Element;
    const int count = v.stride.batch ? shape.batch : 1;
    Matrix x = Tile::k_major ? Matrix{v.data, count, rows, shape.k, v.stride.batch, row_stride, k_stride}
                             : Matrix{v.data, count, shape.k, rows, v.stride.batch, k_stride, row_stride};
    if (!is_aligned<T>(x) || x.pitch < x.length) x = repacked<T>(x);
    encode<T>(map, x, Tile::SPAN_DEPTH, box_lines);
    return count > 1;
  }

  template <class Tile>
  int describe_packed(CUtensorMap& map, const View& v, int columns) {
    constexpr int LINE = LINE_BYTES / sizeof(uint32_t);
    const int64_t lines = int64_t{ceil_div(shape.k, RECORD_DEPTH)} * Tile::Record::RECORD_BYTES / LINE_BYTES;
    const int64_t pitch = v.stride.row, step = pitch > 0 ? v.stride.batch / pitch : 0;
    const int64_t slabs = (shape.batch - 1) * step + ceil_div(columns, MMA_ROWS);
    const Matrix x{v.data, int(slabs), int(lines), LINE, pitch, LINE, v.stride.col};
    require(is_aligned<uint32_t>(x) && pitch >= lines * LINE && step * pitch == v.stride.batch);
    require(slabs < INT_MAX / 2 && lines < INT_MAX / 2);
    encode<uint32_t>(map, x, LINE, Tile::BOX_LINES, Tile::SLABS);
    return step;
  }

  static cudaLaunchAttribute cluster_attribute(int size) {
    cudaLaunchAttribute attribute{cudaLaunchAttributeClusterDimension};
    attribute.val.clusterDim = {unsigned(size), 1, 1};
    return attribute;
  }

  // Looked up at run time, so that building needs no driver to link against.
  static decltype(&cuTensorMapEncodeTiled) encoder() {
    static void* const function = [] {
      void* found = nullptr;
#if CUDART_VERSION >= 12050
      cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault, nullptr);
#else
      cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &found, cudaEnableDefault, nullptr);
#endif
      return found;
    }();
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }

  const autogemm_plan& plan_;
  const autogemm_call& call_;
  bool is_rehearsal_, is_transposed_, has_repacked_ = false, has_launched_ = false;
  int64_t workspace_used_ = 0;
};

}  // namespace autogemm::hopper
