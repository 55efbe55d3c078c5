// The operators over lines for single entries in float64. Complex types have sums and their adjoint.
#include "common/scalars.h"

using namespace sparsa;

// Filled by cpu.py; common/lines.py describes the tables.
struct Lines {
  const int32_t *offsets, *order;
  int64_t count, nnz, batch, threads;
};

namespace {

enum Kind { kSum, kAmax, kLogSumExp };  // the order of KINDS in reference.py
constexpr int64_t kExpCost = 8;

struct Line {
  const int32_t* order;
  int64_t first, start, stop;

  // These pass the place of each of its entries among the values.
  template <class Visit> void each(Visit visit) const {
    for (int64_t at = start; at < stop; ++at) visit(first + (order ? order[at] : at));
  }
  template <class Term> __attribute__((always_inline)) Sum sum(Term term) const {
    if (order) return sum_of(start, stop, [&](int64_t at) { return term(first + order[at]); });
    return sum_of(first + start, first + stop, term);
  }
};

// Calls body(line, the place of its number).
template <class Body> void for_each_line(const Lines lines, int64_t cost, Body body) {
  cost *= lines.batch * (lines.nnz + lines.count);
  for_each_run(lines.batch, lines.count, cost, lines.threads, [=](int64_t item, int64_t start, int64_t stop) {
    for (int64_t line = start; line < stop; ++line)
      body(Line{lines.order, item * lines.nnz, lines.offsets[line], lines.offsets[line + 1]}, item * lines.count + line);
  });
}

#if !IS_COMPLEX
// NaN beats numbers.
double peak_of(const Line& line, const double* values) {
  double peak = -__builtin_inf();
  bool has_nan = false;
  line.each([&](int64_t at) { peak = values[at] > peak ? values[at] : peak, has_nan |= values[at] != values[at]; });
  return has_nan ? __builtin_nan("") : peak;
}

// What to subtract before exponentiating.
double shift_of(const Line& line, const double* values) {
  const double peak = peak_of(line, values);
  return __builtin_isinf(peak) ? 0 : peak;
}
#endif

}  // namespace

extern "C" void reduce_lines(const Lines* lines, const Element* values, int64_t kind, Element* out) {
  if (kind == kSum)
    return for_each_line(*lines, 1, [=](const Line& line, int64_t number) {
      out[number] = Element(line.sum([=](int64_t at) { return Sum(values[at]); }));
    });
#if !IS_COMPLEX
  for_each_line(*lines, kind == kAmax ? 1 : kExpCost, [=](const Line& line, int64_t number) {
    if (kind == kAmax) return void(out[number] = peak_of(line, values));
    const double shift = shift_of(line, values);
    out[number] = shift + __builtin_log(line.sum([=](int64_t at) { return __builtin_exp(values[at] - shift); }));
  });
#endif
}

extern "C" void spread_lines(const Lines* lines, const Element* numbers, Element* out) {
  for_each_line(*lines, 1, [=](const Line& line, int64_t number) {
    line.each([=, own = numbers[number]](int64_t at) { out[at] = own; });
  });
}

#if !IS_COMPLEX
extern "C" void softmax_forward(const Lines* lines, const double* values, int64_t log, double* out) {
  for_each_line(*lines, kExpCost, [=](const Line& line, int64_t) {
    const double shift = shift_of(line, values);
    double total = line.sum([=](int64_t at) { return out[at] = __builtin_exp(values[at] - shift); });
    if (total == 0) total = 1;  // A line that holds only minus infinity must not become NaN.
    if (log) line.each([=, offset = __builtin_log(total)](int64_t at) { out[at] = values[at] - shift - offset; });
    else line.each([=](int64_t at) { out[at] /= total; });
  });
}

extern "C" void softmax_backward(const Lines* lines, const double* grad, const double* result, int64_t log, double* out) {
  for_each_line(*lines, log ? kExpCost : 2, [=](const Line& line, int64_t) {
    const double total = line.sum([=](int64_t at) { return log ? grad[at] : grad[at] * result[at]; });
    line.each([=](int64_t at) {
      out[at] = log ? grad[at] - __builtin_exp(result[at]) * total : (grad[at] - total) * result[at];
    });
  });
}
#endif
