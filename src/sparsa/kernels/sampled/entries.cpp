// The sampled product for single entries of any real or complex type.
#include "common/scalars.h"

using namespace sparsa;

// A (major, minor, rows, depth) array whose last dimension is contiguous.
struct Operand {
  const Element* data;
  int64_t minor_count, major_stride, minor_stride, row_stride;

  const Element* matrix(int64_t index) const {
    return data + index / minor_count * major_stride + index % minor_count * minor_stride;
  }
};

extern "C" void sampled_product(const int32_t* offsets, const int32_t* columns, const Operand* left, const Operand* right,
                                Element* out, int64_t batch, int64_t leads, int64_t height, int64_t depth, int64_t threads) {
  const int64_t nnz = offsets[leads * height], left_row = left->row_stride, right_row = right->row_stride;
  for_each_run(batch * leads, height, batch * nnz * depth, threads, [=](int64_t matrix, int64_t start, int64_t stop) {
    const int32_t* bounds = offsets + matrix % leads * height;
    const Element *a = left->matrix(matrix), *b = right->matrix(matrix);
    Element* values = out + matrix / leads * nnz;
    for (int64_t row = start; row < stop; ++row)
      for (int64_t at = bounds[row]; at < bounds[row + 1]; ++at) {
        const Element *x = a + row * left_row, *y = b + columns[at] * right_row;
        values[at] = Element(sum_of(0, depth, [=](int64_t k) { return Sum(x[k]) * Sum(y[k]); }));
      }
  });
}
