// Sparse @ a few dense vectors, which would leave most lanes of a panel empty. Lanes run along the values instead.
#pragma once

#include "call.h"

namespace sparsa {

constexpr int kRunRows = 128;

template <bool Ordered>
void dot_entries(const Call& call, const Matrix& matrix, const Element* x, int64_t top, int64_t rows, Scalar* sums) {
  const int64_t count = matrix.offsets[call.height];
  const auto dense = [&](int64_t entry) __attribute__((always_inline)) { return gather(x, call.columns + entry); };
  const auto values = [&](int64_t entry) __attribute__((always_inline)) {
    return Ordered ? gather(matrix.values, call.order + entry) : load(matrix.values + entry);
  };
  for (int64_t row = 0; row < rows; ++row) {
    int64_t entry = matrix.offsets[top + row];
    const int64_t stop = matrix.offsets[top + row + 1];
    Lanes total = {};
    for (; entry + kWidth <= stop; entry += kWidth) total = multiply_add(values(entry), dense(entry), total);
    Scalar rest = 0;
    if (entry + kWidth <= count) {  // Reading on into the next rows avoids a loop whose length cannot be predicted.
      Lanes place = {};
      for (int lane = 0; lane < kWidth; ++lane) place[lane] = lane;
      total += place < Scalar(stop - entry) ? values(entry) * dense(entry) : Lanes{};
    } else {
      for (; entry < stop; ++entry)
        rest += to_scalar(matrix.values[call.block_of(entry)]) * to_scalar(x[call.columns[entry]]);
    }
    sums[row] = reduce_add(total) + rest;
  }
}

template <int Rows>
void dot_blocks(const Call& call, const Matrix& matrix, const Element* x, int64_t top, int64_t rows, Scalar* sums) {
  const int64_t size = call.block_size;
  for (int64_t row = 0; row < rows; row += Rows) {
    Lanes partial[Rows] = {};
    const int32_t* bounds = matrix.offsets + (top + row) / size;
    const Element* values = matrix.values + ((top + row) & (size - 1)) * size;
    for (int64_t entry = bounds[0]; entry < bounds[1]; ++entry) {
      const int64_t column = call.columns[entry] * size, count = std::min(size, call.depth - column);
      const Element* block = values + call.block_of(entry) * size * size;
      for (int64_t at = 0; at < count; at += kWidth) {
        const Lanes dense = in_register(load(x + column + at, count - at));
#pragma GCC unroll 8
        for (int r = 0; r < Rows; ++r) {
          const Element* source = block + r * size + at;
          partial[r] = multiply_add(Rows >= kWidth || size >= kWidth ? load(source) : load(source, size), dense, partial[r]);
        }
      }
    }
    for (int r = 0; r < Rows; ++r) sums[row + r] = reduce_add(partial[r]);
  }
}

inline void dot_transposed_blocks(const Call& call, const Matrix& matrix, const Element* x, int64_t top, int64_t rows,
                                  Scalar* sums) {
  const int64_t size = call.block_size;
  for (int64_t row = 0; row < rows; row += std::min<int64_t>(size, kWidth)) {
    Lanes total = {};
    const int32_t* bounds = matrix.offsets + (top + row) / size;
    const Element* values = matrix.values + ((top + row) & (size - 1));
    for (int64_t entry = bounds[0]; entry < bounds[1]; ++entry) {
      const int64_t column = call.columns[entry] * size, count = std::min(size, call.depth - column);
      const Element* block = values + call.block_of(entry) * size * size;
      Lanes partial = {};  // Blocks overlap in the pipeline.
      for (int64_t at = 0; at < count; ++at)
        partial = multiply_add(load(block + at * size, size), broadcast(to_scalar(x[column + at])), partial);
      total += partial;
    }
    store(sums + row, total, size);
  }
}

// The rows of the dense operand and of the result must be contiguous.
inline void multiply_vectors(const Call& call) {
  const auto dot = call.block_size == 1 ? (call.order ? dot_entries<true> : dot_entries<false>)
                   : call.transposed    ? dot_transposed_blocks
                   : call.block_size < 8 ? dot_blocks<2>
                                         : dot_blocks<8>;
  for_each_run(call, 1, 2, [&](int64_t index, int64_t, int64_t start, int64_t stop) {
    const Matrix matrix(call, index);
    Scalar sums[kRunRows];
    for (int64_t top = start; top < stop; top += kRunRows) {
      const int64_t rows = std::min<int64_t>(kRunRows, stop - top);
      for (int64_t feature = 0; feature < call.features; ++feature) {
        dot(call, matrix, matrix.dense + feature * call.dense_feature, top, rows, sums);
        for (int64_t row = 0; row < rows; row += kWidth) {
          const Lanes bias = call.bias ? load(call.bias + top + row, rows - row) : Lanes{};
          finish(call, load(sums + row, rows - row) + bias, matrix.out + feature * call.out_feature + top + row, rows - row);
        }
      }
    }
  });
}

}  // namespace sparsa
