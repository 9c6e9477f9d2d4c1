// Runs the tuned matmuls of an unpacked bundle, and checks their products. It needs neither Python nor torch.
//
//   autogemm export tuned.zip && unzip tuned.zip -d tuned
//   nvcc -O2 -std=c++17 -I tuned/include examples/run_kernel.cpp -ldl -o run_kernel
//   ./run_kernel tuned

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>
#include <vector>

#include "autogemm_kernels.h"

namespace {

void require(bool holds, const std::string& complaint) {
  if (holds) return;
  std::fprintf(stderr, "%s\n", complaint.c_str());
  std::exit(1);
}

void check(cudaError_t status) { require(status == cudaSuccess, cudaGetErrorString(status)); }

// Dense matrices, on the host and on the device.
template <typename T>
struct Matrices {
  Matrices(int64_t batch, int64_t rows, int64_t cols, char order)
      : strides{batch > 1 ? rows * cols : 0, order == 'r' ? cols : 1, order == 'r' ? 1 : rows},
        host(batch * rows * cols, T(NAN)) {
    check(cudaMalloc(&device, host.size() * sizeof(T)));
  }
  Matrices(const Matrices&) = delete;
  ~Matrices() { cudaFree(device); }

  void upload() { check(cudaMemcpy(device, host.data(), host.size() * sizeof(T), cudaMemcpyHostToDevice)); }
  void download() { check(cudaMemcpy(host.data(), device, host.size() * sizeof(T), cudaMemcpyDeviceToHost)); }
  float at(int64_t batch, int64_t row, int64_t col) const {
    return float(host[batch * strides.batch + row * strides.row + col * strides.col]);
  }

  autogemm_strides strides;
  std::vector<T> host;
  void* device = nullptr;
};

template <typename Function>
Function find(const std::string& bundle, const autogemm_kernel& kernel, const char* suffix) {
  void* library = dlopen((bundle + "/" + kernel.library).c_str(), RTLD_NOW | RTLD_LOCAL);
  void* function = library ? dlsym(library, (std::string(kernel.symbol) + suffix).c_str()) : nullptr;
  if (!function) require(false, dlerror());
  return reinterpret_cast<Function>(function);
}

// Of up to about a billion multiplications' worth of elements, spread over the whole output.
template <typename T>
int64_t count_wrong(const autogemm_kernel& kernel, const Matrices<T>& a, const Matrices<T>& b,
                    const Matrices<T>& out) {
  const int64_t elements = out.host.size(), step = (elements * kernel.k >> 30) | 1;
  int64_t wrong = 0;
  for (int64_t index = elements - 1; index >= 0; index -= step) {
    const int64_t col = index % kernel.n, row = index / kernel.n % kernel.m, batch = index / kernel.n / kernel.m;
    float expected = 0;
    for (int k = 0; k < kernel.k; ++k) expected += a.at(batch, row, k) * b.at(batch, k, col);
    wrong += !(std::fabs(out.at(batch, row, col) - expected) <= std::fabs(expected) / 128);
  }
  return wrong;
}

template <typename T>
bool multiply(const std::string& bundle, const autogemm_kernel& kernel) {
  Matrices<T> a(kernel.batch, kernel.m, kernel.k, kernel.layout[0]);
  Matrices<T> b(kernel.batch, kernel.k, kernel.n, kernel.layout[1]);
  Matrices<T> out(kernel.batch, kernel.m, kernel.n, kernel.layout[2]);
  std::minstd_rand random;  // sums of quarters are exact, so that only the output is rounded
  for (Matrices<T>* operand : {&a, &b})
    for (T& value : operand->host) value = T(float(random() % 9) / 4 - 1);
  for (Matrices<T>* matrices : {&a, &b, &out}) matrices->upload();

  autogemm_plan plan = {};
  plan.version = kernel.version;
  plan.m = kernel.m, plan.n = kernel.n, plan.k = kernel.k, plan.batch = kernel.batch;
  plan.b_widths[0] = kernel.n;
  plan.splits = kernel.splits, plan.swizzle = kernel.swizzle, plan.raster = kernel.raster;
  plan.prefetch = kernel.prefetch;
  plan.a = a.strides, plan.b[0] = b.strides, plan.out[0] = out.strides;

  autogemm_call call = {};  // on the default stream
  call.a = a.device, call.b[0] = b.device, call.out[0] = out.device;

  // Prepare once for each plan; run as often as needed.
  int status = find<autogemm_prepare_fn>(bundle, kernel, "_prepare")(&plan, &call);
  require(status == AUTOGEMM_OK, "prepare gave " + std::to_string(status));
  if (plan.workspace_bytes) check(cudaMalloc(&call.workspace, plan.workspace_bytes));
  status = find<autogemm_run_fn>(bundle, kernel, "_run")(&plan, &call);
  require(status == AUTOGEMM_OK, "run gave " + std::to_string(status));
  check(cudaDeviceSynchronize());
  check(cudaFree(call.workspace));

  out.download();
  const bool is_right = count_wrong(kernel, a, b, out) == 0;
  std::printf("%dx%dx%d %s %s on %s: %s\n", kernel.m, kernel.n, kernel.k, kernel.dtype, kernel.layout, kernel.name,
              is_right ? "correct" : "WRONG");
  return is_right;
}

bool is_plain_matmul(const autogemm_kernel& kernel) {
  return std::string(kernel.op) == "matmul" && !*kernel.epilogue && kernel.b_widths[0] == kernel.n &&
         std::string(kernel.dtype) == kernel.out_dtype;
}

}  // namespace

int main(int argc, char** argv) {
  require(argc == 2, "usage: run_kernel UNPACKED_BUNDLE");
  cudaDeviceProp gpu;
  check(cudaGetDeviceProperties(&gpu, 0));

  int ran = 0, right = 0;
  for (int index = 0; index < AUTOGEMM_KERNEL_COUNT; ++index) {
    const autogemm_kernel& kernel = autogemm_kernels[index];
    const std::string dtype = kernel.dtype;
    if (std::string(kernel.gpu) != gpu.name || !is_plain_matmul(kernel)) continue;
    ++ran;
    right += dtype == "bf16"   ? multiply<__nv_bfloat16>(argv[1], kernel)
             : dtype == "fp16" ? multiply<__half>(argv[1], kernel)
                               : multiply<float>(argv[1], kernel);
  }
  require(ran > 0, std::string("the bundle has no plain matmul that nvcc built for ") + gpu.name);
  return right == ran ? 0 : 1;
}
