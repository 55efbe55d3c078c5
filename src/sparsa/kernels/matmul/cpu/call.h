// The arguments of sparse @ dense, how its rows are shared among threads, and its epilogue.
#pragma once

#include <algorithm>
#include <cmath>

#include "common/simd.h"

namespace sparsa {

using Element = ELEMENT;
using Scalar = ScalarOf<Element>;
using Lanes = VecOf<Element>;
constexpr int kWidth = kLanesOf<Element>;

// Filled by _describe in launches.py; see problem.py for the meanings.
struct Call {
  const int32_t *offsets, *columns, *order;
  const Element *values, *dense, *bias, *residual;
  Element* out;
  int64_t block_size, transposed, values_batch, activation;
  int64_t batch, leads, height, features, depth;
  int64_t dense_batch, dense_lead, dense_row, dense_feature, out_row, out_feature;
  int64_t threads;

  int64_t block_rows() const { return (height + block_size - 1) / block_size; }
  int64_t block_of(int64_t entry) const { return order ? order[entry] : entry; }
};

// One batch entry's leading entry.
struct Matrix {
  const int32_t* offsets;
  const Element *values, *dense;
  int64_t out;  // An offset, into the residual as well.

  Matrix(const Call& call, int64_t index)
      : offsets(call.offsets + index % call.leads * call.block_rows()),
        values(call.values + index / call.leads * call.values_batch),
        dense(call.dense + index / call.leads * call.dense_batch + index % call.leads * call.dense_lead),
        out(index * call.height * call.features) {}
};

// The first row of one of `parts` runs of about equal work. Runs start on a block and on a cache line of the result.
inline int64_t first_row(const Call& call, const Matrix& matrix, int64_t part, int64_t parts) {
  if (part == 0 || part == parts) return part ? call.height : 0;
  const auto work_before = [&](int64_t row) {
    return matrix.offsets[row] - matrix.offsets[0] + 2 * row / call.block_size;
  };
  const int64_t wanted = work_before(call.block_rows()) * part / parts;
  int64_t low = 0, high = call.block_rows();
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (work_before(middle) < wanted) low = middle + 1;
    else high = middle;
  }
  return std::min(call.height, low * call.block_size / 16 * 16);
}

// Calls work(matrix number, panel, first row, stop row) in parallel. Threads share a panel, so that it stays in cache.
template <class Work> void for_each_run(const Call& call, int64_t panels, int64_t runs_per_thread, Work work) {
  const int64_t wholes = call.batch * call.leads * panels;
  const int64_t parts = call.threads == 1 ? 1 : (call.threads * runs_per_thread + wholes - 1) / wholes;
#pragma omp parallel for schedule(dynamic) num_threads(call.threads) if (call.threads > 1)
  for (int64_t item = 0; item < wholes * parts; ++item) {
    const int64_t index = item / parts / panels, part = item % parts;
    const Matrix matrix(call, index);
    work(index, item / parts % panels, first_row(call, matrix, part, parts), first_row(call, matrix, part + 1, parts));
  }
}

inline DoubleVec sigmoid(DoubleVec x) {
  for (int lane = 0; lane < kLanesOf<double>; ++lane) x[lane] = 1 / (1 + std::exp(-x[lane]));
  return x;
}

inline DoubleVec normal_probability(DoubleVec x) {
  for (int lane = 0; lane < kLanesOf<double>; ++lane) x[lane] = 0.5 * std::erfc(-x[lane] * M_SQRT1_2);
  return x;
}

// Abramowitz and Stegun's formula 26.2.17, whose absolute error is below 7.5e-8.
inline Vec normal_probability(Vec x) {
  const Vec t = 1.0f / (1.0f + 0.2316419f * absolute(x));
  Vec series = broadcast(1.330274429f);
  for (float term : {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f})
    series = multiply_add(series, t, broadcast(term));
  const Vec tail = exp(-0.5f * x * x) * 0.3989422804f * t * series;
  return x < 0 ? tail : 1.0f - tail;
}

// Numbered as in problem.py.
inline Lanes activate(Lanes x, int64_t activation) {
  switch (activation) {
    case 1: return x < 0 ? Lanes{} : x;
    case 2: return x * normal_probability(x);
    case 3: return x * sigmoid(Scalar(1.5957691216057308) * (x + Scalar(0.044715) * x * x * x));
    default: return x * sigmoid(x);
  }
}

// Stores `count` consecutive results, given their sums with the bias added.
SPARSA_INLINE void finish(const Call& call, Lanes sums, int64_t offset, int64_t count) {
  if (call.activation) sums = activate(sums, call.activation);
  if (call.residual) sums += load(call.residual + offset, count);
  store(call.out + offset, sums, count);
}

SPARSA_INLINE void transpose(DoubleVec (&rows)[kLanesOf<double>]) {
  for (int row = 0; row < kLanesOf<double>; ++row)
    for (int lane = 0; lane < row; ++lane) {
      const double below = rows[row][lane];
      rows[row][lane] = rows[lane][row];
      rows[lane][row] = below;
    }
}

}  // namespace sparsa
