// Sparse @ sparse for single entries, a row of the result at a time. Each thread has one dense row as its scratch.
#include <cstdlib>

#include "common/scalars.h"
#include "intersect.h"

using namespace sparsa;

namespace {

// The rows of a matrix, or of its transpose. Filled by cpu.py.
struct Rows {
  Element* values;
  const int32_t *offsets, *columns, *order;
  int64_t nnz, height, width;

  Element& value(int64_t batch, int64_t entry) const { return values[batch * nnz + (order ? order[entry] : entry)]; }
  const int32_t* begin(int64_t row) const { return columns + offsets[row]; }
  const int32_t* end(int64_t row) const { return columns + offsets[row + 1]; }
};

// Calls work(batch, stacked row, scratch) for each row that has entries. Returns 1 if memory ran out, else 0.
template <class Scratch, class Work>
int for_each_row(const Rows& out, int64_t batch, int64_t rows, int64_t scratch_size, int64_t threads, Work work) {
  const int64_t chunk = batch * rows / (32 * threads) + 1;
  int failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed)
  {
    Scratch* scratch = static_cast<Scratch*>(std::calloc(scratch_size + 1, sizeof(Scratch)));
    failed = !scratch;
#pragma omp for schedule(dynamic, chunk)
    for (int64_t n = 0; n < batch * rows; ++n) {
      const int64_t item = n < rows ? 0 : n / rows, row = n - item * rows;
      if (scratch && out.begin(row) < out.end(row)) work(item, row, scratch);
    }
    std::free(scratch);
  }
  return failed;
}

// A dense row is not worth its memory if it is far longer than the operands.
bool repays_dense_row(int64_t length, const Rows& left, const Rows& right, const Rows& out) {
  return length <= 4096 + 2 * (left.nnz + right.nnz + out.nnz);
}

}  // namespace

// Adds up multiples of the right factor's rows. Terms outside the result's pattern land where nothing reads them.
extern "C" int by_rows(const Rows* a, const Rows* b, const Rows* c, int64_t batch, int64_t rows, int64_t threads) {
  const Rows left = *a, right = *b, out = *c;
  const bool dense = repays_dense_row(out.width, left, right, out);
  return for_each_row<Sum>(out, batch, rows, dense ? out.width : out.nnz, threads, [=](int64_t item, int64_t row, Sum* sums) {
    const int32_t *first = out.begin(row), *last = out.end(row);
    const auto sum_at = [&](const int32_t* column) -> Sum& { return sums[dense ? *column : column - first]; };
    for (const int32_t* column = first; column < last; ++column) sum_at(column) = Sum{};
    const int64_t top = row < left.height ? 0 : row / left.height * right.height;
    for (int64_t entry = left.offsets[row]; entry < left.offsets[row + 1]; ++entry) {
      const Sum factor = Sum(left.value(item, entry));
      const int64_t inner = top + left.columns[entry], start = right.offsets[inner], stop = right.offsets[inner + 1];
      if (dense && stop - start <= kMuchLonger * (last - first)) {
#pragma GCC unroll 4
        for (int64_t at = start; at < stop; ++at) sums[right.columns[at]] += factor * Sum(right.value(item, at));
      } else {
        intersect(first, last, right.begin(inner), right.end(inner), [&](const int32_t* column, const int32_t* at) {
          sum_at(column) += factor * Sum(right.value(item, at - right.columns));
        });
      }
    }
    for (const int32_t* column = first; column < last; ++column) out.value(item, column - out.columns) = Element(sum_at(column));
  });
}

// Takes the dot product of a left row with each wanted row of `b`, which is the right factor's transpose.
extern "C" int by_dots(const Rows* a, const Rows* b, const Rows* c, int64_t batch, int64_t rows, int64_t threads) {
  const Rows left = *a, right = *b, out = *c;
  const bool dense = repays_dense_row(left.width, left, right, out);
  return for_each_row<int32_t>(out, batch, rows, dense * left.width, threads, [=](int64_t item, int64_t row, int32_t* ends) {
    // One past each column's entry. What other rows left there lies outside this row's range, so it needs no clearing.
    const int64_t first = left.offsets[row], last = left.offsets[row + 1];
    for (int64_t entry = first; dense && entry < last; ++entry) ends[left.columns[entry]] = entry + 1;
    const int64_t top = row < left.height ? 0 : row / left.height * right.height;
    for (int64_t entry = out.offsets[row]; entry < out.offsets[row + 1]; ++entry) {
      const int64_t line = top + out.columns[entry], start = right.offsets[line], stop = right.offsets[line + 1];
      Sum sum{};
      if (dense && stop - start <= kMuchLonger * (last - first)) {
        for (int64_t at = start; at < stop; ++at)
          if (const int64_t end = ends[right.columns[at]]; first < end && end <= last)
            sum += Sum(left.value(item, end - 1)) * Sum(right.value(item, at));
      } else {
        intersect(left.begin(row), left.end(row), right.begin(line), right.end(line), [&](const int32_t* x, const int32_t* y) {
          sum += Sum(left.value(item, x - left.columns)) * Sum(right.value(item, y - right.columns));
        });
      }
      out.value(item, entry) = Element(sum);
    }
  });
}
