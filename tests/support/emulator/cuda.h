// The driver's tensor maps, with the rules that it checks.
#pragma once

#include <cstdint>

using cuuint32_t = uint32_t;
using cuuint64_t = uint64_t;
using CUresult = int;

enum CUtensorMapDataType {
  CU_TENSOR_MAP_DATA_TYPE_UINT8 = 1,
  CU_TENSOR_MAP_DATA_TYPE_UINT16 = 2,
  CU_TENSOR_MAP_DATA_TYPE_UINT32 = 4,
  CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 = 4
};
enum {
  CU_TENSOR_MAP_SWIZZLE_NONE,
  CU_TENSOR_MAP_SWIZZLE_128B,
  CU_TENSOR_MAP_INTERLEAVE_NONE,
  CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
  CUDA_ERROR_INVALID_CONTEXT
};

struct alignas(64) CUtensorMap {
  uint8_t* data;
  int64_t element_bytes, sizes[3], strides[2], box[3];
  bool is_swizzled;
};

inline CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType bytes, int, void* data,
                                       const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                       const cuuint32_t*, int, int swizzle, int, int) {
  *map = {static_cast<uint8_t*>(data), bytes, {}, {int64_t(strides[0]), int64_t(strides[1])}, {}, swizzle != 0};
  bool is_legal = (uintptr_t(data) | strides[0] | strides[1] | box[0] * bytes) % 16 == 0;
  for (int i = 0; i < 3; ++i) map->sizes[i] = sizes[i], map->box[i] = box[i], is_legal &= box[i] - 1 < 256;
  return !is_legal;
}
