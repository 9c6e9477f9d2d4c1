// Adds a product of low rank, such as a LoRA adapter's, as further steps along K. The consumers cannot tell.
#pragma once

#include "autogemm/hopper/loader.cuh"

namespace autogemm::hopper {

// The two factors are the inputs from SLOT on. TMA fills the rest of their last stage with zeros.
template <class Tma, int RANK, int SLOT>
struct LowRankLoader : Tma {
  using Stage = typename Tma::Stage;
  static constexpr int EXTRA_STEPS = ceil_div(RANK, Stage::DEPTH);

  Tma factors;
  int own_steps;

  struct Sources : Tma::Sources {
    typename Tma::Sources factors;
  };

  AUTOGEMM_DEVICE Sources sources(const Work& work, Share share_a, Share share_b) const {
    return {Tma::sources(work, share_a, share_b), factors.sources(work, share_a, share_b)};
  }

  AUTOGEMM_DEVICE void prefetch_maps() const { Tma::prefetch_maps(), factors.prefetch_maps(); }

  template <class AnyShared>
  AUTOGEMM_DEVICE void load_a(const Sources& from, Stage& to, AnyShared& shared, typename Stage::Ring ring,
                              int step) const {
    if (step < own_steps) return Tma::load_a(from, to, shared, ring, step);
    factors.load_a(from.factors, to, shared, ring, step - own_steps);
  }

  AUTOGEMM_DEVICE void load_b(const Sources& from, Stage& to, int step, uint32_t barrier, Eviction eviction) const {
    if (step < own_steps) return Tma::load_b(from, to, step, barrier, eviction);
    factors.load_b(from.factors, to, step - own_steps, barrier, Eviction::normal);
  }

  void describe(Host& host) {
    Tma::describe(host);
    factors.describe(host, host.input(SLOT), host.input(SLOT + 1), RANK);
    own_steps = ceil_div(host.shape.k, Stage::DEPTH);
  }
};

}  // namespace autogemm::hopper
