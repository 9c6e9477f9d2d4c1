// The tiles of a stage: how cp.async fills each, and how the MMAs' fragments come out of it.
//
// A tile has `describe`, which checks its operand on the host; `source`, which finds where one thread copies from;
// and `load(source, k, left)`, which copies DEPTH of K from `k` on, with zeros past the `left` that there are.
// A source is pinned, or the compiler would find it anew at each step.
#pragma once

#include "autogemm/ampere/ptx.cuh"
#include "autogemm/common/host.cuh"
#include "autogemm/common/packed.cuh"

namespace autogemm::ampere {

// Matrices whose lines are whole vectors of 16 bytes. Strides are in bytes.
struct Operand {
  const uint8_t* data;
  int64_t batch_stride;
  uint32_t pitch;

  template <class T>
  static Operand of(Host& host, const Matrix& x) {
    host.require(x.is_aligned<T>() && uint64_t(x.pitch) * sizeof(T) <= UINT_MAX);
    return {static_cast<uint8_t*>(x.data), x.batch_stride * int64_t{sizeof(T)}, uint32_t(x.pitch * sizeof(T))};
  }

  // Of a view's rows, which are repacked if they must be.
  template <class T>
  static Operand of_rows(Host& host, const View& v, int rows, int length) {
    const auto [batch, pitch, step] = v.stride;
    return of<T>(host, host.in_vectors<T>({v.data, batch ? host.shape.batch : 1, rows, length, batch, pitch, step}));
  }

  AUTOGEMM_DEVICE const uint8_t* line(int batch, int index) const {
    return line_at(data + batch * batch_stride, index, pitch);
  }
};

// COUNT lines of LENGTH 16-bit values, which THREADS threads copy in passes of whole lines.
template <int COUNT, int LENGTH, int THREADS>
struct Lines {
  static constexpr uint32_t VECTORS = LENGTH / 8, AT_ONCE = THREADS / VECTORS, PASSES = ceil_div<int>(COUNT, AT_ONCE);
  static_assert(THREADS % VECTORS == 0);

  uint4 vectors[COUNT][VECTORS];

  // The address of a vector in line `first + line`. It is swizzled, so that the same vector of eight lines lies in all
  // the banks. The swizzle repeats after eight, so most of a constant `first` becomes an instruction's offset.
  AUTOGEMM_DEVICE uint32_t at(uint32_t first, uint32_t line, uint32_t vector) const {
    const uint32_t near = first % 8 + line, key = VECTORS < 8 ? near * VECTORS / 8 % VECTORS : near % 8;
    return address_of(this) + (near * VECTORS + (vector ^ key)) * 16 + first / 8 * 8 * VECTORS * 16;
  }

  AUTOGEMM_DEVICE static int own_line(int pass) { return threadIdx.x % THREADS / VECTORS + pass * AT_ONCE; }
  AUTOGEMM_DEVICE static int own_start() { return threadIdx.x % VECTORS * 8; }

  // Copies this thread's vector of a pass, from a line of `length` values. Zeros follow those.
  AUTOGEMM_DEVICE void copy_if(bool condition, int pass, const uint8_t* from, int length) {
    copy_vector_if(condition, at(pass * AT_ONCE, own_line(0), own_start() / 8), from, own_start() >= length);
  }
};

// ROWS rows of A, for the THREADS threads that multiply them. Those past the last keep whatever was there, which
// reaches only sums that are never stored.
template <class T, int ROWS, int DEPTH, int THREADS>
struct Activations : Lines<ROWS, DEPTH, THREADS> {
  using Element = T;
  using Activations::Lines::own_line, Activations::Lines::own_start, Activations::Lines::PASSES;
  static constexpr int rows = ROWS, depth = DEPTH;

  static Operand describe(Host& host) { return Operand::of_rows<T>(host, host.a(), host.shape.m, host.shape.k); }

  struct Source {
    const uint8_t* first;
    uint32_t pitch, lines[PASSES];
    int count;
  };

  // `line_of` gives the line of A that makes a row of the work.
  template <class F>
  AUTOGEMM_DEVICE static Source source(const Operand& a, const Work& work, F line_of) {
    Source from{a.line(work.batch, 0) + 2 * own_start(), a.pitch, {}, min(ROWS, work.row_end - work.row)};
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) from.lines[pass] = line_of(work.row + own_line(pass));
    pin(from.first);
    return from;
  }

  AUTOGEMM_DEVICE void load(const Source& from, int k, int left) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const uint8_t* line = line_at(from.first + 2u * k, from.lines[pass], from.pitch);
      this->copy_if(own_line(pass) < from.count, pass, line, left);
    }
  }

  // The right operands of two MMAs in a row, for eight rows.
  AUTOGEMM_DEVICE void fragments(uint32_t (&to)[4], int patch, int mma) const {
    load_matrices(to, this->at(8 * patch, threadIdx.x % 8, 2 * mma + threadIdx.x / 8 % 4));
  }
};

