// Compiles the scheduler and the partial sums for the CPU, where one thread plays each block in turn.
#include "autogemm/common/ptx.cuh"
#include "autogemm/math.cuh"

#undef AUTOGEMM_DEVICE
#define AUTOGEMM_DEVICE __host__ __device__
#include "autogemm/common/arguments.cuh"
#undef AUTOGEMM_DEVICE
#define AUTOGEMM_DEVICE __device__
#include "autogemm/common/host.cuh"

static dim3 block, grid;

#undef AUTOGEMM_DEVICE
#define AUTOGEMM_DEVICE
#define blockIdx block
#define gridDim grid
#define threadIdx dim3(0)
#define lane_index() 0
#define __shfl_xor_sync(lanes, value, distance) (value)
#define pin(acc) void()
#define sync_threads(barrier, threads)
#define sync_threads_or(barrier, threads, condition) (condition)
#define load_acquiring(word) (*(word))
#define increment_in_order(word) (*(word))++
#define atomicCAS(word, seen, value) __sync_val_compare_and_swap(word, seen, value)
#include "autogemm/common/split_k_scheduler.cuh"

#define EXPORT extern "C" __attribute__((visibility("default")))

using namespace autogemm;

// Reports each piece of 16 x 24 x 4 tiles, in clusters of 2 x 1. Gives the slots for sums, or -1 if it declines.
EXPORT int walk(const autogemm_plan* plan, void (*report)(const int*)) {
  const autogemm_call call{};
  Host host(*plan, call, /*is_rehearsal=*/true, /*is_transposed=*/false);
  SplitKScheduler<TileScheduler<16, 24, 4, 2, 1>> scheduler;
  grid.x = 2 * scheduler.describe(host, plan->blocks / 2);
  struct {
    Shape shape;
  } gemm{host.shape};
  if (plan->m >= 16) gemm.shape.last_row = plan->m - 16;
  if (plan->n >= 24) gemm.shape.last_col = plan->n - 24;
  for (block.x = 0; block.x < grid.x; ++block.x) {
    scheduler.for_each(gemm, scheduler.first(gemm.shape), [&](const Work& work) {
      const Pieces pieces = scheduler.is_shared(work) ? scheduler.pieces_of(work) : Pieces{-1, 1, 0};
      const int fields[] = {int(block.x), work.tile, work.batch, work.row, work.row_end, work.col,
                            scheduler.col_end(work, gemm.shape), work.steps.first, work.steps.count,
                            pieces.first_slot, pieces.count, pieces.own};
      report(fields);
    });
  }
  return host.status ? -1 : scheduler.sum_slots();
}

static PartialSums<float[1][4], /*MEMBERS=*/1, /*REGISTERS=*/232, /*IS_CROSSED=*/true> partials;

EXPORT void begin_call(void* workspace, int slots) {
  const autogemm_plan plan{};
  const autogemm_call call{nullptr, workspace};
  Host host(plan, call, /*is_rehearsal=*/true, /*is_transposed=*/false);
  partials.describe(host, slots);
}

EXPORT int add_up(float (*acc)[1][4], int count, int own, int is_staggered) {
  return partials.add_up(*acc, {0, count, own, bool(is_staggered)}, 0, 0, 1);
}
