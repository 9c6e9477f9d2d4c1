// A persistent GEMM. One thread feeds a ring of stages by TMA, and consumer warpgroups empty it by wgmma.
#pragma once

#include "autogemm/common/partial_sums.cuh"
#include "autogemm/hopper/loader.cuh"
#include "autogemm/hopper/main_loop.cuh"

namespace autogemm::hopper {

// The consumers divide each tile's slabs among them.
template <int COUNT>
struct Cooperative {
  static constexpr int CONSUMERS = COUNT, PER_TILE = COUNT;

  struct Shared {
    AUTOGEMM_DEVICE void init() {}
  };

  AUTOGEMM_DEVICE Cooperative(Shared&, int) {}
  AUTOGEMM_DEVICE bool takes_next_tile() { return true; }
  AUTOGEMM_DEVICE void wait_for_turn() const {}
  AUTOGEMM_DEVICE void pass_turn() const {}
};

// Each of two consumers has tiles of its own. Their main loops take turns, so one's epilogue hides under the other's.
struct PingPong {
  static constexpr int CONSUMERS = 2, PER_TILE = 1;

  struct Shared {
    uint64_t turns[CONSUMERS];

    AUTOGEMM_DEVICE void init() {
      for (uint64_t& turn : turns) init_barrier(address_of(&turn), 4);
    }
  };

  Shared& shared;
  int consumer;
  uint32_t tiles = 0;

  AUTOGEMM_DEVICE bool takes_next_tile() { return tiles++ % 2 == consumer; }
  // The very first finds its way clear.
  AUTOGEMM_DEVICE void wait_for_turn() const { wait(address_of(shared.turns + consumer), (tiles / 2 + 1) % 2); }
  AUTOGEMM_DEVICE void pass_turn() const {
    if (lane_index() == 0) arrive(address_of(shared.turns + 1 - consumer));
  }
};

template <class Rows, class Scheduler, class Loader, class Team, class MainLoop, class Epilogue, int CONSUMER_REGISTERS,
          int PRODUCER_REGISTERS>
struct Persistent {
  using Stage = typename Loader::Stage;
  static constexpr int STAGES = Stage::COUNT, CLUSTER = Scheduler::CLUSTER;
  static constexpr int TILE_M = Scheduler::TILE_M, TILE_N = Scheduler::TILE_N;
  static constexpr int PRODUCER_WARP = Team::CONSUMERS * 4, LAST_HELPER = PRODUCER_WARP + Loader::HELPER_WARPS;
  static constexpr int THREADS = (Team::CONSUMERS + 1) * WARPGROUP, BLOCKS_PER_SM = 1;

  Loader loader;
  Shape shape;
  EpilogueArguments<typename Epilogue::Fusion> fusion;
  Rows rows;
  int lookahead;  // in blocks
  Eviction weights;
  Scheduler scheduler;
  PartialSums<typename Epilogue::Accumulators, CLUSTER * Team::PER_TILE, CONSUMER_REGISTERS, MainLoop::PROMOTES>
      partials;
  typename Epilogue::Maps outputs;

  struct Shared {
    Stage stages[STAGES];
    typename Epilogue::template Shared<Team::CONSUMERS> epilogue;
    typename Loader::Shared loader;
    typename Team::Shared team;
  };
  static_assert(sizeof(Shared) <= MOST_SHARED_BYTES);

  AUTOGEMM_DEVICE void run(Shared& shared) const {
    const int warp = warp_index();
    const Work first = set_up(shared, warp);
    if (warp < PRODUCER_WARP) {
      grow_registers<CONSUMER_REGISTERS>();
      wait_for_previous_kernel();
      consume(shared, first, warp);
    } else {
      shrink_registers<PRODUCER_REGISTERS>();
      if (warp == PRODUCER_WARP && elect_one()) produce(shared, first);
      if constexpr (Loader::HELPER_WARPS > 0) {
        if (warp > PRODUCER_WARP && warp <= LAST_HELPER) help(shared, first, warp - PRODUCER_WARP - 1);
      }
    }
  }

