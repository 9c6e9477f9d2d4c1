// The host side of a CUTLASS 3.x kernel, for Hopper and Blackwell.
//
// `Spec` gives the kernel and what CUTLASS's types do not tell: see cutlass/3x.cu.j2.
#pragma once

#include "autogemm/cutlass/common.cuh"

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include <tuple>

namespace autogemm::bridge::v3 {

// Only a kernel that was built to wait for the one ahead of it may start early.
#if defined(CUTLASS_ENABLE_GDC_FOR_SM90) && __has_include(<cutlass/arch/grid_dependency_control.h>)
constexpr bool WAITS_FOR_ITS_INPUTS = true;
#else
constexpr bool WAITS_FOR_ITS_INPUTS = false;
#endif

// CuTe's (row, column, batch) stride, of which one of the first two is the constant 1. A group's has no batch.
template <class Stride>
Stride stride_of(const Matrix& matrix) {
  Stride stride{};
  if constexpr (cute::is_static_v<decltype(cute::get<1>(stride))>) {
    cute::get<0>(stride) = matrix.rows > 1 ? matrix.row_stride : matrix.cols;
  } else {
    cute::get<1>(stride) = matrix.cols > 1 ? matrix.col_stride : matrix.rows;
  }
  if constexpr (!cute::is_static_v<decltype(cute::get<2>(stride))>) cute::get<2>(stride) = matrix.batch_stride;
  return stride;
}

// The values in 16 bytes.
template <class T>
constexpr int TMA_VECTOR = 128 / cutlass::sizeof_bits<T>::value;

template <class T, class Layout>
bool suits_tma(const Matrix& matrix) {
  constexpr int64_t LONGEST = (int64_t{1} << 40) / sizeof(T);
  return matrix.is<T, Layout, TMA_VECTOR<T>>() && matrix.pitch<Layout>() < LONGEST &&
         matrix.batch_stride < LONGEST;
}

// The scales of the problem's own A (m x k/128) and B (k/128 x n/128).
struct BlockScales {
  Matrix a, b;

  BlockScales(const Gemm& gemm, int slot_a, int slot_b) {
    const autogemm_plan& plan = gemm.plan;
    const autogemm_strides &of_a = plan.inputs[slot_a], &of_b = plan.inputs[slot_b];
    const int depth = (plan.k - 1) / 128 + 1, width = (plan.n - 1) / 128 + 1;
    a = {gemm.call.inputs[slot_a], plan.m, depth, 0, of_a.row, depth > 1 ? of_a.col : plan.m};
    b = {gemm.call.inputs[slot_b], depth, width, 0, of_b.row, width > 1 ? of_b.col : depth};
  }

  // CUTLASS indexes scales in 32 bits, and may read A's by TMA.
  bool are_column_major() const {
    return a.is<float, ColumnMajor, 1>() && b.is<float, ColumnMajor, 1>() &&
           reinterpret_cast<uintptr_t>(a.pointer) % 16 == 0 && a.col_stride * a.cols < INT32_MAX &&
           b.col_stride * b.cols < INT32_MAX;
  }

