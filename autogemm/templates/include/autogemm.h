/* The C interface of every kernel that autogemm builds with nvcc. It needs no CUDA header.
 *
 * A library exports two functions for each kernel:
 *
 *   <symbol>_prepare  once for each plan and device. It checks the plan against the alignment of the
 *                     call's pointers, and fills in `workspace_bytes` and `blocks`.
 *   <symbol>_run      queues the GEMM on the call's stream, on the current device. Its pointers must be
 *                     aligned, up to 16 bytes, as those given to prepare were. It may be captured.
 *
 * Both return AUTOGEMM_OK, a negative code below, or a positive cudaError_t.
 *
 * A later release only appends fields to the plan and the call, and a kernel reads only those that its
 * problem needs. A caller sets `version` to that of the library, which autogemm_kernels.h gives for each
 * kernel of a bundle.
 */
#ifndef AUTOGEMM_H
#define AUTOGEMM_H

#include <stdint.h>

#define AUTOGEMM_ABI_VERSION 1

#ifdef __GNUC__
#define AUTOGEMM_UNNAMED __extension__ /* lets C99 have a union with no name */
#else
#define AUTOGEMM_UNNAMED
#endif

enum {
  AUTOGEMM_OK = 0,
  AUTOGEMM_UNSUPPORTED = -1, /* these sizes, strides or knobs; nothing has run */
  AUTOGEMM_WRONG_VERSION = -2,
  AUTOGEMM_FAILED = -3
};

enum { AUTOGEMM_MAX_B = 3, AUTOGEMM_MAX_OUTPUTS = 2, AUTOGEMM_MAX_INPUTS = 8, AUTOGEMM_MAX_SCALARS = 4 };
enum { AUTOGEMM_MORE_OUTPUTS = 2 }; /* after the first AUTOGEMM_MAX_OUTPUTS */

/* With the kernel before it in the stream. It pays only after one that lets it start, as ours do. */
enum {
  AUTOGEMM_STARTS_EARLY = 1, /* sets itself up meanwhile */
  AUTOGEMM_LOADS_EARLY = 2   /* and loads b, which no kernel still in flight may then write */
};

/* In elements. A broadcast dimension has stride 0. */
typedef struct {
  int64_t batch, row, col;
} autogemm_strides;

/* out[m, n] = epilogue(a[m, k] @ b[k, n], inputs, scalars), for each of `batch` matrices. */
typedef struct {
  int32_t version; /* AUTOGEMM_ABI_VERSION */
  int32_t m, n, k, batch;
  int32_t b_widths[AUTOGEMM_MAX_B]; /* {n}; {n, n} for a gated GEMM; or parts that add up to n */
  int32_t splits, swizzle, raster;  /* as tuned */
  int32_t prefetch;                 /* as tuned */
  int32_t blocks;                   /* set by prepare, for run */
  AUTOGEMM_UNNAMED union {
    int32_t reserved; /* 0 */
    int32_t overlap;  /* or AUTOGEMM_STARTS_EARLY, or AUTOGEMM_LOADS_EARLY */
  };
  int64_t workspace_bytes;          /* set by prepare */
  autogemm_strides a, b[AUTOGEMM_MAX_B], out[AUTOGEMM_MAX_OUTPUTS], inputs[AUTOGEMM_MAX_INPUTS];
  autogemm_strides more_out[AUTOGEMM_MORE_OUTPUTS];
} autogemm_plan;

/* `inputs` holds the epilogue's tensors, each seen as m x n. After them come scale_a and scale_b of a
 * scaled GEMM (m x n too, or m x k/128 and k/128 x n/128 for block scales), or the int32 row at which
 * each group of a grouped GEMM ends (1 x batch). A grouped GEMM has a row vector for each group, as it
 * has a B.
 *
 * MXFP8, MXFP4 and NVFP4 have swizzled scales, seen as a row of tiles for each 128 of m or n. Any global
 * scales of a and b come before them. For fp4, k counts values, and the strides of a and b count bytes.
 *
 * A quantized b is its packed words, a row for each 64 of N. Its fp32 row scales take the place of scale_a,
 * with a second vector if it is gated. A routed GEMM has an int32 index for each row (m x 1) in place of the
 * groups' ends. A norm's weight, and then its bias, come last (1 x k), and so do the two factors of a
 * product of low rank (m x rank and rank x n).
 *
 * An input such as head0[128] is m x 128. An output of row_sum is m x 1 in fp32, and one of col_sum 1 x n. */
typedef struct {
  void* stream;    /* a cudaStream_t */
  void* workspace; /* workspace_bytes of device memory, aligned to 256 bytes, for this call alone */
  const void* a;
  const void* b[AUTOGEMM_MAX_B];
  const void* inputs[AUTOGEMM_MAX_INPUTS];
  void* out[AUTOGEMM_MAX_OUTPUTS];
  float scalars[AUTOGEMM_MAX_SCALARS];
  void* more_out[AUTOGEMM_MORE_OUTPUTS];
} autogemm_call;

typedef int (*autogemm_prepare_fn)(autogemm_plan*, const autogemm_call*);
typedef int (*autogemm_run_fn)(const autogemm_plan*, const autogemm_call*);

#ifdef __cplusplus
/* Exports `prepare` and `run` of the namespace `symbol`. */
#define AUTOGEMM_EXPORT(symbol)                                                                              \
  extern "C" __attribute__((visibility("default"))) int symbol##_prepare(autogemm_plan* plan,                \
                                                                         const autogemm_call* call) {        \
    return plan->version == AUTOGEMM_ABI_VERSION ? symbol::prepare(*plan, *call) : AUTOGEMM_WRONG_VERSION;   \
  }                                                                                                          \
  extern "C" __attribute__((visibility("default"))) int symbol##_run(const autogemm_plan* plan,              \
                                                                     const autogemm_call* call) {            \
    return plan->version == AUTOGEMM_ABI_VERSION ? symbol::run(*plan, *call) : AUTOGEMM_WRONG_VERSION;       \
  }
#endif

#endif
