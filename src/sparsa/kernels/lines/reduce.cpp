// Row and column reductions, and their adjoint.
#include "lines.h"

using namespace sparsa;

namespace {

enum Kind { kSum, kAmax, kLogSumExp };  // the order of KINDS in reference.py

SPARSA_INLINE float reduce_run(const Run& run, int64_t kind) {
  if (kind == kSum) return run.sum();
  const float peak = run.peak();
  if (kind == kLogSumExp) return shift_for(peak) + std::log(run.sum_of_exp(shift_for(peak)));
  auto only_nan = [](Vec x) { return x == x ? Vec{} : x; };
  return peak + run.sum(only_nan(run.tail), [&](int64_t at) { return only_nan(load(run.data + at)); });
}

}  // namespace

extern "C" int reduce_lines(const Lines* lines, const Element* values, int64_t kind, float* out) {
  const float neutral = kind == kSum ? 0.0f : -kInfinity;
  return for_each_strip(*lines, [&](const Strip& strip, Buffer& buffer) {
    const float* source = reinterpret_cast<const float*>(values);
    if (strip.in_place()) {
      source += strip.first_element() + strip.start;
    } else {
      float* copy = buffer.reserve(strip.height * strip.pitch());
      strip.gather(values, copy, neutral);
      source = copy;
    }
    for (int64_t row = 0; row < strip.height; ++row, source += strip.pitch())
      if (const int64_t index = strip.dense_index(row); index >= 0)
        out[index] = strip.length() ? reduce_run(Run(source, strip.length(), neutral), kind) : neutral;
  });
}

extern "C" int spread_lines(const Lines* lines, const Element* numbers, Element* out) {
  return for_each_strip(*lines, [&](const Strip& strip, Buffer&) {
    Element own[kLanes] = {};
    for (int64_t row = 0; row < strip.height; ++row)
      if (const int64_t index = strip.dense_index(row); index >= 0) own[row] = numbers[index];
    strip.visit(
        [&](int64_t element, auto bits, int64_t) {
          for (int row = 0; row < kLanes; ++row) {
            const Vec filled = lines->order ? load(own) : broadcast(to_scalar(own[row]));
            store(out + element + row * lines->block_size, select_by_bits(bits(row), filled, Vec{}));
          }
        },
        [&](int64_t element, bool present, int64_t row, int64_t) { out[element] = present ? own[row] : Element{}; });
  });
}
