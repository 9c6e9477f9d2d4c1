// Counts arrivals in a word of workspace that nobody has cleared, since that would take a launch.
//
// It counts from a tag that is drawn for each call, and any other value stands for none. Old bytes pass for a count
// with odds of 2^-61. The last to arrive wipes it, since the replays of a graph all have one tag.
#pragma once

#include <time.h>

#include "autogemm/common/ptx.cuh"

namespace autogemm {

constexpr int FAN_IN = 8;  // the most arrivals

struct Counter {
  unsigned long long* word;
  uint64_t tag;

  static uint64_t draw_tag() {
    timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (now.tv_sec * uint64_t{1000000000} + now.tv_nsec) * 0x9E3779B97F4A7C15;
  }

  // Each opens it before it arrives, with what it read there at any time before. Gives how many had arrived by then.
  AUTOGEMM_DEVICE int open(uint64_t seen) const {
    if (seen - tag < FAN_IN) return seen - tag;
    atomicCAS(word, seen, tag);  // fails only if another has opened it meanwhile
    return 0;
  }

  // Gives how many came before. This thread then sees all that they had written or seen.
  AUTOGEMM_DEVICE int arrive() const { return increment_in_order(word) - tag; }

  AUTOGEMM_DEVICE void wipe() const { *word = ~tag; }
};

}  // namespace autogemm