  template <class Config, bool Swapped, class Mainloop, class Shape>
  void bind(Mainloop& mainloop, const Shape& shape) const {
    mainloop.ptr_SFA = (Swapped ? b : a).template data<float>();
    mainloop.ptr_SFB = (Swapped ? a : b).template data<float>();
    mainloop.layout_SFA = Config::tile_atom_to_shape_SFA(shape);
    mainloop.layout_SFB = Config::tile_atom_to_shape_SFB(shape);
    const auto layouts = std::tie(mainloop.layout_SFA, mainloop.layout_SFB);
    cute::get<1>(cute::get<1>(std::get<Swapped>(layouts).stride())) = int(a.col_stride);
    cute::get<1>(cute::get<0>(std::get<!Swapped>(layouts).stride())) = int(b.col_stride);
  }
};

// Points a main loop whose MMA applies scales at those of its A and B. CUTLASS lays them out as torch does.
template <class Kernel, class Mainloop = typename Kernel::CollectiveMainloop>
void bind_scales(typename Kernel::Arguments& args, const void* of_a, const void* of_b) {
  using Config = typename Mainloop::Sm1xxBlkScaledConfig;
  args.mainloop.ptr_SFA = static_cast<const typename Mainloop::ElementSF*>(of_a);
  args.mainloop.ptr_SFB = static_cast<const typename Mainloop::ElementSF*>(of_b);
  args.mainloop.layout_SFA = Config::tile_atom_to_shape_SFA(args.problem_shape);
  args.mainloop.layout_SFB = Config::tile_atom_to_shape_SFB(args.problem_shape);
}

// Plain fp8 can go through that MMA too, with scales of 1. A and B share them, at the start of the workspace.
template <class Spec>
int64_t unit_scale_bytes(const autogemm_plan& plan) {
  const int64_t lines = std::max(plan.m, plan.n), depth = plan.k;
  return Spec::UNIT_SCALES ? 512 * cute::ceil_div(lines, 128) * cute::ceil_div(depth, 128) : 0;
}

// The scales of MXFP8, MXFP4 or NVFP4, one for each `block` values, in tiles of 128 lines by 4 scales.
struct SwizzledScales {
  int slot_a, slot_b, block;

  // CUTLASS takes no strides for them, reads them by TMA, and indexes them in 32 bits.
  bool are_dense(const Gemm& gemm) const {
    const int64_t pitch = 512 * cute::ceil_div(int64_t{gemm.plan.k}, 4 * block);
    const auto is_dense = [&](int slot, int64_t lines) {
      const autogemm_strides& strides = gemm.plan.inputs[slot];
      return strides.col == 1 && (strides.row == pitch || lines <= 128) &&
             reinterpret_cast<uintptr_t>(gemm.call.inputs[slot]) % 16 == 0 &&
             pitch * cute::ceil_div(lines, 128) < INT32_MAX;
    };
    return is_dense(slot_a, gemm.plan.m) && is_dense(slot_b, gemm.plan.n);
  }

