// Sparse @ dense for single entries of any real or complex type, with no epilogue.
#include "common/scalars.h"

using namespace sparsa;

// Filled by launches.py; see problem.py for the meanings. The dense operand's features are contiguous.
struct Call {
  const int32_t *offsets, *columns, *order;
  const Element *values, *dense;
  Element* out;
  int64_t values_batch, batch, leads, height, features;
  int64_t dense_batch, dense_lead, dense_row, out_row, out_feature, threads;
};

namespace {

constexpr int64_t kPanel = 64;

// `value(entry)` reads the sparse operand, and `x` and `out` belong to its matrix.
template <class Value>
void multiply_rows(const Call call, const int32_t* offsets, Value value, const Element* x, Element* out, int64_t start,
                   int64_t stop) {
  if (call.features == 1 && call.dense_row == 1) {
    for (int64_t row = start; row < stop; ++row)
      out[row * call.out_row] = Element(
          sum_of(offsets[row], offsets[row + 1], [&](int64_t at) { return value(at) * Sum(x[call.columns[at]]); }));
    return;
  }
  for (int64_t row = start; row < stop; ++row)
    for (int64_t first = 0; first < call.features; first += kPanel) {
      const int64_t count = call.features - first < kPanel ? call.features - first : kPanel;
      Sum sums[kPanel];
      for (int64_t n = 0; n < count; ++n) sums[n] = Sum{};
      for (int64_t at = offsets[row]; at < offsets[row + 1]; ++at) {
        const Sum factor = value(at);
        const Element* source = x + call.columns[at] * call.dense_row + first;
        for (int64_t n = 0; n < count; ++n) sums[n] += factor * Sum(source[n]);
      }
      for (int64_t n = 0; n < count; ++n) out[row * call.out_row + (first + n) * call.out_feature] = Element(sums[n]);
    }
}

}  // namespace

extern "C" void multiply(const Call* arguments) {
  const Call call = *arguments;
  const int64_t cost = call.batch * (call.offsets[call.leads * call.height] + call.leads * call.height) * call.features;
  for_each_run(call.batch * call.leads, call.height, cost, call.threads, [&](int64_t matrix, int64_t start, int64_t stop) {
    const int64_t item = matrix / call.leads, lead = matrix % call.leads;
    const int32_t *offsets = call.offsets + lead * call.height, *order = call.order;
    const Element* values = call.values + item * call.values_batch;
    const Element* x = call.dense + item * call.dense_batch + lead * call.dense_lead;
    Element* out = call.out + matrix * call.height * call.features;
    if (order) multiply_rows(call, offsets, [=](int64_t at) { return Sum(values[order[at]]); }, x, out, start, stop);
    else multiply_rows(call, offsets, [=](int64_t at) { return Sum(values[at]); }, x, out, start, stop);
  });
}