  // Everything waits for the first loads, so idle warps set up while the others find their first tile.
  AUTOGEMM_DEVICE Work set_up(Shared& shared, int warp) const {
    if (warp == PRODUCER_WARP + 2 && elect_one()) {
      shared.loader.ring.init(1 + loader.helper_arrivals(shape), Team::PER_TILE * 4 * CLUSTER);
      shared.team.init();
      publish_barriers();
    }
    if (warp == PRODUCER_WARP + 3 && elect_one()) loader.prefetch_maps(), outputs.prefetch(fusion);
    __syncwarp();
    if (CLUSTER > 1) cluster_arrive();
    if (CLUSTER == 1 && warp > LAST_HELPER) pass_threads(0, THREADS);
    const Work first = scheduler.first(shape);
    if (CLUSTER > 1) cluster_wait();
    if (CLUSTER == 1 && warp <= LAST_HELPER) sync_threads(0, THREADS);
    if (Rows::IS_GROUPED) wait_for_previous_kernel();  // it may have written the offsets
    return first;
  }

  AUTOGEMM_DEVICE void produce(Shared& shared, const Work& first) const {
    // Blocks side by side share A, and blocks above each other share B.
    constexpr int CLUSTER_M = Scheduler::CLUSTER_M, COLUMN = (1 << CLUSTER_M) - 1, ROW = ((1 << CLUSTER) - 1) / COLUMN;
    const int rank = blockIdx.x % CLUSTER, down = rank % CLUSTER_M, across = rank / CLUSTER_M;
    const Share share_a{across, uint16_t(ROW << down)}, share_b{down, uint16_t(COLUMN << across * CLUSTER_M)};

    auto ring = Stage::Ring::of_thread(shared.loader.ring);
    scheduler.for_each(*this, first, [&](const Work& work) {
      const auto from = loader.sources(work, share_a, share_b);
      // Where the ring is too short to cover device memory's latency, the clusters that all want a block
      // take turns to ask L2 for it early.
      const int k_ahead = work.steps.first * Stage::BLOCKS + lookahead;
      const int k_end = (work.steps.first + work.steps.count) * Stage::BLOCKS;
      int next_a = k_ahead + ceil_div(work.col - across * TILE_N, Scheduler::SPAN_N);
      int next_b = k_ahead + ceil_div(work.row - down * TILE_M, Scheduler::SPAN_M);
      wait_for_previous_kernel();
#pragma unroll 1
      for (int step = work.steps.first; step < work.steps.first + work.steps.count; ++step, ring.advance()) {
        ring.wait_until_empty();
        arrive_expecting(ring.full(), loader.stage_bytes(step));
        loader.load_b(from, shared.stages[ring.stage], step, ring.full(), weights);
        loader.load_a(from, shared.stages[ring.stage], shared.loader, ring, step);
        if (!Rows::IS_GROUPED && lookahead) {
          const int horizon = min((step + 1) * Stage::BLOCKS + lookahead, k_end);
          for (; next_a < horizon; next_a += scheduler.across) Stage::A::prefetch(from.a, next_a, share_a);
          for (; next_b < horizon; next_b += scheduler.down) {
            Stage::B::prefetch(from.b, next_b, share_b);
            if (Stage::PRODUCTS == 2) Stage::B::prefetch(from.up, next_b, share_b);
          }
        }
      }
    });
    let_next_kernel_start();
    // Peers release this block's stages too, so it stays until they have done so for the last time.
#pragma unroll 1
    for (int stage = 0; CLUSTER > 1 && stage < STAGES; ++stage, ring.advance()) ring.wait_until_empty();
  }

  AUTOGEMM_DEVICE void help(Shared& shared, const Work& first, int helper) const {
    auto ring = Stage::Ring::of_warp(shared.loader.ring);
    wait_for_previous_kernel();
    scheduler.for_each(*this, first, [&](const Work& work) {
      loader.help(*this, shared.stages, shared.loader, ring, work, helper);
    });
  }

