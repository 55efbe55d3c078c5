// Sparse @ dense with vectors along the features. Each value is broadcast against a panel of dense columns, into a
// tile of sums that stays in registers for a whole row.
#pragma once

#include "call.h"

namespace sparsa {

constexpr int kTileRows = 32, kMostVectors = 8;
constexpr int kBlockVectors = kRegisters == 32 ? 4 : 3;  // With four rows, the sums and operands fit in registers.
constexpr int kPrefetchEntries = 16;
constexpr int kRunTerms = 256;  // Long rows are summed in runs, which keeps rounding errors small.

using Tile = Lanes[kTileRows][kMostVectors];

struct Panel {
  const Element* data;
  int64_t stride, count;  // `count` lanes of a partial vector can be read.
  bool distant;           // Too large for the nearer caches.
};

inline int64_t panel_width(int64_t block_size, int64_t features) {
  const int64_t widest = (block_size == 1 ? kMostVectors : kBlockVectors) * kWidth;
  return std::min(widest, (features + kWidth - 1) / kWidth * kWidth);
}

template <bool Partial> SPARSA_INLINE Lanes load_panel(const Element* source, int64_t count) {
  return Partial ? load(source, count) : load(source);
}

template <int Vectors, bool Partial>
void sum_entries(const Call& call, const Matrix& matrix, Panel panel, int64_t top, int64_t rows, Tile& tile) {
  constexpr int kChains = Vectors >= 4 ? 1 : 4 / Vectors;  // Independent sums hide the latency of each addition.
  const int64_t last = matrix.offsets[call.height] - 1;
  const auto add = [&](Lanes(&sums)[Vectors], int64_t entry) __attribute__((always_inline)) {
    if (panel.distant) {
      const Element* ahead = panel.data + call.columns[std::min(entry + kPrefetchEntries, last)] * panel.stride;
      for (size_t byte = 0; byte < Vectors * kWidth * sizeof(Element); byte += 64)
        __builtin_prefetch(reinterpret_cast<const char*>(ahead) + byte);
    }
    const Lanes value = broadcast(to_scalar(matrix.values[call.block_of(entry)]));
    const Element* source = panel.data + call.columns[entry] * panel.stride;
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v)
      sums[v] = multiply_add(value, load_panel<Partial>(source + v * kWidth, panel.count), sums[v]);
  };
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t first = matrix.offsets[top + row], end = matrix.offsets[top + row + 1];
    int64_t entry = first;
    do {
      const bool resumed = entry > first;
      const int64_t stop = std::min(end, entry + kRunTerms);
      Lanes sums[kChains][Vectors] = {};
      for (; entry + kChains <= stop; entry += kChains) {
#pragma GCC unroll 4
        for (int chain = 0; chain < kChains; ++chain) add(sums[chain], entry + chain);
      }
      if constexpr (kChains > 1)
        for (; entry < stop; ++entry) add(sums[0], entry);
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) {
        for (int chain = 1; chain < kChains; ++chain) sums[0][v] += sums[chain][v];
        tile[row][v] = resumed ? tile[row][v] + sums[0][v] : sums[0][v];
      }
    } while (entry < end);
  }
}

template <int Rows, int Vectors, bool Partial>
void sum_blocks(const Call& call, const Matrix& matrix, Panel panel, int64_t top, int64_t rows, Tile& tile) {
  const int64_t size = call.block_size, down = call.transposed ? 1 : size, across = call.transposed ? size : 1;
  const int shift = __builtin_ctzll(size);
  for (int64_t row = 0; row < rows; row += Rows) {
    const int32_t* bounds = matrix.offsets + ((top + row) >> shift);
    const Element* values = matrix.values + ((top + row) & (size - 1)) * down;
    int64_t entry = bounds[0];
    do {
      const bool resumed = entry > bounds[0];
      Lanes sums[Rows][Vectors] = {};
      for (const int64_t stop = std::min<int64_t>(bounds[1], entry + (kRunTerms >> shift)); entry < stop; ++entry) {
        const int64_t column = call.columns[entry] * size;
        const Element *left = values + call.block_of(entry) * size * size, *right = panel.data + column * panel.stride;
        for (int64_t n = std::min(size, call.depth - column); n; --n, left += across, right += panel.stride) {
          Lanes dense[Vectors];
#pragma GCC unroll 8
          for (int v = 0; v < Vectors; ++v) dense[v] = in_register(load_panel<Partial>(right + v * kWidth, panel.count));
#pragma GCC unroll 8
          for (int r = 0; r < Rows; ++r) {
            const Lanes value = broadcast(to_scalar(left[r * down]));
#pragma GCC unroll 8
            for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add(value, dense[v], sums[r][v]);
          }
        }
      }
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
        for (int v = 0; v < Vectors; ++v) tile[row + r][v] = resumed ? tile[row + r][v] + sums[r][v] : sums[r][v];
      }
    } while (entry < bounds[1]);
  }
}

