// Walking the rows or the columns of a pattern ("lines") as contiguous runs of floats.
#pragma once

#include <algorithm>
#include <cmath>
#include <memory>
#include <new>

#include "common/simd.h"

namespace sparsa {

using Element = ELEMENT;

// Filled by cpu.py; common/lines.py describes the tables.
struct Lines {
  const int32_t *offsets, *order, *bitmap_ids;
  const uint32_t* bitmaps;
  int64_t block_size, block_lines, nnz, extent, batch, threads;
};

// Up to kLanes neighbouring lines of one block line. They are copied out together, so that blocks are read by vectors.
struct Strip {
  const Lines& lines;
  int64_t batch, block_line, first_place, height, start, stop;

  int64_t length() const { return (stop - start) * lines.block_size; }
  int64_t pitch() const { return length() + kLanes; }  // the excess keeps the lines out of each other's cache sets
  int64_t first_element() const { return batch * lines.nnz * lines.block_size * lines.block_size; }

  // Float32 CSR rows need no copy.
  bool in_place() const { return std::is_same_v<Element, float> && lines.block_size == 1 && !lines.order; }

  // Where line `row` of the strip lies in a dense (batch, leads, extent) array, or -1 past the edge.
  int64_t dense_index(int64_t row) const {
    const int64_t size = lines.block_size;
    if (size == 1) return batch * lines.block_lines + block_line;
    const int64_t per_lead = (lines.extent + size - 1) / size, index = block_line % per_lead * size + first_place + row;
    return index < lines.extent ? (batch * lines.block_lines + block_line) / per_lead * lines.extent + index : -1;
  }

  // Calls vectors(element, bits, position) for each square of kLanes x kLanes entries, where bits(r) marks what is
  // present in its row r; or, for smaller blocks, scalar(element, present, row, position) for each entry.
  template <class Vectors, class Scalar> SPARSA_INLINE void visit(Vectors vectors, Scalar scalar) const {
    const int64_t size = lines.block_size, words = (size + 31) / 32;
    for (int64_t slot = start; slot < stop; ++slot) {
      const int64_t block = lines.order ? lines.order[slot] : slot, id = lines.bitmap_ids ? lines.bitmap_ids[block] : -1;
      const int64_t base = first_element() + block * size * size, position = (slot - start) * size;
      auto bits = [&](int64_t i, int64_t j) { return id < 0 ? ~0u : lines.bitmaps[(id * size + i) * words + j / 32] >> j % 32; };
      if (size >= kLanes) {
        for (int64_t along = 0; along < size; along += kLanes) {
          const int64_t i = lines.order ? along : first_place, j = lines.order ? first_place : along;
          vectors(base + i * size + j, [&](int row) { return bits(i + row, j); }, position + along);
        }
      } else if (size == 1) {
        scalar(base, true, 0, position);
      } else {
        for (int64_t row = 0; row < size; ++row)
          for (int64_t along = 0; along < size; ++along) {
            const int64_t i = lines.order ? along : row, j = lines.order ? row : along;
            scalar(base + i * size + j, bits(i, j) & 1, row, position + along);
          }
      }
    }
  }

  // Copies the lines to `buffer`, pitch() apart, with `neutral` at absent positions.
  void gather(const Element* values, float* buffer, float neutral) const {
    const int64_t size = lines.block_size, step = pitch();
    visit(
        [&](int64_t element, auto bits, int64_t position) {
          Vec square[kLanes];
          for (int row = 0; row < kLanes; ++row)
            square[row] = select_by_bits(bits(row), load(values + element + row * size), broadcast(neutral));
          if (lines.order) transpose(square);
          for (int row = 0; row < kLanes; ++row) store(buffer + row * step + position, square[row]);
        },
        [&](int64_t element, bool present, int64_t row, int64_t position) {
          buffer[row * step + position] = present ? to_scalar(values[element]) : neutral;
        });
  }

