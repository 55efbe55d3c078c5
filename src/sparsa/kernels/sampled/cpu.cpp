// The sampled product, in float32.
#include <algorithm>

#include "common/simd.h"

using namespace sparsa;

// A strided (major, minor, rows, depth) array.
struct Operand {
  const void* data;
  float* room;  // For a packed copy of one range of the inner dimension. Null if the operand can be read in place.
  int64_t minor_count, rows, major_stride, minor_stride, row_stride, step_stride;

  template <class T> const T* matrix(int64_t index) const {
    return static_cast<const T*>(data) + index / minor_count * major_stride + index % minor_count * minor_stride;
  }
};

// Over one range of the inner dimension, `depth` long.
struct Product {
  const int32_t *stacked_rows, *columns;
  float* out;
  int64_t batch, leads, block_rows, block_columns, block_size, nnz, depth, accumulate, threads;
};

namespace {

using Element = ELEMENT;

// target[i * pitch + j] = source[i * down + j * across], converted.
void copy_matrix(const Element* source, int64_t down, int64_t across, int64_t height, int64_t width, float* target,
                 int64_t pitch) {
  if (across == 1) {
    for (int64_t i = 0; i < height; ++i)
      for (int64_t j = 0; j < width; j += kLanes)
        store(target + i * pitch + j, load(source + i * down + j, width - j), width - j);
  } else if (down == 1) {
    for (int64_t j = 0; j < width; j += kLanes)
      for (int64_t i = 0; i < height; i += kLanes) {
        Vec square[kLanes];
        for (int lane = 0; lane < kLanes; ++lane)
          square[lane] = j + lane < width ? load(source + i + (j + lane) * across, height - i) : Vec{};
        transpose(square);
        for (int lane = 0; lane < kLanes; ++lane)
          if (i + lane < height) store(target + (i + lane) * pitch + j, square[lane], width - j);
      }
  } else {
    for (int64_t i = 0; i < height; ++i)
      for (int64_t j = 0; j < width; ++j) target[i * pitch + j] = to_scalar(source[i * down + j * across]);
  }
}

// Calls body(batch, start, stop) on ranges of blocks that are equal in work, wherever rows end.
template <class Body> void for_each_range(const Product& p, Body body) {
  const int64_t work = p.block_size * p.block_size * std::max<int64_t>(p.depth, 32);
  const int64_t step = std::max<int64_t>(1, (p.block_size < 8 ? 1 << 18 : 1 << 21) / work / 16 * 16);
  const int64_t ranges = (p.nnz + step - 1) / step;
#pragma omp parallel for schedule(dynamic) num_threads(p.threads) if (p.batch * p.nnz * work > 1 << 18)
  for (int64_t task = 0; task < p.batch * ranges; ++task)
    body(task / ranges, task % ranges * step, std::min(p.nnz, (task % ranges + 1) * step));
}

// Blocks narrower than a vector: kLanes dot products along the inner dimension at a time, summed across lanes together.
template <int Size> void dot_products(const Product& p, const Operand& left, const Operand& right) {
  constexpr int kArea = Size * Size, kAhead = 16, kLine = 64 / sizeof(float);
  const int64_t depth = p.depth, whole = depth / kLanes * kLanes;
  for_each_range(p, [&](int64_t batch, int64_t start, int64_t stop) {
    const float *x_matrix = nullptr, *y_matrix = nullptr;
    int64_t first_row = 0, end_row = 0;
    for (int64_t at = start * kArea; at < stop * kArea; at += kLanes) {
      const int64_t count = std::min<int64_t>(kLanes, stop * kArea - at);
      const float *x[kLanes], *y[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        const uint64_t entry = at + std::min<int64_t>(lane, count - 1), block = entry / kArea;
        const int64_t row = p.stacked_rows[block];
        if (row >= end_row) {
          const int64_t lead = row / p.block_rows;
          first_row = lead * p.block_rows, end_row = first_row + p.block_rows;
          x_matrix = left.matrix<float>(batch * p.leads + lead), y_matrix = right.matrix<float>(batch * p.leads + lead);
        }
        // Entries past the edge repeat the last row; the caller clears them.
        const int64_t i = (row - first_row) * Size + entry / Size % Size, j = int64_t{p.columns[block]} * Size + entry % Size;
        x[lane] = x_matrix + (Size == 1 ? i : std::min(i, left.rows - 1)) * left.row_stride;
        y[lane] = y_matrix + (Size == 1 ? j : std::min(j, right.rows - 1)) * right.row_stride;
      }
      Vec sums[kLanes];
#pragma GCC unroll 4
      for (int lane = 0; lane < kLanes; lane += 4) {
        if (Size == 1 && depth <= 128 && at + kLanes + kAhead <= p.nnz)  // longer rows wake the hardware's prefetcher
          for (int64_t k = 0; k < depth; k += kLine)
            for (int next = lane; next < lane + 4; ++next)
              __builtin_prefetch(y_matrix + p.columns[at + next + kAhead] * right.row_stride + k);
        Vec four[4] = {};
        for (int64_t k = 0; k < whole; k += kLanes)
          for (int n = 0; n < 4; ++n) four[n] = multiply_add(load(x[lane + n] + k), load(y[lane + n] + k), four[n]);
        if (whole < depth)
          for (int n = 0; n < 4; ++n)
            four[n] = multiply_add(load(x[lane + n] + whole, depth - whole), load(y[lane + n] + whole, depth - whole), four[n]);
        for (int n = 0; n < 4; ++n) sums[lane + n] = four[n];
      }
      float* out = p.out + batch * p.nnz * kArea + at;
      const Vec result = reduce_add_each(sums);
      store(out, p.accumulate ? result + load(out, count) : result, count);
    }
  });
}

// Wider blocks: outer products of two (depth, Size) panels, one register tile at a time.
template <int Size> void outer_products(const Product& p, const float* left, const float* right) {
  constexpr int kWidth = std::min(Size, kLanes), kVectors = std::min(Size / kWidth, 2);
  constexpr int kHeight = std::min(Size, kRegisters / 2 / kVectors);
  typedef float Row __attribute__((vector_size(kWidth * sizeof(float)), aligned(4), may_alias));
  const int64_t depth = p.depth;
  for_each_range(p, [&](int64_t batch, int64_t start, int64_t stop) {
    for (int64_t block = start; block < stop; ++block) {
      const int64_t row = batch * p.leads * p.block_rows + p.stacked_rows[block];
      const float* x = left + row * depth * Size;
      const float* y = right + (row / p.block_rows * p.block_columns + p.columns[block]) * depth * Size;
      float* out = p.out + (batch * p.nnz + block) * Size * Size;
      for (int j = 0; j < Size; j += kVectors * kWidth)
        for (int i = 0; i < Size; i += kHeight) {
          Row tile[kHeight][kVectors] = {};
          for (int64_t k = 0; k < depth; ++k) {
            Row across[kVectors];
            for (int v = 0; v < kVectors; ++v) {
              const float* source = y + k * Size + j + v * kWidth;
              if constexpr (kWidth == kLanes) across[v] = in_register(load(source));
              else std::memcpy(&across[v], source, sizeof(Row));
            }
#pragma GCC unroll 16
            for (int r = 0; r < kHeight; ++r)
              for (int v = 0; v < kVectors; ++v) tile[r][v] += x[k * Size + i + r] * across[v];
          }
#pragma GCC unroll 16
          for (int r = 0; r < kHeight; ++r) {
            Row* target = reinterpret_cast<Row*>(out + (i + r) * Size + j);
            for (int v = 0; v < kVectors; ++v) target[v] = p.accumulate ? target[v] + tile[r][v] : tile[r][v];
          }
        }
    }
  });
}

// One range of an operand as floats. A packed one is (matrices, ceil(rows / panel), depth, panel), padded with zeros.
Operand range_of(const Product& p, Operand source, int64_t start, int64_t panel) {
  source.data = static_cast<const Element*>(source.data) + start * source.step_stride;
  if (!source.room) return source;
  const int64_t step = panel == 1 ? 64 : panel, parts = (source.rows + step - 1) / step;
  const int64_t padded_rows = (source.rows + panel - 1) / panel * panel, matrices = p.batch * p.leads, depth = p.depth;
#pragma omp parallel for num_threads(p.threads) if (matrices * source.rows * depth > 1 << 15)
  for (int64_t task = 0; task < matrices * parts; ++task) {
    const int64_t first = task % parts * step, rows = std::min(step, source.rows - first);
    const Element* from = source.matrix<Element>(task / parts) + first * source.row_stride;
    float* to = source.room + (task / parts * padded_rows + first) * depth;
    if (rows < panel) std::fill_n(to, depth * panel, 0.0f);
    if (panel == 1) copy_matrix(from, source.row_stride, source.step_stride, rows, depth, to, depth);
    else copy_matrix(from, source.step_stride, source.row_stride, depth, rows, to, panel);
  }
  return {source.room, source.room, 1, source.rows, padded_rows * depth, 0, depth, 1};
}

}  // namespace

extern "C" void sampled_product(const Product* first, const Operand* left, const Operand* right, int64_t inner,
                                int64_t panel) {
  for (int64_t start = 0; start < inner; start += first->depth) {
    Product p = *first;
    p.depth = std::min(p.depth, inner - start), p.accumulate = start > 0;
    const Operand x = range_of(p, *left, start, panel), y = range_of(p, *right, start, panel);
    switch (p.block_size) {
      case 1: dot_products<1>(p, x, y); break;
      case 2: dot_products<2>(p, x, y); break;
      case 4: dot_products<4>(p, x, y); break;
      case 8: outer_products<8>(p, x.room, y.room); break;
      case 16: outer_products<16>(p, x.room, y.room); break;
      case 32: outer_products<32>(p, x.room, y.room); break;
      case 64: outer_products<64>(p, x.room, y.room); break;
      default: outer_products<128>(p, x.room, y.room);
    }
  }
}
