// Putting the entries of one row in the order of their columns.
#pragma once

#include "compiled.h"

namespace sparsa {

// An entry's column above the number of its source, so that no two keys are equal.
inline int64_t key_of(int64_t column, int64_t source) { return column << 32 | source; }

// Up to this many keys are sorted by counting the smaller ones, which takes no branch that depends on them.
constexpr int64_t kShortRow = 64;

template <class Key> Key rank_of(Key key, const Key* keys, int64_t count) {
  Key rank = 0;
  for (int64_t at = 0; at < count; ++at) rank += keys[at] < key;
  return rank;
}

// Writes the entries of `keys` in order.
inline void write_sorted(int64_t* keys, int64_t count, int32_t* columns, int32_t* sources) {
  const bool is_short = count <= kShortRow;
  if (!is_short) std::sort(keys, keys + count);
  for (int64_t at = 0; at < count; ++at) {
    const int64_t place = is_short ? rank_of(keys[at], keys, count) : at;
    columns[place] = keys[at] >> 32, sources[place] = int32_t(keys[at]);
  }
}

}  // namespace sparsa
