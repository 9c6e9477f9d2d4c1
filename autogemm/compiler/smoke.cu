// The kernel of `autogemm env`. It includes the system's and the toolkit's headers that real kernels need.
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cuda/std/type_traits>

__global__ void write_one(int* out) { *out = 1; }

// Gives a cudaError_t.
extern "C" __attribute__((visibility("default"))) int smoke(int device, int* result) {
  int* out;
  if (cudaError_t status = cudaSetDevice(device)) return status;
  if (cudaError_t status = cudaMalloc(&out, sizeof(int))) return status;
  write_one<<<1, 1>>>(out);
  if (cudaError_t status = cudaGetLastError()) return status;
  return cudaMemcpy(result, out, sizeof(int), cudaMemcpyDeviceToHost);
}