  AUTOGEMM_DEVICE void consume(Shared& shared, const Work& first, int warp) const {
    constexpr bool MAY_SIT_OUT = Team::PER_TILE > 1 && !Stage::IS_SWAPPED && !Loader::SYNCS_CONSUMERS;
    const Seat seat{warp, warp / 4 % Team::PER_TILE * Epilogue::SLABS};
    Operands<Stage> operands(shared.stages, shared.loader.ring, seat.slab);
    Epilogue epilogue(fusion, shape, outputs, shared.epilogue, seat);
    Team team{shared.team, warp / 4};
    MainLoop::start();

    scheduler.for_each(*this, first, [&](const Work& work) {
      if (!team.takes_next_tile()) return operands.ring.skip(work.steps.count);
      if (MAY_SIT_OUT && work.row + seat.slab * MMA_ROWS >= work.row_end) return operands.sit_out(work.steps.count);
      epilogue.begin(work, rows, scheduler.col_end(work, shape));
      typename Epilogue::Accumulators acc = {};
      team.wait_for_turn();
      auto reader = loader.reader(*this, shared.loader, work, seat);
      MainLoop::run(operands, acc, work, reader, [&] { team.pass_turn(); });
      if constexpr (Scheduler::SPLITS_K) {
        if (scheduler.is_shared(work) && !add_up(acc, work, seat)) return epilogue.abandon();
      }
      epilogue.finish(acc);
    });
    epilogue.drain();
  }

  // Whether this warpgroup is the one to finish its part of a tile whose K is split.
  AUTOGEMM_DEVICE bool add_up(typename Epilogue::Accumulators& acc, const Work& work, Seat seat) const {
    const int member = blockIdx.x % CLUSTER * Team::PER_TILE + seat.warp / 4 % Team::PER_TILE;
    const int left = Stage::IS_SWAPPED ? scheduler.col_end(work, shape) - work.col : work.row_end - work.row;
    const int slabs = (left - seat.first_row + MMA_ROWS - 1) / MMA_ROWS;
    const int parts = Stage::IS_SWAPPED ? Stage::PRODUCTS * slabs : slabs;
    return partials.add_up(acc, scheduler.pieces_of(work), member, 1 + seat.warp / 4, parts);
  }

  static int cluster_size(const Shape&) { return CLUSTER; }

  template <class Gemm>
  static void launch(Host& host, void (*kernel)(Gemm)) {
    Gemm gemm;
    Scheduler& scheduler = gemm.scheduler;
    const Shape& shape = host.shape;
    const int slots = host.plan.blocks / CLUSTER, clusters = scheduler.describe(host, slots);
    if (!host.require(Scheduler::SPLITS_K || host.plan.splits == 1)) return;

    // Over many waves the zeros past an edge save power, and are worth their time while the MMAs hide it.
    const auto stalls = [&](int rows_past_edge) {
      constexpr int MMA_CYCLES = TILE_M * TILE_N * Stage::PRODUCTS / 32, ROWS = TILE_M + TILE_N * Stage::PRODUCTS;
      return scheduler.units <= slots || 3 * (ROWS + 5 * rows_past_edge) > 2 * MMA_CYCLES;
    };
    const int below = scheduler.down * Scheduler::SPAN_M - shape.m;
    const int beside = scheduler.across * Scheduler::SPAN_N - shape.n;
    if (Epilogue::MAY_MOVE_ROWS && !Scheduler::GROUPS_ROWS && stalls(below)) Loader::keep_rows_inside(host);
    if (Epilogue::MAY_MOVE_COLUMNS && stalls(beside * Stage::PRODUCTS)) Loader::keep_columns_inside(host);

    host.describe(gemm);
    gemm.lookahead = host.plan.prefetch ? STAGES * Stage::BLOCKS : 0;
    // Few rows read each weight once, or twice at the same time.
    const bool streams = Scheduler::GROUPS_ROWS ? shape.m / shape.batch <= MMA_ROWS
                                                : shape.m <= 4 * MMA_ROWS && scheduler.down <= 2;
    gemm.weights = streams ? Eviction::first : Eviction::normal;
    gemm.outputs.describe(host, gemm.fusion);
    if constexpr (Scheduler::SPLITS_K) gemm.partials.describe(host, scheduler.sum_slots());
    host.launch(kernel, clusters * CLUSTER, THREADS, sizeof(Shared), CLUSTER, gemm);
    gemm.outputs.complete(host);
  }
};

}  // namespace autogemm::hopper
