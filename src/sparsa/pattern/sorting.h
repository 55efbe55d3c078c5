// Putting the entries of one row in the order of their columns.
#pragma once

#include "compiled.h"

namespace sparsa {

// An entry's column above the number of its source, so that no two keys are equal.
inline int64_t key_of(int64_t column, int64_t source) { return column << 32 | source; }

// Writes the entries of `keys` in order.
inline void write_sorted(int64_t* keys, int64_t count, int32_t* columns, int32_t* sources) {
  const bool is_short = count <= 64;  // Counting the smaller keys takes no branch that depends on them.
  if (!is_short) std::sort(keys, keys + count);
  for (int64_t at = 0; at < count; ++at) {
    int64_t place = is_short ? 0 : at;
    if (is_short)
      for (int64_t other = 0; other < count; ++other) place += keys[other] < keys[at];
    columns[place] = keys[at] >> 32, sources[place] = int32_t(keys[at]);
  }
}

}  // namespace sparsa
