// What the 2.x and 3.x kernels share: the call as a kernel sees it, and the epilogue's functor.
// They launch by Launch, since CUTLASS's own launchers set the function's attributes again at every call.
#pragma once

// First: in some versions, other headers need it and do not include it.
#include <cute/tensor.hpp>

#include <cutlass/array.h>
#include <cutlass/device_kernel.h>
#include <cutlass/layout/matrix.h>
#include <cutlass/numeric_types.h>

#include <algorithm>

#include "autogemm.h"
#include "autogemm/common/launch.cuh"
#include "autogemm/math.cuh"

namespace autogemm::bridge {

using RowMajor = cutlass::layout::RowMajor;
using ColumnMajor = cutlass::layout::ColumnMajor;

// Strides are in elements.
struct Matrix {
  const void* pointer;
  int64_t rows, cols, batch_stride, row_stride, col_stride;

  template <class T>
  T* data() const {
    return static_cast<T*>(const_cast<void*>(pointer));
  }

  Matrix transposed() const { return {pointer, cols, rows, batch_stride, col_stride, row_stride}; }

  // From one row to the next, or one column to the next.
  template <class Layout>
  int64_t pitch() const {
    return std::is_same_v<Layout, RowMajor> ? row_stride : col_stride;
  }

  // Whether it has this layout, and each of its lines is whole vectors of `Alignment` elements.
  template <class T, class Layout, int Alignment>
  bool is() const {
    const Matrix lines = std::is_same_v<Layout, RowMajor> ? *this : transposed();
    return (lines.col_stride == 1 || lines.cols == 1) && lines.cols % Alignment == 0 &&
           (lines.row_stride % Alignment == 0 || lines.rows == 1) && batch_stride % Alignment == 0 &&
           reinterpret_cast<uintptr_t>(pointer) % std::min<size_t>(16, Alignment * sizeof(T)) == 0;
  }

  bool repeats_its_row() const { return row_stride == 0 || rows == 1; }
  bool repeats_its_col() const { return col_stride == 0 || cols == 1; }
};

// out = epilogue(a @ b). A swapped kernel is given out' = b' @ a', which puts a small M on its narrow side.
struct Gemm {
  const autogemm_plan& plan;
  const autogemm_call& call;
  bool swapped;
  int packed = 1;  // values along K in each element of A and B, which their strides in the plan count

  int m() const { return swapped ? plan.n : plan.m; }
  int n() const { return swapped ? plan.m : plan.n; }
  Matrix a() const { return swapped ? given_b() : given_a(); }
  Matrix b() const { return swapped ? given_a() : given_b(); }
  Matrix out() const { return view(call.out[0], plan.m, plan.n, plan.out[0]); }
  Matrix input(int index) const { return view(call.inputs[index], plan.m, plan.n, plan.inputs[index]); }
  cudaStream_t stream() const { return static_cast<cudaStream_t>(call.stream); }

 private:
  Matrix given_a() const {
    return view(call.a, plan.m, plan.k, {packed * plan.a.batch, packed * plan.a.row, plan.a.col});
  }
  Matrix given_b() const {
    return view(call.b[0], plan.k, plan.n, {packed * plan.b[0].batch, plan.b[0].row, packed * plan.b[0].col});
  }

  Matrix view(const void* pointer, int rows, int cols, const autogemm_strides& strides) const {
    const Matrix matrix{pointer, rows, cols, strides.batch, strides.row, strides.col};
    return swapped ? matrix.transposed() : matrix;
  }
};

// Makes a function of single elements into the kind of functor that a visitor tree's compute node takes.
template <class Function>
struct Elementwise {
  template <class Fragment>
  struct Functor {
    template <class... Others>
    __device__ __forceinline__ Fragment operator()(const Fragment& acc, const Others&... others) const {
      Fragment result;
#pragma unroll
      for (int i = 0; i < Fragment::kElements; ++i) result[i] = Function::apply(acc[i], others[i]...).at[0];
      return result;
    }
  };
};

inline bool can_launch(dim3 grid) { return grid.x < (1u << 31) && grid.y < (1u << 16) && grid.z < (1u << 16); }

// Lets a kernel have its shared memory on the current device, and counts that device's SMs.
template <class Kernel, class Entry>
int set_up(Entry* entry, int shared_bytes, int& sm_count) {
  static PerDevice known;
  return known.get(sm_count, [&](int device) -> int {
    int limit;
    if (auto error = cudaDeviceGetAttribute(&sm_count, cudaDevAttrMultiProcessorCount, device)) return error;
    if (auto error = cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device)) return error;
    if (shared_bytes > limit) return AUTOGEMM_UNSUPPORTED;
    return cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  });
}

}  // namespace autogemm::bridge
