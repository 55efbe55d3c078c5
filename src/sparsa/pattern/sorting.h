// Putting the entries of one row in the order of their columns.
#pragma once

#include "compiled.h"

namespace sparsa {

// An entry's column above the number of its source, so that no two keys are equal.
inline int64_t key_of(int64_t column, int64_t source) { return column << 32 | source; }

constexpr int64_t kSortedAtOnce = 8;

// Writes the entries of `keys` in order. It reads up to kSortedAtOnce keys past their end.
inline void write_sorted(int64_t* keys, int64_t count, int32_t* columns, int32_t* sources) {
  const auto put = [=](int64_t place, int64_t key) { columns[place] = key >> 32, sources[place] = int32_t(key); };
  if (count > 64) {
    std::sort(keys, keys + count);
    for (int64_t at = 0; at < count; ++at) put(at, keys[at]);
    return;
  }
  // Counting the smaller keys takes no branch that depends on them.
  for (int64_t first = 0; first < count; first += kSortedAtOnce) {
    int64_t places[kSortedAtOnce] = {};
    for (int64_t other = 0; other < count; ++other)
#pragma omp simd
      for (int64_t n = 0; n < kSortedAtOnce; ++n) places[n] += keys[other] < keys[first + n];
    for (int64_t n = 0; n < std::min(kSortedAtOnce, count - first); ++n) put(places[n], keys[first + n]);
  }
}

}  // namespace sparsa