template <int Vectors, bool Partial = false>
void sum_tile(const Call& call, const Matrix& matrix, Panel panel, int64_t top, int64_t rows, Tile& tile) {
  if (call.block_size == 1) return sum_entries<Vectors, Partial>(call, matrix, panel, top, rows, tile);
  if constexpr (Vectors <= kBlockVectors) {
    if (call.block_size == 2) return sum_blocks<2, Vectors, Partial>(call, matrix, panel, top, rows, tile);
    if constexpr (9 * Vectors < kRegisters)
      if (call.block_size >= 8) return sum_blocks<8, Vectors, Partial>(call, matrix, panel, top, rows, tile);
    sum_blocks<4, Vectors, Partial>(call, matrix, panel, top, rows, tile);
  }
}

// No hardware prefetcher follows a tile's columns, which lie pages apart. They arrive while it is summed.
inline void prefetch_columns(const Call& call, int64_t offset, int64_t rows, int64_t count) {
  for (int64_t column = 0; column < count; ++column)
    for (int64_t row = 0; row < rows; row += 64 / sizeof(Element))
      __builtin_prefetch(call.out + offset + column * call.out_feature + row, 0, 2);
}

inline void store_tile(const Call& call, const Tile& tile, int64_t offset, int64_t top, int64_t rows, int64_t count) {
  if (call.out_feature == 1) {
    for (int64_t row = 0; row < rows; ++row) {
      const Scalar bias = call.bias ? to_scalar(call.bias[top + row]) : 0;
      for (int64_t at = 0; at < count; at += kWidth)
        finish(call, tile[row][at / kWidth] + bias, offset + row * call.out_row + at, count - at);
    }
    return;
  }
  // Each column is written in one go: columns are often a multiple of 4 KB apart, and then evict one another.
  constexpr int kSquares = kTileRows / kWidth;
  const bool is_plain = rows == kTileRows && !call.activation && !call.residual;
  Lanes bias[kSquares] = {};
  for (int64_t row = 0; call.bias && row < rows; row += kWidth) bias[row / kWidth] = load(call.bias + top + row, rows - row);
  for (int64_t at = 0; at < count; at += kWidth) {
    Lanes squares[kSquares][kWidth];
    for (int square = 0; square < kSquares; ++square) {
      Lanes turned[kWidth];
#pragma GCC unroll 16
      for (int r = 0; r < kWidth; ++r) turned[r] = tile[square * kWidth + r][at / kWidth];
      transpose(turned);
#pragma GCC unroll 16
      for (int r = 0; r < kWidth; ++r) squares[square][r] = turned[r] + bias[square];
    }
    for (int64_t lane = 0; lane < std::min<int64_t>(kWidth, count - at); ++lane) {
      const int64_t column = offset + (at + lane) * call.out_feature;
      if (is_plain) {
        Element* const target = call.out + column;
#pragma GCC unroll 16
        for (int square = 0; square < kSquares; ++square) store(target + square * kWidth, squares[square][lane]);
      } else {
        for (int64_t row = 0; row < rows; row += kWidth) finish(call, squares[row / kWidth][lane], column + row, rows - row);
      }
    }
  }
}