// The weights of one warp: COLUMNS columns of B, in strips of 16. A Strip gives the left operands of its MMAs.
template <class T, int COLUMNS, int DEPTH, bool K_MAJOR>
struct Weights : Lines<K_MAJOR ? COLUMNS : DEPTH, K_MAJOR ? DEPTH : COLUMNS, WARP> {
  using Weights::Lines::own_line, Weights::Lines::own_start, Weights::Lines::AT_ONCE, Weights::Lines::PASSES;
  static constexpr int columns = COLUMNS;

  static Operand describe(Host& host, const View& b, int width) {
    const View transposed{b.data, {b.stride.batch, b.stride.col, b.stride.row}};
    const int k = host.shape.k;
    return K_MAJOR ? Operand::of_rows<T>(host, transposed, width, k) : Operand::of_rows<T>(host, b, k, width);
  }

  struct Source {
    const uint8_t* first;
    uint32_t pitch;
    int count;  // of columns, from the tile's first to B's last
  };

  AUTOGEMM_DEVICE static Source source(const Operand& b, int batch, int col, int width) {
    const int line = own_line(0) + (K_MAJOR ? col : 0), start = own_start() + (K_MAJOR ? 0 : col);
    Source from{b.line(batch, line) + 2u * start, b.pitch, width - col};
    pin(from.first), pin(from.count);
    return from;
  }

  AUTOGEMM_DEVICE void load(const Source& from, int k, int left) {
    const uint8_t* first = K_MAJOR ? from.first + 2u * k : line_at(from.first, k, from.pitch);
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const uint8_t* line = line_at(first, pass * AT_ONCE, from.pitch);
      if constexpr (K_MAJOR) this->copy_if(own_line(pass) < from.count, pass, line, left);
      if constexpr (!K_MAJOR) this->copy_if(true, pass, line, own_line(pass) < left ? from.count : 0);
    }
  }

  struct Strip {
    const Weights* tile;
    int index;

    // Its four matrices are two along N, twice along K.
    AUTOGEMM_DEVICE void decode(uint32_t (&to)[4], int mma) const {
      const uint32_t line = threadIdx.x % 8, n = threadIdx.x / 8 % 2, k = threadIdx.x / 16 % 2;
      if constexpr (K_MAJOR) load_matrices(to, tile->at(16 * index, 8 * n + line, 2 * mma + k));
      if constexpr (!K_MAJOR) load_matrices<true>(to, tile->at(16 * mma, 8 * k + line, 2 * index + n));
    }
  };
  AUTOGEMM_DEVICE Strip strip(int index) const { return {this, index}; }
};

// The same, of quantized weights, and one record deep. Each section of a record is in the order of its 64 rows, so a
// strip has a quarter of each. It lies here as a record of 16 rows would.
template <class T, class Format, int COLUMNS>
struct PackedWeights {
  using Record = Codes<T, Format>;
  using Strip = Codes<T, Format, WARP_ROWS>;
  static constexpr int columns = COLUMNS, STRIPS = COLUMNS / WARP_ROWS;
  static_assert(MMA_ROWS % COLUMNS == 0, "a warp has one slab");

  alignas(16) uint8_t codes[STRIPS][Strip::RECORD_BYTES];

  static Operand describe(Host& host, const View& b, int) {
    return Operand::of<uint32_t>(host, {b.data, 0, 0, 0, b.stride.batch, b.stride.row, b.stride.col});
  }

  struct Source {
    const uint8_t* slab;  // and this lane's vector on from there
    uint32_t first_strip;
  };

  // A warp past the last slab reads from the last.
  AUTOGEMM_DEVICE static Source source(const Operand& b, int batch, uint32_t col, int width) {
    Source from{b.line(batch, min(col, width - 1) / MMA_ROWS) + lane_index() * 16, col % MMA_ROWS / WARP_ROWS};
    pin(from.slab), pin(from.first_strip);
    return from;
  }

  AUTOGEMM_DEVICE void load(const Source& from, uint32_t k, int) {
    const Source record{line_at(from.slab, k / RECORD_DEPTH, Record::RECORD_BYTES), from.first_strip};
#pragma unroll
    for (int i = 0; i < Strip::VECTORS; ++i) copy_section<WARP * 16>(record, i * WARP * 16);
    copy_section<Strip::ZEROS_AT - Strip::SCALES_AT>(record, Strip::SCALES_AT);
    copy_section<Strip::END - Strip::ZEROS_AT>(record, Strip::ZEROS_AT);
  }

  AUTOGEMM_DEVICE Strip strip(int index) const {
    Strip own;
    own.load(codes[index]);
    return own;
  }

  // Each strip has BYTES of it, from `start` on.
  template <int BYTES>
  AUTOGEMM_DEVICE void copy_section(const Source& record, int start) {
    if constexpr (BYTES > 0) {
      const uint8_t* from = line_at(record.slab, record.first_strip, BYTES) + start * (MMA_ROWS / WARP_ROWS);
#pragma unroll
      for (uint32_t first = 0; first < STRIPS * BYTES; first += WARP * 16) {
        const uint32_t own = lane_index() * 16, strip = first / BYTES + own / BYTES;
        const uint32_t to = address_of(codes) + strip * Strip::RECORD_BYTES + start + own % BYTES;
        copy_vector_if(strip < STRIPS, to, from + first);
      }
    }
  }
};

}  // namespace autogemm::ampere
