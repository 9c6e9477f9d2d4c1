// RMSNorm or LayerNorm of A's rows, by the consumers of a kernel that has few of them.
//
// Each block measures whole rows, and then rewrites each stage in place. So A is rounded just where a kernel of
// the norm's own would round it, and a large value cannot overflow on the way.
#pragma once

#include "autogemm/hopper/host.cuh"

namespace autogemm::hopper {

// All in vectors of 16 bytes. LayerNorm has a bias.
template <bool IS_LAYER>
struct NormArguments {
  const uint4 *a, *factors[1 + IS_LAYER];
  int64_t a_pitch;
  int length;

  template <class T>
  static NormArguments of(Host& host, int first_input) {
    const Matrix a = host.aligned_a<T>(host.shape.m);
    NormArguments args{static_cast<uint4*>(a.data), {}, a.pitch / 8, host.shape.k / 8};
    for (int i = 0; i <= IS_LAYER; ++i) {
      const View factors = host.input(first_input + i);
      host.require(host.shape.k % 8 == 0 && factors.stride.col == 1 && uintptr_t(factors.data) % 16 == 0);
      args.factors[i] = static_cast<uint4*>(factors.data);
    }
    return args;
  }
};

template <class Stage, bool IS_LAYER, int THREADS>
class Norm {
  using A = typename Stage::A;
  using T = typename A::Element;
  static constexpr int VECTORS = Stage::DEPTH / 8, BARRIER = 2;  // of one row of a stage
  static_assert(THREADS % VECTORS == 0);

 public:
  struct Moments {
    float mean, inverse_deviation;
  };

  using Factors = uint4[1 + IS_LAYER][VECTORS];  // of one stage

  template <int STAGES>
  struct Shared {
    Factors factors[STAGES];
    Moments moments[A::rows];
  };

  // These two are the producer's. A consumer's own load would queue behind all the weights in flight.
  AUTOGEMM_DEVICE static int factor_bytes(const NormArguments<IS_LAYER>& args, int step) {
    return (1 + IS_LAYER) * 16 * min(VECTORS, args.length - step * VECTORS);
  }
  AUTOGEMM_DEVICE static void load_factors(const NormArguments<IS_LAYER>& args, Factors& to, int step,
                                           uint32_t barrier) {
    const int bytes = factor_bytes(args, step) / (1 + IS_LAYER);
    for (int i = 0; i <= IS_LAYER; ++i) {
      bulk_load(address_of(to[i]), args.factors[i] + step * VECTORS, bytes, barrier);
    }
  }

  AUTOGEMM_DEVICE Norm(const NormArguments<IS_LAYER>& args, float eps, Moments (&moments)[A::rows], const Work& work)
      : args_(args), moments_(moments), rows_(min(A::rows, work.row_end - work.row)),
        next_(work.steps.first * VECTORS + threadIdx.x % VECTORS) {
#pragma unroll 1
    for (int row = threadIdx.x / WARP; row < rows_; row += THREADS / WARP) {
      const uint4* line = args.a + (work.row + row) * args.a_pitch;
      const float mean = IS_LAYER ? average(line, [](float x) { return x; }) : 0;
      const float variance = average(line, [&](float x) { return (x - mean) * (x - mean); });
      if (lane_index() == 0) moments[row] = {mean, rsqrtf(variance + eps)};
    }
    sync_threads(BARRIER, THREADS);
  }

  AUTOGEMM_DEVICE void apply(Stage& stage, const Factors& factors) {
    const int vector = threadIdx.x % VECTORS, rows = next_ < args_.length ? rows_ : 0;  // past K, zeros stay
    const Values<8> weights = widened(factors[0][vector]), biases = widened(factors[IS_LAYER][vector]);
    uint8_t* tile = stage.blocks[vector / (8 * A::spans)] + Stage::A_OFFSET;
    next_ += VECTORS;
#pragma unroll 2
    for (int row = threadIdx.x / VECTORS; row < rows; row += THREADS / VECTORS) {
      uint4& place = *reinterpret_cast<uint4*>(tile + A::offset(row, vector % (8 * A::spans)));
      const Values<8> x = widened(place);
      const Moments of_row = moments_[row];
      const auto at = [&](int i) {
        const float scaled = (IS_LAYER ? x.at[i] - of_row.mean : x.at[i]) * of_row.inverse_deviation * weights.at[i];
        return IS_LAYER ? scaled + biases.at[i] : scaled;
      };
      const auto pair = [&](int i) { return pack(T{}, at(i), at(i + 1)); };
      place = {pair(0), pair(2), pair(4), pair(6)};
    }
    publish_writes();
    sync_threads(BARRIER, THREADS);
  }

 private:
  AUTOGEMM_DEVICE static Values<8> widened(uint4 bits) {
    const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
    Values<8> values;
#pragma unroll
    for (int i = 0; i < 8; ++i) values.at[i] = from_bits<T>(words[i / 2] >> i % 2 * 16);
    return values;
  }

  // By one warp, with all of a usual row's loads in flight at once.
  template <class F>
  AUTOGEMM_DEVICE float average(const uint4* line, F term) const {
    constexpr int AT_ONCE = 16;
    float sums[8] = {};
#pragma unroll 1
    for (int first = lane_index(); first < args_.length; first += AT_ONCE * WARP) {
      uint4 loaded[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) loaded[i] = line[min(first + i * WARP, args_.length - 1)];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        const Values<8> x = widened(loaded[i]);
#pragma unroll
        for (int j = 0; j < 8; ++j) sums[j] += first + i * WARP < args_.length ? term(x.at[j]) : 0;
      }
    }
    float sum = ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    return op::div(sum, 8.f * args_.length);
  }

  const NormArguments<IS_LAYER>& args_;
  const Moments* moments_;
  int rows_, next_;
};

}  // namespace autogemm::hopper