// Copies `rows` rows of `count` features into a panel, padded with zeros to whole vectors.
inline void pack_rows(const Call& call, const Element* source, int64_t rows, int64_t count, Element* target) {
  const int64_t width = panel_width(call.block_size, call.features);
  for (int64_t at = 0; at < count; at += kWidth) {
    const int64_t lanes = std::min<int64_t>(kWidth, count - at);
    for (int64_t top = 0; top < rows; top += kWidth) {
      const Element* corner = source + top * call.dense_row + at * call.dense_feature;
      const int64_t tall = std::min<int64_t>(kWidth, rows - top);
      Lanes square[kWidth] = {};
      if (call.dense_feature == 1) {
        for (int64_t row = 0; row < tall; ++row) square[row] = load(corner + row * call.dense_row, lanes);
      } else if (call.dense_row == 1) {
        for (int64_t lane = 0; lane < lanes; ++lane) square[lane] = load(corner + lane * call.dense_feature, tall);
        transpose(square);
      } else {
        for (int64_t row = 0; row < tall; ++row)
          for (int64_t lane = 0; lane < lanes; ++lane)
            square[row][lane] = to_scalar(corner[row * call.dense_row + lane * call.dense_feature]);
      }
      for (int64_t row = 0; row < tall; ++row) store(target + (top + row) * width + at, square[row]);
    }
  }
}

// `packed` is (matrices, panels, depth, panel width).
inline void pack_panels(const Call& call, int64_t panels, Element* packed) {
  constexpr int64_t kRun = 128;
  const int64_t width = panel_width(call.block_size, call.features), runs = (call.depth + kRun - 1) / kRun;
#pragma omp parallel for num_threads(call.threads) if (call.threads > 1)
  for (int64_t item = 0; item < call.batch * call.leads * panels * runs; ++item) {
    const int64_t panel = item / runs, top = item % runs * kRun, first = panel % panels * width;
    const Element* source = Matrix(call, panel / panels).dense + top * call.dense_row + first * call.dense_feature;
    const int64_t rows = std::min(kRun, call.depth - top), count = std::min(width, call.features - first);
    pack_rows(call, source, rows, count, packed + (panel * call.depth + top) * width);
  }
}

// With no room for `packed` panels, the features of the dense operand must be contiguous.
inline void multiply_panels(const Call& call, Element* packed) {
  const int64_t width = panel_width(call.block_size, call.features), panels = (call.features + width - 1) / width;
  const bool distant = call.depth * width * sizeof(Element) > 2 << 20;
  if (packed) pack_panels(call, panels, packed);
  for_each_run(call, panels, 8, [&](int64_t index, int64_t panel, int64_t start, int64_t stop) {
    const Matrix matrix(call, index);
    const int64_t first = panel * width, count = std::min(width, call.features - first);
    const Element* data = packed ? packed + (index * panels + panel) * call.depth * width : matrix.dense + first;
    const int64_t readable = packed ? (count + kWidth - 1) / kWidth * kWidth : count;
    Tile tile = {};
    for (int64_t top = start; top < stop; top += kTileRows) {
      const int64_t rows = std::min<int64_t>(kTileRows, stop - top);
      for (int64_t at = 0, vectors; at < count; at += vectors * kWidth) {
        const Panel part{data + at, packed ? width : call.dense_row, readable - at, distant};
        const int64_t whole = part.count / kWidth;
        constexpr decltype(&sum_tile<1>) kSums[] = {sum_tile<1, true>, sum_tile<1>, sum_tile<2>, sum_tile<3>, sum_tile<4>};
        vectors = whole >= 8 ? 8 : std::clamp<int64_t>(whole, 1, 4);
        const int64_t offset = matrix.out + top * call.out_row + (first + at) * call.out_feature;
        const int64_t features = std::min(vectors * kWidth, count - at);
        if (call.out_feature != 1) prefetch_columns(call, offset, rows, features);
        (whole >= 8 ? sum_tile<8> : kSums[std::min<int64_t>(whole, 4)])(call, matrix, part, top, rows, tile);
        store_tile(call, tile, offset, top, rows, features);
      }
    }
  });
}

}  // namespace sparsa
