// The host side of a CUTLASS 3.x grouped kernel: see cutlass/3x.cu.j2.
//
// CUTLASS wants each group's shape, pointers and strides in tables in device memory. A small kernel fills
// them in from the offsets, so the host never reads those. Neither kernel starts early.
#pragma once

#include "autogemm/cutlass/3x.cuh"

#include <cutlass/gemm/group_array_problem_shape.hpp>

namespace autogemm::bridge::grouped {

using GroupShape = cute::Shape<int, int, int>;
using Shapes = cutlass::gemm::GroupProblemShape<GroupShape>;

// Hands out pieces of the workspace. Over a null workspace it only counts.
struct Arena {
  void* start;
  int64_t used = 0;

  template <class T>
  T* take(int64_t count) {
    T* piece = reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(start) + used);
    used += (count * sizeof(T) + 255) / 256 * 256;
    return piece;
  }
};

// The tables of one operand. Rows and outputs advance with a group's first row, and weights with its index.
template <class T, class Stride>
struct Operand {
  T** pointers;
  Stride* strides;
  T* first;
  Stride stride;
  int64_t per_row, per_group;

  Operand(Arena& arena, int groups, const Matrix& matrix, int64_t per_row, int64_t per_group)
      : pointers(arena.take<T*>(groups)), strides(arena.take<Stride>(groups)), first(matrix.data<T>()),
        stride(v3::stride_of<Stride>(matrix)), per_row(per_row), per_group(per_group) {}

  __device__ void fill(int group, int first_row) const {
    pointers[group] = first + first_row * per_row + group * per_group;
    strides[group] = stride;
  }
};

struct NoScaleTables {
  NoScaleTables(Arena&, const Gemm&) {}
  static bool take(const Gemm&) { return true; }
  int slices() const { return 1; }
  __device__ void pack(int, int, int) const {}
  __device__ void fill(int, int, GroupShape) const {}
  template <class Mainloop>
  void bind(Mainloop&) const {}
};

// Hopper's main loop ignores the layouts that it is given, and takes each group's scales to be dense. Those of A
// are therefore copied to the workspace, group by group.
template <class Config, int SLOT_A, int SLOT_B>
struct BlockScaleTables {
  v3::BlockScales scales;
  int64_t per_group;
  float* packed;
  const float **a, **b;
  typename Config::LayoutSFA* layouts_a;
  typename Config::LayoutSFB* layouts_b;

  BlockScaleTables(Arena& arena, const Gemm& gemm)
      : scales(gemm, SLOT_A, SLOT_B), per_group(gemm.plan.inputs[SLOT_B].batch),
        packed(arena.take<float>(int64_t{scales.a.rows} * scales.a.cols)),
        a(arena.take<const float*>(gemm.plan.batch)), b(arena.take<const float*>(gemm.plan.batch)),
        layouts_a(arena.take<typename Config::LayoutSFA>(gemm.plan.batch)),
        layouts_b(arena.take<typename Config::LayoutSFB>(gemm.plan.batch)) {}

  static bool take(const Gemm& gemm) {
    const v3::BlockScales scales(gemm, SLOT_A, SLOT_B);
    return scales.b.col_stride == scales.b.rows && scales.a.cols <= UINT16_MAX;
  }

  int slices() const { return scales.a.cols; }

  __device__ void pack(int first_row, int rows, int slice) const {
    const float* from = static_cast<const float*>(scales.a.pointer) + slice * scales.a.col_stride + first_row;
    float* to = packed + int64_t{first_row} * scales.a.cols + int64_t{slice} * rows;
    for (int row = threadIdx.x; row < rows; row += blockDim.x) to[row] = from[row];
  }

  __device__ void fill(int group, int first_row, GroupShape shape) const {
    a[group] = packed + int64_t{first_row} * scales.a.cols;
    b[group] = static_cast<const float*>(scales.b.pointer) + group * per_group;
    layouts_a[group] = Config::tile_atom_to_shape_SFA(shape);
    layouts_b[group] = Config::tile_atom_to_shape_SFB(shape);
  }

  template <class Mainloop>
  void bind(Mainloop& mainloop) const {
    mainloop.ptr_SFA = a, mainloop.layout_SFA = layouts_a;
    mainloop.ptr_SFB = b, mainloop.layout_SFB = layouts_b;
  }
};

