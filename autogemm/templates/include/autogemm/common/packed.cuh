// Quantized weights: how a thread turns its codes into the left operand of an MMA.
//
// A Format, which Jinja writes from problem/formats.py, has
//   BITS, GROUPS        of a code, and of K in a record
//   SCALE, HAS_ZEROS    how a group's scale is stored, and whether it has a zero point; ZERO is the usual one
//   levels(word, pair, zeros), for one of the pairs of codes in a word; unless the rows have 8 bits
#pragma once

#include "autogemm/common/arguments.cuh"

namespace autogemm {

constexpr int RECORD_DEPTH = 128, MMAS_PER_RECORD = 8, LINE_BYTES = 128;

enum class Scale { none, half, affine, e8m0, e4m3 };

constexpr int bytes_of(Scale scale) {
  return scale == Scale::none ? 0 : scale == Scale::half ? 2 : scale == Scale::affine ? 4 : 1;
}

// Two values of a 16-bit type in one register, which are still to be multiplied by 2^EXPONENT.
template <class T, int EXPONENT = 0>
struct PairOf {
  static constexpr bool IS_BF16 = std::is_same_v<T, bf16>;
  static constexpr int MANTISSA = IS_BF16 ? 7 : 10, BIAS = IS_BF16 ? 127 : 15;
  static constexpr int exponent = EXPONENT;
  static constexpr uint32_t BOTH = 0x10001, SIGNS = 0x8000 * BOTH;
  uint32_t bits;

  // Some bits of each half, as the low bits of a power of two whose last place is 1.
  template <uint32_t MASK>
  AUTOGEMM_DEVICE static PairOf biased(uint32_t codes) {
    return {merged<MASK * BOTH>(codes, ((BIAS + MANTISSA) << MANTISSA) * BOTH)};
  }

  // With its bits in place, a small float is too small by the difference of the exponents' biases.
  template <int E>
  using SmallFloat = PairOf<T, BIAS + 1 - (1 << (E - 1))>;

  AUTOGEMM_DEVICE static SmallFloat<4> e4m3(uint32_t word, int pair) {
    constexpr int SHIFT = MANTISSA - 3;
    const uint32_t magnitudes = (pair ? word >> (8 - SHIFT) : word << SHIFT) & (0x7F << SHIFT) * BOTH;
    return {merged<SIGNS>(pair ? word : word << 8, magnitudes)};
  }

  // The bits of three pairs lie a shift away from their places in bf16, and the fourth has those that are left.
  AUTOGEMM_DEVICE static SmallFloat<2> e2m1(uint32_t word, int pair) {
    const uint32_t last = merged<0xC0 * BOTH>(word >> 4, merged<0x100 * BOTH>(word >> 5, word << 1 & SIGNS));
    const uint32_t placed = pair < 3 ? word << 3 * pair : last;
    if constexpr (IS_BF16) return {pair < 3 ? placed & 0x81C0 * BOTH : placed};
    return {merged<SIGNS>(placed, placed << 3 & 0xE00 * BOTH)};
  }

  template <int POWER>
  AUTOGEMM_DEVICE PairOf<T> times_two_to() const {
    return POWER ? PairOf<T>{bits} * PairOf<T>{((BIAS + POWER) << MANTISSA) * BOTH} : PairOf<T>{bits};
  }

#if __CUDA_ARCH__ < 900  // bf16 has only the fused operation
  static constexpr uint32_t MINUS_ONES = SIGNS | (BIAS << MANTISSA) * BOTH;
  AUTOGEMM_DEVICE PairOf operator-(PairOf other) const { return other.times_plus({MINUS_ONES}, *this); }
  AUTOGEMM_DEVICE PairOf operator*(PairOf other) const { return times_plus(other, {SIGNS}); }
#else
  AUTOGEMM_DEVICE PairOf operator-(PairOf other) const {
    if constexpr (IS_BF16) asm("sub.rn.bf16x2 %0, %1, %0;" : "+r"(other.bits) : "r"(bits));
    if constexpr (!IS_BF16) asm("sub.rn.f16x2 %0, %1, %0;" : "+r"(other.bits) : "r"(bits));
    return other;
  }
  AUTOGEMM_DEVICE PairOf operator*(PairOf other) const {
    if constexpr (IS_BF16) asm("mul.rn.bf16x2 %0, %1, %0;" : "+r"(other.bits) : "r"(bits));
    if constexpr (!IS_BF16) asm("mul.rn.f16x2 %0, %1, %0;" : "+r"(other.bits) : "r"(bits));
    return other;
  }
#endif

  AUTOGEMM_DEVICE PairOf times_plus(PairOf factor, PairOf term) const {
    if constexpr (IS_BF16) asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(term.bits) : "r"(bits), "r"(factor.bits));
    if constexpr (!IS_BF16) asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(term.bits) : "r"(bits), "r"(factor.bits));
    return term;
  }

  // One half, twice. It is spelled so that the instruction that uses it can pick the half itself.
  AUTOGEMM_DEVICE PairOf spread(int half) const {
    uint32_t twice;
    if (half) asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, b}; }" : "=r"(twice) : "r"(bits));
    if (!half) asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {a, a}; }" : "=r"(twice) : "r"(bits));
    return {twice};
  }

 private:
  // (x & MASK) | others. The compiler would spend two instructions on two constants.
  template <uint32_t MASK>
  AUTOGEMM_DEVICE static uint32_t merged(uint32_t x, uint32_t others) {
    asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(x) : "n"(MASK), "r"(others));
    return x;
  }
};

