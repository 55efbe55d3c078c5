// Builds CSR structures from others. compiled.py describes each routine.
//
// A product or a selection is called twice: with no `out_columns` to find the offsets and their `total`, and then to fill.
#include "products.h"
#include "selection.h"

using namespace sparsa;

extern "C" int transpose(const int32_t* offsets, const int32_t* columns, int64_t leads, int64_t height, int64_t width,
                         int32_t* out_offsets, int32_t* out_columns, int32_t* order) {
  std::fill_n(out_offsets, leads * width + 1, 0);
  for (int64_t lead = 0; lead < leads; ++lead, offsets += height) {
    int32_t* next = out_offsets + lead * width + 1;  // Each column's cursor ends up as the next one's offset.
    for (int64_t at = offsets[0], stop = offsets[height]; at < stop; ++at) ++next[columns[at]];
    for (int64_t column = 0, start = offsets[0]; column < width; ++column) {
      const int32_t count = next[column];
      next[column] = start, start += count;
    }
    for (int64_t row = 0; row < height; ++row)
      for (int64_t at = offsets[row], stop = offsets[row + 1]; at < stop; ++at) {
        const int32_t place = next[columns[at]]++;
        out_columns[place] = row, order[place] = at;
      }
  }
  return kDone;
}

// Counting sorts by column and then by row. No branch depends on a row's length, but the entries must fit in the cache.
static int by_counting(const int64_t* rows, const int64_t* columns, int64_t count, int64_t height, int64_t width,
                       int64_t* total, int32_t* out_offsets, int32_t* out_columns, int32_t* places) {
  const Scratch<int32_t> row_starts(height), column_starts(width), sources(count);
  if (!row_starts || !column_starts || !sources) return kNoMemory;
  for (int64_t n = 0; n < count; ++n) ++row_starts[rows[n] + 1], ++column_starts[columns[n] + 1];
  accumulate(row_starts, height), accumulate(column_starts, width);
  for (int64_t n = 0; n < count; ++n) places[column_starts[columns[n]]++] = n;
  for (int64_t at = 0; at < count; ++at) sources[row_starts[rows[places[at]]]++] = places[at];
  std::fill_n(out_offsets, height + 1, 0);
  int64_t distinct = 0;
  for (int64_t at = 0, previous = -1; at < count; ++at) {
    const int64_t n = sources[at], key = rows[n] * width + columns[n];
    distinct += key != previous, previous = key;
    out_columns[distinct - 1] = columns[n], places[n] = distinct - 1, out_offsets[rows[n] + 1] = distinct;
  }
  for (int64_t row = 0; row < height; ++row) out_offsets[row + 1] = std::max(out_offsets[row], out_offsets[row + 1]);
  *total = distinct;
  return kDone;
}

// `out_columns` has room for all the entries. Returns in `total` how many are distinct. Refuses any outside the shape.
extern "C" int from_coordinates(const int64_t* rows, const int64_t* columns, int64_t count, uint64_t height, uint64_t width,
                                int64_t* total, int32_t* out_offsets, int32_t* out_columns, int32_t* places) {
  int64_t outside = 0;
  for (int64_t n = 0; n < count; ++n) outside += (uint64_t(rows[n]) >= height) | (uint64_t(columns[n]) >= width);
  if (outside) return kRefused;
  if (count <= 1 << 17 && width <= 4 * uint64_t(count))
    return by_counting(rows, columns, count, height, width, total, out_offsets, out_columns, places);
  const Scratch<int64_t> keys(count + kSortedAtOnce);
  const Scratch<int32_t> sources(count);
  if (!keys || !sources) return kNoMemory;
  std::fill_n(out_offsets, height + 1, 0);
  for (int64_t n = 0; n < count; ++n) ++out_offsets[rows[n] + 1];
  accumulate(out_offsets, height);
  for (int64_t n = 0; n < count; ++n) keys[out_offsets[rows[n]]++] = key_of(columns[n], n);
  int64_t distinct = 0;
  for (int64_t row = 0, start = 0; row < int64_t(height); ++row) {
    const int64_t stop = out_offsets[row];  // It has moved to the row's end.
    out_offsets[row] = distinct;
    write_sorted(keys + start, stop - start, out_columns + start, sources + start);
    for (int32_t previous = -1; start < stop; ++start) {
      distinct += out_columns[start] != previous;
      out_columns[distinct - 1] = previous = out_columns[start];
      places[sources[start]] = distinct - 1;
    }
  }
  *total = out_offsets[height] = distinct;
  return kDone;
}

// `out_columns` has room for the entries of both.
extern "C" int unite(const int32_t* offsets, const int32_t* columns, const int32_t* other_offsets,
                     const int32_t* other_columns, int64_t rows, int64_t* total, int32_t* out_offsets, int32_t* out_columns,
                     int64_t* places, int64_t* other_places) {
  int64_t count = out_offsets[0] = 0;
  for (int64_t row = 0, a = 0, b = 0; row < rows; ++row) {
    const int64_t a_end = offsets[row + 1], b_end = other_offsets[row + 1];
    while (a < a_end && b < b_end) {
      const int32_t x = columns[a], y = other_columns[b];
      if (x < y) out_columns[count] = x, places[a++] = count++;
      else if (y < x) out_columns[count] = y, other_places[b++] = count++;
      else out_columns[count] = x, places[a++] = other_places[b++] = count++;
    }
    for (; a < a_end; ++a) out_columns[count] = columns[a], places[a] = count++;
    for (; b < b_end; ++b) out_columns[count] = other_columns[b], other_places[b] = count++;
    out_offsets[row + 1] = int32_t(count);
  }
  *total = count;
  return kDone;
}
