// A GEMM for small M, where the weights stream through once. They take wgmma's 64-row side, so that few rows of A
// waste nothing. A cluster splits K.
//
// A tile's columns need not fill the MMAs: they then read on into other bytes, for rows that nobody looks at.
// That lets N be cut into as many tiles as there are SMs.
#pragma once

#include "autogemm/hopper/loader.cuh"
#include "autogemm/hopper/main_loop.cuh"

namespace autogemm::hopper {

// RESIDENTS blocks share an SM.
template <class Rows, class Scheduler, class Loader, class MainLoop, class Epilogue, int RESIDENTS>
struct Skinny {
  using Stage = typename Loader::Stage;
  static constexpr int STAGES = Stage::COUNT, PRODUCER_WARP = Epilogue::WARPS;
  static constexpr int THREADS = (PRODUCER_WARP + 1 + Loader::HELPER_WARPS) * WARP, BLOCKS_PER_SM = RESIDENTS;

  Loader loader;
  Shape shape;
  EpilogueArguments<typename Epilogue::Fusion> fusion;
  Rows rows;
  Scheduler scheduler;
  bool is_b_steady;  // no kernel in flight writes it

  struct Shared {
    Stage stages[STAGES];
    typename Epilogue::Shared gathered;
    typename Loader::Shared loader;
    uint64_t arrived, released;  // the peers' sums; and this kernel, by the end of the one before
  };
  static_assert(sizeof(Shared) <= (MOST_SHARED_BYTES + 1024) / RESIDENTS - 1024);
  static constexpr int OVERRUN = (PRODUCER_WARP * WARP_ROWS - Stage::B::rows) * K_BLOCK_BYTES;
  static_assert(sizeof(Shared::gathered) + Stage::A::BYTES >= OVERRUN, "the MMAs must stay within shared memory");

  AUTOGEMM_DEVICE void run(Shared& shared) const {
    const int warp = warp_index(), splits = shape.splits;
    if (Rows::IS_GROUPED && warp == PRODUCER_WARP && elect_one()) loader.prefetch_maps();
    const Work work = scheduler.own_work(shape, rows);
    if (Rows::IS_GROUPED && work.row >= work.row_end) return;  // as do its peers

    // Everything waits for the first loads, so the producer sets up the ring itself and waits for nobody.
    if (warp == PRODUCER_WARP) {
      if (elect_one()) {
        if (!Rows::IS_GROUPED) loader.prefetch_maps();
        init_barrier(address_of(&shared.released), 1);
        shared.loader.ring.init(1 + loader.helper_arrivals(shape), PRODUCER_WARP);
        publish_barriers();
      }
      __syncwarp();
      pass_threads(0, THREADS);
    } else {
      if (warp == 0 && splits > 1 && elect_one()) Epilogue::expect_partials(address_of(&shared.arrived), splits);
      __syncwarp();
      sync_threads(0, THREADS);
    }
    if (splits > 1) cluster_arrive();

    if (warp < PRODUCER_WARP) return consume(shared, work, warp);
    if (warp == PRODUCER_WARP && elect_one()) produce(shared, work);
    if constexpr (Loader::HELPER_WARPS > 0) {
      if (warp == PRODUCER_WARP + 1) help(shared, work);
    }
    __syncwarp();
    if (splits > 1) cluster_wait();
  }

  AUTOGEMM_DEVICE void produce(Shared& shared, const Work& work) const {
    const auto from = loader.sources(work);
    const Eviction weights = scheduler.down == 1 ? Eviction::first : Eviction::normal;  // each is then read only once
    auto ring = Stage::Ring::of_thread(shared.loader.ring);
    const auto load_b = [&](int step, int stage) {
      const uint32_t full = ring.barriers + 8 * stage;
      arrive_expecting(full, loader.stage_bytes(work.steps.first + step));
      loader.load_b(from, shared.stages[stage], work.steps.first + step, full, weights);
    };

    // Steady weights load while the kernel before still runs. A will queue behind them, so they are asked for
    // no faster than they come.
    constexpr uint32_t CYCLES_PER_STAGE = Stage::BLOCKS * Stage::B_BYTES / 48;
    const auto is_released = [&] { return has_passed(address_of(&shared.released), 0); };
    int ahead = 0;
#pragma unroll 1
    for (; is_b_steady && ahead < min(STAGES, work.steps.count) && !is_released(); ++ahead) {
      load_b(ahead, ahead);
      for (const uint32_t start = clock(); uint32_t(clock()) - start < CYCLES_PER_STAGE && !is_released();) {}
    }
    wait_for_previous_kernel();
#pragma unroll 1
    for (int step = 0; step < work.steps.count; ++step, ring.advance()) {
      if (step >= STAGES) ring.wait_until_empty();
      if (step >= ahead) load_b(step, ring.stage);
      loader.load_a(from, shared.stages[ring.stage], shared.loader, ring, work.steps.first + step);
    }
    if (RESIDENTS > 1) let_next_kernel_start();  // any sooner, its blocks could take the places of this kernel's
  }

  AUTOGEMM_DEVICE void help(Shared& shared, const Work& work) const {
    auto ring = Stage::Ring::of_warp(shared.loader.ring);
    wait_for_previous_kernel();
    loader.help(*this, shared.stages, shared.loader, ring, work, 0);
  }

  AUTOGEMM_DEVICE void consume(Shared& shared, const Work& work, int warp) const {
    wait_for_previous_kernel();
    if (threadIdx.x == 0) arrive(address_of(&shared.released));
    if (RESIDENTS == 1) let_next_kernel_start();

    const Epilogue epilogue(*this, work, warp);
    Operands<Stage> operands(shared.stages, shared.loader.ring, warp / 4);
    typename Epilogue::Accumulators acc = {};
    auto reader = loader.reader(*this, shared.loader, work, {warp, warp / 4});
    // Every peer has set up its barrier. racecheck would hang on a wait before the loop: it holds each thread until all
    // wait, and the producer comes to that only once the ring has turned.
    MainLoop::run(operands, acc, work, reader, [&] {
      if (shape.splits > 1) cluster_wait();
    });
    epilogue.finish(*this, work, acc, shared.gathered, shared.arrived);
  }

  static int cluster_size(const Shape& shape) { return shape.splits; }

  template <class Gemm>
  static void launch(Host& host, void (*kernel)(Gemm)) {
    Gemm gemm;
    const dim3 grid = gemm.scheduler.describe(host);
    if (host.status != AUTOGEMM_OK) return;
    if (!Rows::IS_GROUPED) Loader::keep_rows_inside(host);
    Loader::keep_columns_inside(host);
    host.describe(gemm);
    gemm.is_b_steady = host.plan.overlap == AUTOGEMM_LOADS_EARLY && host.reads_b_in_place();
    host.launch(kernel, grid, THREADS, sizeof(Shared), host.shape.splits, gemm);
  }
};

}  // namespace autogemm::hopper
