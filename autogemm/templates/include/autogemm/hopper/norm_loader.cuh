// RMSNorm or LayerNorm of A's rows, by the consumers of a kernel that has few of them.
//
// Each block measures whole rows, and then rewrites each stage in place. So A is rounded just where a kernel of
// the norm's own would round it, and a large value cannot overflow on the way.
#pragma once

#include "autogemm/hopper/loader.cuh"

namespace autogemm::hopper {

// THREADS are the consumers'. The norm's weight is the call's input SLOT, and LayerNorm's bias the next.
// `Epsilon::VALUE` is added to the variance.
template <class Tma, bool IS_LAYER, class Epsilon, int SLOT, int THREADS>
struct NormLoader : Tma {
  using Stage = typename Tma::Stage;
  using A = typename Stage::A;
  using T = typename A::Element;
  static constexpr int VECTORS = Stage::DEPTH / 8, BARRIER = 2;  // of one row of a stage
  static_assert(THREADS % VECTORS == 0);

  // All in vectors of 16 bytes.
  const uint4 *lines, *factors[1 + IS_LAYER];
  int64_t pitch;
  int length;

  struct Moments {
    float mean, inverse_deviation;
  };

  struct Shared {
    uint4 factors[Stage::COUNT][1 + IS_LAYER][VECTORS];
    Moments moments[A::rows];
    Barriers<Stage::COUNT> ring;
  };

  void describe(Host& host) {
    Tma::describe(host);
    const Matrix a = host.aligned_a<T>(host.shape.m);
    lines = static_cast<uint4*>(a.data), pitch = a.pitch / 8, length = host.shape.k / 8;
    for (int i = 0; i <= IS_LAYER; ++i) {
      const View given = host.input(SLOT + i);
      host.require(host.shape.k % 8 == 0 && given.stride.col == 1 && uintptr_t(given.data) % 16 == 0);
      factors[i] = static_cast<uint4*>(given.data);
    }
  }

  AUTOGEMM_DEVICE int stage_bytes(int step) const { return Tma::stage_bytes(step) + (1 + IS_LAYER) * bytes_of(step); }

  // The producer loads the factors too. A consumer's own load would queue behind all the weights in flight.
  AUTOGEMM_DEVICE void load_a(const typename Tma::Sources& from, Stage& to, Shared& shared, typename Stage::Ring ring,
                              int step) const {
    Tma::load_a(from, to, shared, ring, step);
    for (int i = 0; i <= IS_LAYER; ++i) {
      bulk_load(address_of(shared.factors[ring.stage][i]), factors[i] + step * VECTORS, bytes_of(step), ring.full());
    }
  }

  struct Reader : Tma::Reader {
    const Shared& shared;
    int length, rows, next;

    AUTOGEMM_DEVICE void prepare(Stage& stage, int index, int) {
      const auto& factors = shared.factors[index];
      const int vector = threadIdx.x % VECTORS, end = next < length ? rows : 0;  // past K, zeros stay
      const Values<8> weights = widened(factors[0][vector]), biases = widened(factors[IS_LAYER][vector]);
      uint8_t* tile = stage.blocks[vector / (8 * A::spans)] + Stage::A_OFFSET;
      next += VECTORS;
#pragma unroll 2
      for (int row = threadIdx.x / VECTORS; row < end; row += THREADS / VECTORS) {
        uint4& place = *reinterpret_cast<uint4*>(tile + A::offset(row, vector % (8 * A::spans)));
        const Values<8> x = widened(place);
        const Moments of_row = shared.moments[row];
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
  };

  // Measures the tile's rows.
  template <class Gemm>
  AUTOGEMM_DEVICE Reader reader(const Gemm&, Shared& shared, const Work& work, Seat) const {
    const int rows = min(A::rows, work.row_end - work.row), next = work.steps.first * VECTORS + threadIdx.x % VECTORS;
#pragma unroll 1
    for (int row = threadIdx.x / WARP; row < rows; row += THREADS / WARP) {
      const uint4* line = lines + (work.row + row) * pitch;
      const float mean = IS_LAYER ? average(line, [](float x) { return x; }) : 0;
      const float variance = average(line, [&](float x) { return (x - mean) * (x - mean); });
      if (lane_index() == 0) shared.moments[row] = {mean, rsqrtf(variance + Epsilon::VALUE)};
    }
    sync_threads(BARRIER, THREADS);
    return {{}, shared, length, rows, next};
  }

 private:
  // Of a stage's weights, or of its biases.
  AUTOGEMM_DEVICE int bytes_of(int step) const { return 16 * min(VECTORS, length - step * VECTORS); }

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
    for (int first = lane_index(); first < length; first += AT_ONCE * WARP) {
      uint4 loaded[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) loaded[i] = line[min(first + i * WARP, length - 1)];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        const Values<8> x = widened(loaded[i]);
#pragma unroll
        for (int j = 0; j < 8; ++j) sums[j] += first + i * WARP < length ? term(x.at[j]) : 0;
      }
    }
    float sum = ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    return op::div(sum, 8.f * length);
  }
};

}  // namespace autogemm::hopper