  // The reverse of gather; absent positions become 0.
  void scatter(const float* buffer, Element* values) const {
    const int64_t size = lines.block_size, step = pitch();
    visit(
        [&](int64_t element, auto bits, int64_t position) {
          Vec square[kLanes];
          for (int row = 0; row < kLanes; ++row) square[row] = load(buffer + row * step + position);
          if (lines.order) transpose(square);
          for (int row = 0; row < kLanes; ++row)
            store(values + element + row * size, select_by_bits(bits(row), square[row], Vec{}));
        },
        [&](int64_t element, bool present, int64_t row, int64_t position) {
          values[element] = from_scalar<Element>(present ? buffer[row * step + position] : 0.0f);
        });
  }
};

// A thread's growing scratch space.
class Buffer {
 public:
  float* reserve(int64_t count) {
    if (count > capacity_) {
      vectors_.reset(new Vec[count * 2 / kLanes + 1]);
      capacity_ = count * 2;
    }
    return reinterpret_cast<float*>(vectors_.get());
  }

 private:
  std::unique_ptr<Vec[]> vectors_;
  int64_t capacity_ = 0;
};

// Calls body(strip, buffer) on every strip, in tasks of about equal work. Returns 1 if memory ran out, else 0.
template <class Body> int for_each_strip(const Lines& lines, Body body) {
  constexpr int64_t kLineCost = 16, kTaskCost = 1 << 15;
  const int64_t size = lines.block_size, height = std::min<int64_t>(size, kLanes), strips = size / height;
  auto cost_before = [&](int64_t line) { return (lines.offsets[line] * size + line * kLineCost) * height; };
  auto first_line_costing = [&](int64_t cost) {
    int64_t low = 0, high = lines.block_lines;
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (cost_before(middle) < cost) low = middle + 1;
      else high = middle;
    }
    return low;
  };
  const int64_t cost = cost_before(lines.block_lines), ranges = cost / kTaskCost + 1;
  int failed = 0;
#pragma omp parallel num_threads(lines.threads) if (cost * strips * lines.batch > kTaskCost) reduction(| : failed)
  {
    Buffer buffer;
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < lines.batch * ranges * strips; ++task) {
      const int64_t batch = task / strips / ranges, range = task / strips % ranges, place = task % strips * height;
      const int64_t end = first_line_costing((range + 1) * kTaskCost);
      try {
        for (int64_t line = first_line_costing(range * kTaskCost); line < end; ++line)
          body(Strip{lines, batch, line, place, height, lines.offsets[line], lines.offsets[line + 1]}, buffer);
      } catch (const std::bad_alloc&) {
        failed = 1;
      }
    }
  }
  return failed;
}

// A non-empty run of floats. Its last 1 to kLanes entries stay in a register: most rows of a graph have no others.
struct Run {
  const float* data;
  int64_t body, rest;
  Vec tail;

  SPARSA_INLINE Run(const float* source, int64_t length, float neutral)
      : data(source), body((length - 1) & -int64_t{kLanes}), rest(length - body),
        tail(select_by_bits((1u << rest) - 1, load(source + body, rest), broadcast(neutral))) {}

  // NaN may or may not show.
  SPARSA_INLINE float peak() const {
    Vec peaks = tail;
    for (int64_t at = 0; at < body; at += kLanes) peaks = maximum(peaks, load(data + at));
    return reduce_max(peaks);
  }

  // The sum of `last` and of term(at) over the body, in two levels so that long runs stay accurate.
  template <class Term> SPARSA_INLINE float sum(Vec last, Term term) const {
    for (int64_t at = 0; at < body;) {
      Vec part{};
      for (const int64_t end = std::min(body, at + 64 * kLanes); at < end; at += kLanes) part += term(at);
      last += part;
    }
    return reduce_add(last);
  }

  SPARSA_INLINE float sum() const {
    return sum(tail, [&](int64_t at) { return load(data + at); });
  }

  SPARSA_INLINE float sum_of_exp(float shift) const {
    return sum(exp(tail - shift), [&](int64_t at) { return exp(load(data + at) - shift); });
  }
};

// What to subtract before exponentiating.
SPARSA_INLINE float shift_for(float peak) { return std::isinf(peak) ? 0.0f : peak; }

}  // namespace sparsa