  template <class Kernel>
  void bind(typename Kernel::Arguments& args, const Gemm& gemm) const {
    const void *a = gemm.call.inputs[slot_a], *b = gemm.call.inputs[slot_b];
    bind_scales<Kernel>(args, gemm.swapped ? b : a, gemm.swapped ? a : b);
  }
};

template <class Spec>
Gemm gemm_of(const autogemm_plan& plan, const autogemm_call& call) {
  return {plan, call, Spec::SWAPPED, cutlass::sizeof_bits<typename Spec::Kernel::ElementA>::value == 4 ? 2 : 1};
}

template <class Spec>
void schedule(typename Spec::Kernel::TileSchedulerArguments& scheduler, const autogemm_plan& plan) {
  if constexpr (Spec::PERSISTENT) {
    using Raster = decltype(scheduler.raster_order);
    scheduler.raster_order = (plan.raster != 0) != Spec::SWAPPED ? Raster::AlongN : Raster::AlongM;
    scheduler.max_swizzle_size = plan.swizzle;
  }
  if constexpr (Spec::STREAM_K) {
    using Split = decltype(scheduler.decomposition_mode);
    scheduler.reduction_mode = decltype(scheduler.reduction_mode)::Deterministic;
    scheduler.splits = plan.splits > 1 ? plan.splits : 1;
    scheduler.decomposition_mode = plan.splits == 0   ? Split::StreamK
                                   : plan.splits == 1 ? Split::DataParallel
                                                      : Split::SplitK;
  }
}

template <class Spec, class Kernel = typename Spec::Kernel>
typename Kernel::Arguments arguments(const Gemm& gemm) {
  typename Kernel::Arguments args{};
  args.mode = cutlass::gemm::GemmUniversalMode::kGemm;
  args.problem_shape = {gemm.m(), gemm.n(), gemm.plan.k, gemm.plan.batch};
  args.mainloop.ptr_A = gemm.a().data<typename Kernel::ElementA>();
  args.mainloop.ptr_B = gemm.b().data<typename Kernel::ElementB>();
  args.mainloop.dA = stride_of<typename Kernel::StrideA>(gemm.a());
  args.mainloop.dB = stride_of<typename Kernel::StrideB>(gemm.b().transposed());  // CUTLASS's B is N x K
  args.epilogue.ptr_D = gemm.out().data<typename Kernel::ElementD>();
  args.epilogue.dD = stride_of<typename Kernel::StrideD>(gemm.out());
  args.hw_info.sm_count = gemm.plan.blocks;
  Spec::bind_inputs(args, gemm);
  if constexpr (Spec::UNIT_SCALES) bind_scales<Kernel>(args, gemm.call.workspace, gemm.call.workspace);
  schedule<Spec>(args.scheduler, gemm.plan);
  return args;
}

template <class Spec>
int prepare(autogemm_plan& plan, const autogemm_call& call) {
  using Kernel = typename Spec::Kernel;
  const Gemm gemm = gemm_of<Spec>(plan, call);
  if (plan.splits < 0 || (plan.splits != 1 && !Spec::STREAM_K) || plan.swizzle < 1 || !Spec::takes(gemm)) {
    return AUTOGEMM_UNSUPPORTED;
  }
  if (unit_scale_bytes<Spec>(plan) >= INT32_MAX) return AUTOGEMM_UNSUPPORTED;
  if (!Spec::PERSISTENT) {  // a block for each tile
    const int width = cute::size<1>(typename Kernel::TileShape{});
    if (!can_launch(dim3(1, gemm.n() / width + 2, plan.batch))) return AUTOGEMM_UNSUPPORTED;
  }
  const auto entry = cutlass::device_kernel<Kernel>;
  if (int status = set_up<Kernel>(entry, Kernel::SharedStorageSize, plan.blocks)) return status;
  const auto args = arguments<Spec>(gemm);
  if (!Kernel::can_implement(args)) return AUTOGEMM_UNSUPPORTED;
  plan.workspace_bytes = unit_scale_bytes<Spec>(plan) + Kernel::get_workspace_size(args);
  return AUTOGEMM_OK;
}

// TMA descriptors are made by the driver, which needs a context. A new thread has none until it asks.
inline void ensure_context() {
  thread_local bool has_asked = false;
  if (int device; !has_asked && cudaGetDevice(&device) == cudaSuccess) has_asked = !cudaSetDevice(device);
}

template <class Kernel>
int launch(const typename Kernel::Arguments& args, void* workspace, cudaStream_t stream, bool is_dependent) {
  using Cluster = typename Kernel::ClusterShape;
  if (workspace && Kernel::initialize_workspace(args, workspace, stream) != cutlass::Status::kSuccess) {
    return AUTOGEMM_FAILED;
  }
  ensure_context();
  auto params = Kernel::to_underlying_arguments(args, workspace);
  const Launch start{Kernel::get_grid_shape(params),
                     Kernel::get_block_shape(),
                     Kernel::SharedStorageSize,
                     stream,
                     dim3(cute::size<0>(Cluster{}), cute::size<1>(Cluster{})),
                     is_dependent};
  return start(cutlass::device_kernel<Kernel>, params);
}

template <class Spec>
int run(const autogemm_plan& plan, const autogemm_call& call) {
  const Gemm gemm = gemm_of<Spec>(plan, call);
  const int64_t units = unit_scale_bytes<Spec>(plan);
  if constexpr (Spec::UNIT_SCALES) {
    constexpr int ONE = 127;  // in e8m0
    if (auto error = cudaMemsetAsync(call.workspace, ONE, units, gemm.stream())) return error;
  }
  void* workspace = plan.workspace_bytes > units ? static_cast<char*>(call.workspace) + units : nullptr;
  const bool is_dependent = WAITS_FOR_ITS_INPUTS && plan.overlap;
  return launch<typename Spec::Kernel>(arguments<Spec>(gemm), workspace, gemm.stream(), is_dependent);
}

}  // namespace autogemm::bridge::v3
