// Rows or columns chosen by a list. Its numbers may repeat, and count from the end if they are negative.
#pragma once

#include "sorting.h"

extern "C" int take_rows(const int32_t* offsets, const int32_t* columns, int64_t leads, int64_t height, int64_t,
                         const int64_t* lines, int64_t count, int64_t* total, int32_t* out_offsets, int32_t* out_columns,
                         int32_t* sources) {
  for (int64_t lead = 0, row = 0; lead < leads; ++lead, offsets += height)
    for (int64_t n = 0; n < count; ++n, ++row) {
      const int64_t line = lines[n] + (lines[n] < 0) * height;
      const int32_t start = offsets[line], length = offsets[line + 1] - start;
      if (!out_columns) out_offsets[row + 1] = length;
      else
        for (int64_t at = 0, first = out_offsets[row]; at < length; ++at)
          out_columns[first + at] = columns[start + at], sources[first + at] = start + at;
    }
  if (!out_columns) *total = sparsa::accumulate(out_offsets, leads * count);
  return sparsa::kDone;
}

extern "C" int take_columns(const int32_t* offsets, const int32_t* columns, int64_t leads, int64_t height, int64_t width,
                            const int64_t* lines, int64_t count, int64_t* total, int32_t* out_offsets,
                            int32_t* out_columns, int32_t* sources) {
  using namespace sparsa;
  const int64_t rows = leads * height;
  const auto line = [=](int64_t n) { return lines[n] + (lines[n] < 0) * width; };
  const Scratch<int32_t> starts(width), targets(count);
  if (!starts || !targets) return kNoMemory;
  for (int64_t n = 0; n < count; ++n) ++starts[line(n)];
  if (!out_columns) {
    int64_t sum = out_offsets[0] = 0;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t at = offsets[row], stop = offsets[row + 1]; at < stop; ++at) sum += starts[columns[at]];
      out_offsets[row + 1] = int32_t(sum);
    }
    *total = sum;
    return kDone;
  }

  // Column c goes to each of targets[starts[c] : starts[c + 1]].
  bool ascends = true;
  for (int64_t column = 0; column < width; ++column) starts[column + 1] += starts[column];
  for (int64_t n = count - 1; n >= 0; --n) targets[--starts[line(n)]] = n, ascends &= n == 0 || line(n - 1) < line(n);
  // An entry is written even if it is not wanted, and then overwritten, which spares a branch.
  for (int64_t at = 0, next = 0, end = *total; next < end; ++at) {
    const int64_t start = starts[columns[at]], copies = starts[columns[at] + 1] - start;
    out_columns[next] = targets[start], sources[next] = at;
    for (int64_t copy = 1; copy < copies; ++copy) out_columns[next + copy] = targets[start + copy], sources[next + copy] = at;
    next += copies;
  }
  if (ascends) return kDone;
  const Scratch<int64_t> keys(count + kSortedAtOnce);
  if (!keys) return kNoMemory;
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t first = out_offsets[row], length = out_offsets[row + 1] - first;
    if (length < 2) continue;
    for (int64_t at = 0; at < length; ++at) keys[at] = key_of(out_columns[first + at], sources[first + at]);
    write_sorted(keys, length, out_columns + first, sources + first);
  }
  return kDone;
}