// One thread's share of a record, in registers: 32 pairs from two rows, and those rows' scales and zero points.
// A stored record has 64 ROWS.
template <class T, class Format, int ROWS = MMA_ROWS>
class Codes {
  using Pair = PairOf<T>;
  static constexpr uint32_t BYTES = 0x01010101, SIGNS = 0x80 * BYTES;
  static constexpr int THREADS = 2 * ROWS, SCALE_BYTES = bytes_of(Format::SCALE), PAIRS_PER_WORD = 16 / Format::BITS;

  template <int SIZE>
  struct Words {
    uint32_t at[ceil_div(SIZE, 4)];

    AUTOGEMM_DEVICE void load(const uint8_t* all, int index) {
      struct alignas(SIZE < 16 ? SIZE : 16) Aligned {
        std::conditional_t<SIZE == 2, uint16_t, uint32_t> at[ceil_div(SIZE, 4)];
      };
      const Aligned loaded = reinterpret_cast<const Aligned*>(all)[index];
#pragma unroll
      for (int i = 0; i < ceil_div(SIZE, 4); ++i) at[i] = loaded.at[i];
    }

    // Two bytes, one in each half of a word.
    AUTOGEMM_DEVICE uint32_t bytes(int first, int second) const {
      return __byte_perm(at[first / 4], 0, 0x4040 | first % 4 | second % 4 << 8);
    }
    AUTOGEMM_DEVICE uint32_t spread(int byte) const { return __byte_perm(at[byte / 4], 0, byte % 4 * 0x1111); }
  };

 public:
  static constexpr int GROUPS = Format::GROUPS, VECTORS = Format::BITS / 2, SCALES_AT = VECTORS * THREADS * 16;
  static constexpr int ZEROS_AT = SCALES_AT + ROWS * Format::GROUPS * SCALE_BYTES;
  static constexpr int END = ZEROS_AT + ROWS * Format::GROUPS * Format::HAS_ZEROS;
  static constexpr int RECORD_BYTES = ceil_div(END, LINE_BYTES) * LINE_BYTES;

  AUTOGEMM_DEVICE void load(const uint8_t* record) {
    const int thread = threadIdx.x % THREADS;
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) codes_[i].load(record, i * THREADS + thread);
    if constexpr (SCALE_BYTES > 0) scales_.load(record + SCALES_AT, thread / 4);
    if constexpr (Format::HAS_ZEROS) zeros_.load(record + ZEROS_AT, thread / 4);
  }

  AUTOGEMM_DEVICE void decode(uint32_t (&fragment)[4], int mma) const {
    const int group = mma * Format::GROUPS / MMAS_PER_RECORD;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int pair = 4 * mma + i, word = pair / PAIRS_PER_WORD, own = 2 * group + i % 2;
      const uint32_t zeros = Format::HAS_ZEROS ? zeros_.bytes(own, own) : Format::ZERO * Pair::BOTH;
      const auto levels = Format::levels(codes_[word / 4].at[word % 4], pair % PAIRS_PER_WORD, zeros);
      constexpr int EXPONENT = decltype(levels)::exponent;  // a scale is under 4, and so can take it on
      if constexpr (Format::SCALE == Scale::none) {
        fragment[i] = levels.template times_two_to<EXPONENT>().bits;
      } else if constexpr (Format::SCALE == Scale::affine) {
        fragment[i] = levels.times_plus(Pair{scales_.at[own]}.spread(0), Pair{scales_.at[own]}.spread(1)).bits;
      } else {
        fragment[i] = (Pair{levels.bits} * scales(group).template times_two_to<EXPONENT>().spread(i % 2)).bits;
      }
    }
  }

  // By rows of 8 bits, a record is four MMAs. Its levels become bytes of T, and are still to be scaled.
  AUTOGEMM_DEVICE void decode_to_bytes(uint32_t (&fragment)[4], int mma) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int index = 2 * mma + i / 2, own = 2 * (mma * GROUPS / 4) + i % 2;
      const uint32_t word = codes_[index / 4].at[index % 4], codes = word >> i % 2 * 4 & 0xF * BYTES;
      const uint32_t zeros = Format::HAS_ZEROS ? zeros_.spread(own) : Format::ZERO * BYTES;
      const uint32_t raised = codes + (SIGNS - zeros);  // by 128, so that no byte borrows from its neighbour
      const uint32_t signs = ~(Format::HAS_ZEROS ? raised : word << (1 - i % 2) * 4) & SIGNS;
      fragment[i] = std::is_signed_v<T> ? raised ^ SIGNS : signs | __vabsdiffu4(codes, zeros);
    }
  }

  // What multiplies a group's sum of those, in the upper row or the lower. In e4m3, a byte under 16 counts 512ths.
  AUTOGEMM_DEVICE float scale_of_bytes(int group, int half) const {
    constexpr float UNIT = std::is_signed_v<T> ? 1 : 512;
    return Format::SCALE == Scale::none ? UNIT : UNIT * from_bits<fp16>(scales_.at[group] >> 16 * half);
  }

 private:
  // Of the upper row and the lower.
  AUTOGEMM_DEVICE Pair scales(int group) const {
    if constexpr (Format::SCALE == Scale::half) return {scales_.at[group]};
    const uint32_t bytes = scales_.bytes(2 * group, 2 * group + 1);
    if constexpr (Format::SCALE == Scale::e4m3) {  // in 256ths
      return Pair{bytes << (Pair::MANTISSA - 3)}.template times_two_to<Pair::BIAS - 15>();
    }
    return {Pair::IS_BF16 ? bytes << 7 : pack(T{}, __uint_as_float(bytes << 23), __uint_as_float(bytes >> 16 << 23))};
  }

  Words<16> codes_[VECTORS];
  Words<2 * Format::GROUPS * (SCALE_BYTES ? SCALE_BYTES : 1)> scales_;
  Words<2 * Format::GROUPS> zeros_;
};

}  // namespace autogemm
