// The host side of a CUTLASS 2.x kernel, for sm_75 and later. Its output is row-major.
//
// `Spec` gives the kernel and what CUTLASS's types do not tell: see cutlass/2x.cu.j2.
#pragma once

#include "autogemm/cutlass/common.cuh"

// In this order: the visitors do not include what they need.
#include <cutlass/gemm/device/gemm_universal.h>

#include <cutlass/epilogue/threadblock/fusion/visitors.hpp>
#include <cutlass/gemm/kernel/default_gemm_universal_with_visitor.h>

#include <atomic>

namespace autogemm::bridge::v2 {

// Blocks for each SM, which Stream-K plans by. It is the same on every device that a library can run on.
template <class Kernel>
inline std::atomic<int> occupancy;

template <class Spec, class Kernel = typename Spec::Kernel>
typename Kernel::Params parameters(const Gemm& gemm) {
  using Mode = cutlass::gemm::GemmUniversalMode;
  const autogemm_plan& plan = gemm.plan;
  const Matrix a = gemm.a(), b = gemm.b();
  // One field counts either the matrices of a batch or, for a Stream-K kernel, the splits of K.
  const int count = plan.batch > 1 ? plan.batch : plan.splits > 1 ? plan.splits : 1;
  const typename Kernel::Arguments args(
      plan.batch > 1 ? Mode::kBatched : Mode::kGemm, {gemm.m(), gemm.n(), plan.k}, count, Spec::epilogue(gemm),
      a.pointer, b.pointer, nullptr, nullptr, a.batch_stride, b.batch_stride, 0, 0,
      a.pitch<typename Spec::LayoutOfA>(), b.pitch<typename Spec::LayoutOfB>(), int64_t{0}, int64_t{0});
  return {args, plan.blocks, occupancy<Kernel>};
}

template <class Spec>
int prepare(autogemm_plan& plan, const autogemm_call& call) {
  using Kernel = typename Spec::Kernel;
  constexpr int SHARED_BYTES = sizeof(typename Kernel::SharedStorage);
  const Gemm gemm{plan, call, Spec::SWAPPED};
  const bool takes_knobs = Spec::STREAM_K ? plan.splits >= 0 && plan.splits != 1 && plan.batch == 1 : plan.splits == 1;
  if (!takes_knobs || !Spec::takes(gemm)) return AUTOGEMM_UNSUPPORTED;
  if (int status = set_up<Kernel>(cutlass::Kernel2<Kernel>, SHARED_BYTES, plan.blocks)) return status;
  if (int blocks = occupancy<Kernel>; blocks == 0) {
    const auto error = cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, cutlass::Kernel2<Kernel>,
                                                                     Kernel::kThreadCount, SHARED_BYTES);
    if (error || blocks == 0) return error ? int(error) : AUTOGEMM_UNSUPPORTED;
    occupancy<Kernel> = blocks;
  }
  const auto params = parameters<Spec>(gemm);
  plan.workspace_bytes = params.get_workspace_size();
  return can_launch(params.get_grid_dims()) ? AUTOGEMM_OK : AUTOGEMM_UNSUPPORTED;
}

template <class Spec>
int run(const autogemm_plan& plan, const autogemm_call& call) {
  using Kernel = typename Spec::Kernel;
  const Gemm gemm{plan, call, Spec::SWAPPED};
  auto params = parameters<Spec>(gemm);
  if (params.init_workspace(call.workspace, gemm.stream()) != cutlass::Status::kSuccess) return AUTOGEMM_FAILED;
  const Launch launch{params.get_grid_dims(), dim3(Kernel::kThreadCount), sizeof(typename Kernel::SharedStorage),
                      gemm.stream()};
  return launch(cutlass::Kernel2<Kernel>, params);
}

}  // namespace autogemm::bridge::v2
