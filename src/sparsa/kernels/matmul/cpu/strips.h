// Sparse @ dense with vectors down the rows of wide blocks, for a linear layer, whose dense operand and result are
// column-major. Each dense element is broadcast against a strip of the values, so that neither has to be transposed.
#pragma once

#include "call.h"

namespace sparsa {

constexpr int kStripVectors = 2, kStripRows = kStripVectors * kWidth;
constexpr int kStripColumns = 256;                  // Packed at a time, to stay in the L1 cache.
constexpr int kTokens = kRegisters == 32 ? 8 : 6;  // Dense columns whose sums are in registers.
constexpr int kMostTokens = 216;                    // That share one packing of a strip.

// kStripRows rows of `count` consecutive blocks of a block row, column by column.
struct Strip {
  Lanes values[kStripColumns][kStripVectors];
  const int32_t* columns;
  int64_t count;
};

inline void pack_strip(const Call& call, const Matrix& matrix, int64_t row, int64_t first_entry, Strip& strip) {
  const int64_t size = call.block_size;
  for (int64_t n = 0; n < strip.count; ++n) {
    const Element* block = matrix.values + call.block_of(first_entry + n) * size * size;
    for (int64_t column = 0; column < size; column += kWidth)
      for (int v = 0; v < kStripVectors; ++v) {
        const int64_t top = row + v * kWidth;
        const Element* corner = block + (call.transposed ? column * size + top : top * size + column);
        Lanes square[kWidth];
#pragma GCC unroll 16
        for (int r = 0; r < kWidth; ++r) square[r] = load(corner + r * size);
        if (!call.transposed) transpose(square);
#pragma GCC unroll 16
        for (int r = 0; r < kWidth; ++r) strip.values[n * size + column + r][v] = square[r];
      }
  }
}

SPARSA_INLINE void add_strip(const Call& call, const Strip& strip, const Element* const (&tokens)[kTokens],
                             Lanes (&sums)[kTokens][kStripVectors]) {
  const int64_t size = call.block_size;
  for (int64_t n = 0; n < strip.count; ++n) {
    // The next block's columns, or the first block's for the next tokens.
    const int64_t ahead = n + 1 < strip.count ? strip.columns[n + 1] * size
                                              : strip.columns[0] * size + kTokens * call.dense_feature;
#pragma GCC unroll 8
    for (int t = 0; t < kTokens; ++t)
      for (int line = 0; line < 2; ++line) __builtin_prefetch(tokens[t] + ahead + line * 64 / sizeof(Element));
    const auto* values = strip.values + n * size;
    int64_t column = strip.columns[n] * size;
    for (const int64_t stop = std::min(column + size, call.depth); column < stop; ++column, ++values) {
      Lanes left[kStripVectors];
      for (int v = 0; v < kStripVectors; ++v) left[v] = in_register((*values)[v]);
#pragma GCC unroll 8
      for (int t = 0; t < kTokens; ++t) {
        const Lanes right = broadcast(to_scalar(tokens[t][column]));
        for (int v = 0; v < kStripVectors; ++v) sums[t][v] = multiply_add(left[v], right, sums[t][v]);
      }
    }
  }
}

// The kStripRows rows from `top` on, for `count` tokens from `first` on.
inline void multiply_strip(const Call& call, const Matrix& matrix, int64_t top, int64_t first, int64_t count) {
  const int64_t size = call.block_size, rows = std::min<int64_t>(kStripRows, call.height - top);
  const bool is_plain = rows == kStripRows && !call.activation && !call.residual;
  Strip strip;
  Lanes bias[kStripVectors] = {}, partial[kMostTokens][kStripVectors];
  for (int64_t row = 0; call.bias && row < rows; row += kWidth) bias[row / kWidth] = load(call.bias + top + row, rows - row);
  const int64_t start = matrix.offsets[top / size], stop = matrix.offsets[top / size + 1];
  int64_t entry = start;
  do {
    strip.columns = call.columns + entry, strip.count = std::min(stop - entry, kStripColumns / size);
    pack_strip(call, matrix, top % size, entry, strip);
    const bool resumed = entry > start, is_last = (entry += strip.count) == stop;
    for (int64_t at = 0; at < count; at += kTokens) {
      const int64_t offset = matrix.out + (first + at) * call.out_feature + top;
      const Element* tokens[kTokens];
      Lanes sums[kTokens][kStripVectors] = {};
#pragma GCC unroll 8
      for (int t = 0; t < kTokens; ++t) {
        tokens[t] = matrix.dense + (first + std::min(at + t, count - 1)) * call.dense_feature;
        for (int v = 0; v < kStripVectors; ++v)
          __builtin_prefetch(call.out + offset + t * call.out_feature + v * kWidth, 1, 2);
      }
      add_strip(call, strip, tokens, sums);
      const bool stores = is_last && is_plain && at + kTokens <= count;
#pragma GCC unroll 8
      for (int t = 0; t < kTokens; ++t)
        for (int v = 0; v < kStripVectors; ++v) {
          const Lanes total = sums[t][v] + (resumed ? partial[at + t][v] : bias[v]);
          if (stores) store(call.out + offset + t * call.out_feature + v * kWidth, total);
          else partial[at + t][v] = total;
        }
      if (is_last && !stores)
        for (int64_t t = 0; t < std::min<int64_t>(kTokens, count - at); ++t)
          for (int64_t row = 0; row < rows; row += kWidth)
            finish(call, partial[at + t][row / kWidth], offset + t * call.out_feature + row, rows - row);
    }
  } while (entry < stop);
}

// The block size must be at least kStripRows, and the rows of the dense operand and of the result contiguous.
inline void multiply_strips(const Call& call) {
  const int64_t panels = (call.features + kMostTokens - 1) / kMostTokens;
  const int64_t width = ((call.features + panels - 1) / panels + kTokens - 1) / kTokens * kTokens;
  for_each_run(call, panels, 8, [&](int64_t index, int64_t panel, int64_t start, int64_t stop) {
    const int64_t first = panel * width, count = std::min(width, call.features - first);
    for (int64_t top = start; top < stop; top += kStripRows) multiply_strip(call, Matrix(call, index), top, first, count);
  });
}

}  // namespace sparsa
