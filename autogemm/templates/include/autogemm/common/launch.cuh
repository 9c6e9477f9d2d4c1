// Launches a kernel, and remembers what the CUDA runtime has said of it.
#pragma once

#include <cuda_runtime.h>

namespace autogemm {

struct Launch {
  dim3 grid, block;
  int shared_bytes;
  cudaStream_t stream;
  dim3 cluster = {1, 1, 1};
  bool is_dependent = false;  // may start before the kernel ahead of it ends

  template <class Kernel, class... Args>
  int operator()(Kernel* kernel, const Args&... args) const {
    cudaLaunchAttribute attributes[2]{};
    cudaLaunchConfig_t config{grid, block, size_t(shared_bytes), stream, attributes, 0};
    if (cluster.x * cluster.y > 1) attributes[config.numAttrs++] = cluster_attribute();
    if (is_dependent) {
      attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
    void* pointers[] = {const_cast<Args*>(&args)...};
    return cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), pointers);
  }

  cudaLaunchAttribute cluster_attribute() const {
    cudaLaunchAttribute attribute{};
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {cluster.x, cluster.y, cluster.z};
    return attribute;
  }
};

// A positive number that is worked out once for each device, so that `prepare` is cheap at every new size.
class PerDevice {
 public:
  // Sets `value` for the current device, by `ask(device)` until that has succeeded. Both give a status.
  template <class F>
  int get(int& value, F ask) {
    int device;
    if (int status = cudaGetDevice(&device)) return status;
    if (device < DEVICES && (value = __atomic_load_n(known_ + device, __ATOMIC_ACQUIRE))) return 0;
    if (int status = ask(device)) return status;
    if (device < DEVICES) __atomic_store_n(known_ + device, value, __ATOMIC_RELEASE);
    return 0;
  }

 private:
  static constexpr int DEVICES = 64;
  int known_[DEVICES] = {};
};

}  // namespace autogemm
