// Adds up the pieces of a tile whose K is split, inside the kernel. Each warpgroup leaves its sums in the workspace
// and counts itself in. The last to arrive adds them in a fixed order, so the bits repeat. None waits for another,
// so none can deadlock on a GPU that another stream is using. More than FAN_IN pieces are added in a tree, lest one SM
// read them all.
#pragma once

#include "autogemm/common/counter.cuh"
#include "autogemm/common/host.cuh"
#include "autogemm/common/reduction.cuh"

namespace autogemm {

// Of one tile. They have consecutive slots in the workspace.
struct Pieces {
  int first_slot, count, own;
  bool is_staggered;  // some are done long before the others
};

// A slot holds the sums of MEMBERS warpgroups, as threads hold them: [member][part][patch][thread]. A wide store fixes
// which of the two banks of registers a sum lies in. IS_CROSSED puts each opposite the partial sum that a promoting
// loop adds to it.
template <class Accumulators, int MEMBERS, int REGISTERS, bool IS_CROSSED>
class PartialSums {
  using Acc = std::remove_all_extents_t<Accumulators>;
  using Sums = Quad<Acc>;
  static constexpr int PARTS = std::extent_v<Accumulators, 0>, PATCHES = std::extent_v<Accumulators, 1> / 4;
  static constexpr int QUADS = PARTS * PATCHES, ROOM = REGISTERS / 4 - QUADS - 7;  // of a thread, and for its loads
  static constexpr int BATCH = ceil_div(QUADS, ceil_div(QUADS, ROOM));

 public:
  void describe(Host& host, int64_t slots) {
    if (slots == 0) return;
    counters_ = static_cast<unsigned long long*>(host.take_workspace(slots * MEMBERS * sizeof(*counters_)));
    sums_ = static_cast<Sums*>(host.take_workspace(slots * MEMBERS * QUADS * WARPGROUP * sizeof(Sums)));
    tag_ = Counter::draw_tag();
  }

  // Whether this warpgroup came last, and `acc` now holds the sums over all of K. It has `barrier` to itself.
  // Only a warp's first `parts` matter.
  AUTOGEMM_DEVICE bool add_up(Accumulators& acc, Pieces pieces, int member, int barrier, int parts) const {
    const int thread = threadIdx.x % WARPGROUP;
    const bool is_leader = thread == 0;
    const auto leader_finds = [&](auto ask) { return sync_threads_or(barrier, WARPGROUP, is_leader && ask()); };
#pragma unroll 1
    for (int level = 0; (pieces.count - 1) >> level; level += LEVEL_BITS) {
      // Siblings lie 2^level slots apart, and their counter is the second's.
      const int own = (pieces.own >> level) % FAN_IN, first = (pieces.own >> level) - own;
      const int others = min(((pieces.count - 1) >> level) - first, FAN_IN - 1);
      if (others == 0) continue;
      pin(acc);
      const auto place = [&](int sibling) {
        return int64_t{pieces.first_slot + ((first + sibling) << level)} * MEMBERS + member;
      };
      const auto sums_of = [&](int sibling) { return sums_ + place(sibling) * QUADS * WARPGROUP + thread; };
      const Counter counter{counters_ + place(1), tag_};

      // The first two may start from their own sums, since a + b is b + a. One that is late need not even store them.
      const bool keeps = own < 2, is_late = is_leader && counter.open(load_acquiring(counter.word)) == others;
      if (!(keeps && pieces.is_staggered && leader_finds([&] { return is_late; }))) {
        store(acc, sums_of(own), parts);
        sync_threads(barrier, WARPGROUP);
        if (!leader_finds([&] { return counter.arrive() == others; })) return false;
      }
      if (is_leader) counter.wipe();
      pin(acc);
      if (!keeps) clear(acc);
      pin(acc);
#pragma unroll 1
      for (int i = keeps; i <= others; ++i) add(acc, sums_of(keeps && i == 1 ? 1 - own : i), parts);
    }
    return true;
  }

 private:
  static constexpr int LEVEL_BITS = 3;
  static_assert(1 << LEVEL_BITS == FAN_IN);

  // ptxas would start all loads at once, and spill. The branch holds it to a batch.
  template <class F>
  AUTOGEMM_DEVICE static void for_each_quad(int parts, F visit) {
    int needed = parts * PATCHES;
    pin(needed);
#pragma unroll
    for (int quad = 0; quad < QUADS; ++quad) {
      if (quad % BATCH == 0 && quad >= needed) return;
      visit(quad / PATCHES, quad % PATCHES, quad * WARPGROUP);
    }
  }

  AUTOGEMM_DEVICE static void store(const Accumulators& acc, Sums* to, int parts) {
    for_each_quad(parts, [&](int part, int patch, int offset) {
      to[offset] = IS_CROSSED ? Sums::of(acc[part], patch).crossed() : Sums::of(acc[part], patch);
    });
  }

  AUTOGEMM_DEVICE static void add(Accumulators& acc, const Sums* from, int parts) {
    for_each_quad(parts, [&](int part, int patch, int offset) {
      const Sums sums = from[offset];
#pragma unroll
      for (int i = 0; i < 4; ++i) acc[part][4 * patch + i] += sums.at[i ^ IS_CROSSED];
    });
  }

  // Of the two zeros, only this one leaves the bits of whatever is added to it.
  AUTOGEMM_DEVICE static void clear(Accumulators& acc) {
#pragma unroll
    for (int i = 0; i < 4 * QUADS; ++i) acc[i / (4 * PATCHES)][i % (4 * PATCHES)] = Acc(-0.f);
  }

  unsigned long long* counters_;
  Sums* sums_;
  uint64_t tag_;
};

}  // namespace autogemm
