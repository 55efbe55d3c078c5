// Sparse @ sparse on a given pattern: each block of the result intersects a row on the left with a column on the right.
#include <algorithm>

#include "common/simd.h"
#include "intersect.h"

using namespace sparsa;
using Element = ELEMENT;

namespace {

constexpr int kLargestBlock = 128;

// The rows of the left factor, or the columns of the right one.
struct Side {
  const Element* values;
  const int32_t *offsets, *inner, *order;
  int64_t nnz, lines, transposed;

  const Element* block(int64_t batch, const int32_t* entry, int64_t size) const {
    return values + (batch * nnz + (order ? order[entry - inner] : entry - inner)) * size * size;
  }
};

// The block as floats, row by row.
const float* widened(const Element* block, int64_t size, bool transposed, float* buffer) {
  if (!transposed && std::is_same_v<Element, float>) return (const float*)block;
  if (!transposed) {
    for (int64_t at = 0; at < size * size; at += kLanes) store(buffer + at, load(block + at, size * size - at));
  } else if (size < kLanes) {
    for (int64_t at = 0; at < size * size; ++at) buffer[at] = to_scalar(block[at % size * size + at / size]);
  } else {
    for (int64_t i = 0; i < size; i += kLanes) {
      for (int64_t j = 0; j < size; j += kLanes) {
        Vec rows[kLanes];
        for (int n = 0; n < kLanes; ++n) rows[n] = load(block + (i + n) * size + j);
        transpose(rows);
        for (int n = 0; n < kLanes; ++n) store(buffer + (j + n) * size + i, rows[n]);
      }
    }
  }
  return buffer;
}

template <int Rows, int Vectors> void add_product(float* sums, const float* x, const float* y, int64_t size) {
  for (int64_t i = 0; i < size; i += Rows) {
    for (int64_t j = 0; j < size; j += Vectors * kLanes) {
      Vec tile[Rows][Vectors] = {};
      for (int64_t k = 0; k < size; ++k) {
#pragma GCC unroll 2
        for (int v = 0; v < Vectors; ++v) {
          const Vec row = in_register(Vectors > 1 ? load(y + k * size + j + v * kLanes) : load(y + k * size + j, size));
#pragma GCC unroll 8
          for (int r = 0; r < Rows; ++r) tile[r][v] = multiply_add(broadcast(x[(i + r) * size + k]), row, tile[r][v]);
        }
      }
      for (int r = 0; r < Rows; ++r) {
        for (int v = 0; v < Vectors; ++v) {
          float* target = sums + (i + r) * size + j + v * kLanes;
          store(target, load(target, size) + tile[r][v], size);
        }
      }
    }
  }
}

}  // namespace

extern "C" void multiply(const Side* left, const Side* right, const int32_t* rows, const int32_t* columns, Element* out,
                         int64_t batch, int64_t nnz, int64_t size, int64_t threads) {
  const int64_t area = size * size, chunk = std::max<int64_t>(1, 256 / area);
  const auto add = size > kLanes ? add_product<kRegisters / 4, 2> : size >= 4 ? add_product<4, 1> : add_product<2, 1>;
#pragma omp parallel for schedule(dynamic, chunk) num_threads(threads) if (batch * nnz * area > 1 << 11)
  for (int64_t n = 0; n < batch * nnz; ++n) {
    const int64_t item = n / nnz, row = rows[n % nnz], column = row / left->lines * right->lines + columns[n % nnz];
    const auto for_each_pair = [&](auto visit) {
      intersect(left->inner + left->offsets[row], left->inner + left->offsets[row + 1],
                right->inner + right->offsets[column], right->inner + right->offsets[column + 1],
                [&](const int32_t* a, const int32_t* b) { visit(left->block(item, a, size), right->block(item, b, size)); });
    };
    if (size == 1) {
      double sum = 0;
      for_each_pair([&](const Element* x, const Element* y) { sum += to_scalar(*x) * to_scalar(*y); });
      out[n] = from_scalar<Element>(sum);
      continue;
    }
    alignas(64) static thread_local float buffers[3][kLargestBlock * kLargestBlock];
    std::fill_n(buffers[0], area, 0.0f);
    for_each_pair([&](const Element* x, const Element* y) {
      add(buffers[0], widened(x, size, left->transposed, buffers[1]), widened(y, size, right->transposed, buffers[2]), size);
    });
    for (int64_t at = 0; at < area; at += kLanes) store(out + n * area + at, load(buffers[0] + at), area - at);
  }
}
