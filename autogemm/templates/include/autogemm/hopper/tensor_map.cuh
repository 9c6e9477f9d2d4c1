// Describes a matrix to TMA.
#pragma once

#include "autogemm/common/host.cuh"
#include "autogemm/hopper/ptx.cuh"

namespace autogemm::hopper {

struct tf32 {  // TMA rounds an fp32 to this as it loads, where wgmma would truncate
  float value;
};

// Looked up at run time, so that building needs no driver to link against.
inline decltype(&cuTensorMapEncodeTiled) encoder() {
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

// `x`, or else a copy that TMA can read.
template <class T>
Matrix readable(Host& host, const Matrix& x) {
  return x.is_aligned<T>() && x.pitch >= x.length ? x : host.repacked<T>(x);
}

// Boxes of 128 bytes are swizzled, but for packed weights, whose boxes have `box_slabs`. Promotion to 256 bytes
// streams 3% slower.
template <class T>
void encode(Host& host, CUtensorMap& map, const Matrix& x, uint32_t box_length, uint32_t box_lines,
            uint32_t box_slabs = 0) {
  constexpr CUtensorMapDataType type = std::is_same_v<T, tf32> ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                       : sizeof(T) == 4        ? CU_TENSOR_MAP_DATA_TYPE_UINT32
                                       : sizeof(T) == 2        ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                               : CU_TENSOR_MAP_DATA_TYPE_UINT8;
  const cuuint64_t sizes[] = {cuuint64_t(x.length), cuuint64_t(x.lines), cuuint64_t(x.count)};
  const cuuint64_t strides[] = {x.pitch * sizeof(T), (x.count > 1 ? x.batch_stride : x.pitch) * sizeof(T)};
  const cuuint32_t box[] = {box_length, box_lines, box_slabs ? box_slabs : 1}, steps[] = {1, 1, 1};
  const bool swizzles = box_length * sizeof(T) == 128 && !box_slabs;
  const auto swizzle = swizzles ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE;
  if (!host.require(encoder() && (strides[0] | strides[1]) < 1ull << 40) || host.is_rehearsal) return;
  const auto attempt = [&] {
    return encoder()(&map, type, 3, x.data, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                     CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult result = attempt();
  if (int device = 0; result == CUDA_ERROR_INVALID_CONTEXT) {  // this thread's first CUDA call
    if (cudaGetDevice(&device) == cudaSuccess && cudaSetDevice(device) == cudaSuccess) result = attempt();
  }
  host.status = result;
}

}  // namespace autogemm::hopper
