// Stands in for the CUDA runtime in a kernel's `prepare`, and counts what it is asked. Device d has room for
// 120 - 60 d blocks.
__attribute__((visibility("default"))) int current_device, queries, next_error;

static cudaError_t asked() {
  const int error = next_error;
  return ++queries, next_error = 0, cudaError_t(error);
}

#define cudaGetDevice(device) (*(device) = current_device, cudaSuccess)
#define cudaFuncSetAttribute(...) asked()
#define cudaOccupancyMaxActiveClusters(clusters, kernel, config) \
  (*(clusters) = (120 - 60 * current_device) / (config)->gridDim.x, asked())
#define cudaGetDriverEntryPointByVersion(name, found, ...) (*(found) = &queries)
#define cudaGetDriverEntryPoint(name, found, ...) (*(found) = &queries)