template <class Spec, class Kernel = typename Spec::Kernel>
struct Tables {
  static constexpr bool SWAPPED = Spec::SWAPPED;
  int groups, m, n, k;
  const int32_t* ends;
  int64_t ends_stride;
  GroupShape* shapes;
  Operand<const typename Kernel::ElementA, typename Kernel::InternalStrideA> a;
  Operand<const typename Kernel::ElementB, typename Kernel::InternalStrideB> b;
  Operand<typename Kernel::ElementD, typename Kernel::InternalStrideD> out;
  typename Spec::ScaleTables scales;

  Tables(Arena& arena, const Gemm& gemm, const autogemm_plan& plan)
      : groups(plan.batch), m(plan.m), n(plan.n), k(plan.k),
        ends(static_cast<const int32_t*>(gemm.call.inputs[Spec::OFFSETS])), ends_stride(plan.inputs[Spec::OFFSETS].col),
        shapes(arena.take<GroupShape>(groups)),
        a(arena, groups, gemm.a(), SWAPPED ? 0 : plan.a.row, SWAPPED ? plan.b[0].batch : 0),
        b(arena, groups, gemm.b().transposed(), SWAPPED ? plan.a.row : 0, SWAPPED ? 0 : plan.b[0].batch),
        out(arena, groups, gemm.out(), plan.out[0].row, 0), scales(arena, gemm) {}

  // Clamped, so that no offset can lead outside the tensors.
  __device__ int end_of(int group) const { return group < 0 ? 0 : max(0, min(ends[group * ends_stride], m)); }
};

constexpr int FILL_THREADS = 128;

// A block for each group and each slice of its scales.
template <class Spec>
__global__ void __launch_bounds__(FILL_THREADS) fill_tables(const Tables<Spec> tables) {
  const int group = blockIdx.x;
  const int first_row = tables.end_of(group - 1), rows = max(0, tables.end_of(group) - first_row);
  tables.scales.pack(first_row, rows, blockIdx.y);
  if (threadIdx.x || blockIdx.y) return;
  tables.shapes[group] = Spec::SWAPPED ? GroupShape{tables.n, rows, tables.k} : GroupShape{rows, tables.n, tables.k};
  tables.a.fill(group, first_row);
  tables.b.fill(group, first_row);
  tables.out.fill(group, first_row);
  tables.scales.fill(group, first_row, tables.shapes[group]);
}

template <class Spec, class Kernel = typename Spec::Kernel>
typename Kernel::Arguments arguments(const Tables<Spec>& tables, const autogemm_plan& plan) {
  typename Kernel::Arguments args{};
  args.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
  args.problem_shape = {tables.groups, tables.shapes, nullptr};
  args.mainloop.ptr_A = tables.a.pointers;
  args.mainloop.ptr_B = tables.b.pointers;
  args.mainloop.dA = tables.a.strides;
  args.mainloop.dB = tables.b.strides;
  tables.scales.bind(args.mainloop);
  args.epilogue.ptr_D = tables.out.pointers;
  args.epilogue.dD = tables.out.strides;
  args.hw_info.sm_count = plan.blocks;
  v3::schedule<Spec>(args.scheduler, plan);
  return args;
}

template <class Spec>
int prepare(autogemm_plan& plan, const autogemm_call& call) {
  using Kernel = typename Spec::Kernel;
  const Gemm gemm{plan, call, Spec::SWAPPED};
  if (plan.splits != 1 || plan.swizzle != 1 || !Spec::takes(gemm) || !Spec::ScaleTables::take(gemm)) {
    return AUTOGEMM_UNSUPPORTED;
  }
  const auto entry = cutlass::device_kernel<Kernel>;
  if (int status = set_up<Kernel>(entry, Kernel::SharedStorageSize, plan.blocks)) return status;
  Arena arena{nullptr};
  const auto args = arguments(Tables<Spec>(arena, gemm, plan), plan);
  plan.workspace_bytes = arena.used + Kernel::get_workspace_size(args);
  return AUTOGEMM_OK;
}

template <class Spec>
int run(const autogemm_plan& plan, const autogemm_call& call) {
  using Kernel = typename Spec::Kernel;
  const Gemm gemm{plan, call, Spec::SWAPPED};
  Arena arena{call.workspace};
  Tables<Spec> tables(arena, gemm, plan);
  const Launch fill{dim3(plan.batch, tables.scales.slices()), dim3(FILL_THREADS), 0, gemm.stream()};
  if (int status = fill(fill_tables<Spec>, tables)) return status;
  return v3::launch<Kernel>(arguments(tables, plan), arena.take<char>(0), gemm.stream(), /*is_dependent=*/false);
}

}  // namespace autogemm::bridge::grouped
