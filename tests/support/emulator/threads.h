// CUDA's threads, as fibers. One cluster runs at a time, and each of its threads runs until it has to wait.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <vector>

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr int SHARED_BYTES = 1 << 18, STACK_BYTES = 1 << 16, MOST_BLOCKS = 8, DEADLOCK = 702, OUTLASTED = 719;

alignas(1024) inline uint8_t shared[MOST_BLOCKS * SHARED_BYTES];  // an address counts from the cluster's first block

struct Thread {
  jmp_buf paused;
  int rank, index;
  bool is_done;
  unsigned cluster_round;
};

inline Thread* self;
inline jmp_buf scheduler;
inline bool has_moved;
inline std::function<void()> kernel;
inline std::multimap<uint32_t, std::function<void()>> loads;  // in flight, by their barriers

template <class F>
void wait_until(F holds) {
  while (!holds()) {
    if (!_setjmp(self->paused)) _longjmp(scheduler, 1);
  }
  has_moved = true;
}

// Those who meet there each bring a word, and can read all of them until the next meeting but one.
struct Barrier {
  unsigned arrived, round;
  uint32_t words[2][32], any[2];

  unsigned arrive(unsigned threads, uint32_t word = 0) {
    const unsigned own = round;
    words[own % 2][threadIdx.x % 32] = word, any[own % 2] = (arrived ? any[own % 2] : 0) | word;
    if (++arrived == threads) arrived = 0, ++round;
    return has_moved = true, own;
  }
  unsigned sync(unsigned threads, uint32_t word = 0) {
    const unsigned own = arrive(threads, word);
    wait_until([&] { return round != own; });
    return own % 2;
  }
};

inline struct {
  Barrier whole, named[MOST_BLOCKS][16], warps[MOST_BLOCKS][32];
  unsigned threads;
} cluster;

inline const uint32_t* of_all_lanes(uint32_t word) {
  Barrier& warp = cluster.warps[self->rank][threadIdx.x / 32];
  return warp.words[warp.sync(32, word)];
}

inline void run_thread() {
  if (!_setjmp(self->paused)) _longjmp(scheduler, 1);
  kernel();
  self->is_done = has_moved = true;
  _longjmp(scheduler, 1);
}

inline void start(Thread& thread, char* stack) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stack, 0, STACK_BYTES};
  makecontext(&context, run_thread, 0);
  self = &thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

inline void resume(Thread& thread) {
  self = &thread;
  if (!_setjmp(scheduler)) _longjmp(thread.paused, 1);
}

inline int launch(dim3 grid, dim3 block, int blocks, std::function<void()> body) {
  gridDim = grid, blockDim = block, kernel = body;
  std::vector<Thread> threads(blocks * block.x);
  const std::unique_ptr<char[]> stacks(new char[threads.size() * STACK_BYTES]);
  for (unsigned first = 0; first < grid.x * grid.y; first += blocks) {
    cluster = {}, cluster.threads = threads.size();
    memset(shared, 0xFF, blocks * SHARED_BYTES);  // NaN, so that a sum over stale bytes shows
    for (unsigned i = 0; i < threads.size(); ++i) {
      threads[i] = {{}, int(i / block.x), int(i % block.x)};
      start(threads[i], &stacks[size_t{i} * STACK_BYTES]);
    }
    for (bool is_running = true; is_running;) {
      is_running = has_moved = false;
      for (Thread& thread : threads) {
        if (thread.is_done) continue;
        threadIdx = dim3(thread.index, 0, 0), blockIdx = dim3((first + thread.rank) % grid.x, first / grid.x, 0);
        resume(thread), is_running = true;
      }
      if (is_running && !has_moved) return loads.clear(), DEADLOCK;
    }
    if (!loads.empty()) return loads.clear(), OUTLASTED;
  }
  return 0;
}

}  // namespace emulator
