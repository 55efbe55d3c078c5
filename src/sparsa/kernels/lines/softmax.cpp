// Softmax, log-softmax and their gradients. Each routine may write over its first input.
#include "lines.h"

using namespace sparsa;

namespace {

// A line that holds only minus infinity sums to 0, and must not become NaN.
SPARSA_INLINE float divisor(float total) { return total == 0 ? 1.0f : total; }

SPARSA_INLINE void softmax(const float* source, int64_t length, float* out) {
  const Run x(source, length, -kInfinity);
  const float shift = shift_for(x.peak());
  const Vec tail = exp(x.tail - shift);
  const float scale = 1 / divisor(x.sum(tail, [&](int64_t at) {
    const Vec weights = exp(load(source + at) - shift);
    store(out + at, weights);
    return weights;
  }));
  for (int64_t at = 0; at < x.body; at += kLanes) store(out + at, load(out + at) * scale);
  store(out + x.body, tail * scale, x.rest);
}

SPARSA_INLINE void log_softmax(const float* source, int64_t length, float* out) {
  const Run x(source, length, -kInfinity);
  const float shift = shift_for(x.peak()), log_total = std::log(divisor(x.sum_of_exp(shift)));
  for (int64_t at = 0; at < x.body; at += kLanes) store(out + at, load(source + at) - shift - log_total);
  store(out + x.body, x.tail - shift - log_total, x.rest);
}

SPARSA_INLINE void gradient(const float* grad, const float* result, int64_t length, bool log, float* out) {
  const Run g(grad, length, 0.0f), y(result, length, 0.0f);
  const float total = log ? g.sum() : g.sum(g.tail * y.tail, [&](int64_t at) { return load(grad + at) * load(result + at); });
  auto finish = [&](Vec upstream, Vec value) { return log ? upstream - exp(value) * total : value * (upstream - total); };
  for (int64_t at = 0; at < g.body; at += kLanes) store(out + at, finish(load(grad + at), load(result + at)));
  store(out + g.body, finish(g.tail, y.tail), g.rest);
}

// Calls routine(x, y, length, out) on the floats of every non-empty line. `y` may be null.
template <class Routine>
int map_lines(const Lines& lines, const Element* x, const Element* y, float neutral, Element* out, Routine routine) {
  return for_each_strip(lines, [&](const Strip& strip, Buffer& buffer) {
    const int64_t length = strip.length(), pitch = strip.pitch(), area = strip.height * pitch;
    if (length == 0) return;
    if constexpr (std::is_same_v<Element, float>) {
      const int64_t first = strip.first_element() + strip.start;
      if (strip.in_place()) return routine((const float*)x + first, y ? (const float*)y + first : nullptr, length, (float*)out + first);
    }
    float* copy = buffer.reserve(y ? 2 * area : area);
    strip.gather(x, copy, neutral);
    if (y) strip.gather(y, copy + area, 0.0f);
    for (int64_t at = 0; at < area; at += pitch) routine(copy + at, y ? copy + area + at : nullptr, length, copy + at);
    strip.scatter(copy, out);
  });
}

}  // namespace

extern "C" int softmax_forward(const Lines* lines, const Element* values, int64_t log, Element* out) {
  return map_lines(*lines, values, nullptr, -kInfinity, out, [=](const float* x, const float*, int64_t length, float* to) {
    if (log) log_softmax(x, length, to);
    else softmax(x, length, to);
  });
}

extern "C" int softmax_backward(const Lines* lines, const Element* grad, const Element* result, int64_t log, Element* out) {
  return map_lines(*lines, grad, result, 0.0f, out, [=](const float* g, const float* y, int64_t length, float* to) {
    gradient(g, y, length, log, to);
  });
}
