// The structure of a product. Rows of the right factor are sets of bits, so one OR merges up to 32 columns.
#pragma once

#include "compiled.h"

namespace sparsa {

struct Word {
  int32_t place;
  uint32_t bits;
};

// Returns the number of words.
inline int64_t pack_rows(const int32_t* offsets, const int32_t* columns, int64_t rows, int32_t* starts, Word* words) {
  int64_t count = 0;
  for (int64_t row = 0; row < rows; ++row) {
    Word word{-1, 0};
    for (int64_t at = offsets[row]; at < offsets[row + 1]; ++at) {
      const bool is_new = columns[at] >> 5 != word.place;
      word = {columns[at] >> 5, (word.bits & (is_new - 1u)) | 1u << (columns[at] & 31)};
      words[(count += is_new) - 1] = word;
    }
    starts[row + 1] = count;
  }
  return count;
}

// Writes the columns of a set in order. `used` lists its words that are not 0.
inline void list_columns(const uint32_t* set, int32_t* used, int64_t count, int64_t places, int32_t* out) {
  if (places <= 16 * count) {
    for (int64_t place = 0, at = 0; at < count; ++place) used[at] = place, at += set[place] != 0;
  } else {
    std::sort(used, used + count);
  }
  for (int64_t at = 0; at < count; ++at)
    for (uint32_t bits = set[used[at]]; bits; bits &= bits - 1) *out++ = used[at] * 32 + __builtin_ctz(bits);
}

}  // namespace sparsa

// Refuses if more than `limit` pairs of blocks meet. Each leading entry is (height x depth) @ (depth x width).
extern "C" int check_pairs(const int32_t* offsets, const int32_t* columns, const int32_t* right_offsets, int64_t leads,
                           int64_t height, int64_t depth, int64_t limit) {
  for (int64_t lead = 0; lead < leads; ++lead, right_offsets += depth)
    for (int64_t at = offsets[lead * height]; at < offsets[(lead + 1) * height]; ++at)
      limit -= right_offsets[columns[at] + 1] - right_offsets[columns[at]];
  return limit < 0 ? sparsa::kRefused : sparsa::kDone;
}

extern "C" int multiply(const int32_t* offsets, const int32_t* columns, const int32_t* right_offsets,
                        const int32_t* right_columns, int64_t leads, int64_t height, int64_t depth, int64_t width,
                        int64_t threads, int64_t* total, int32_t* out_offsets, int32_t* out_columns) {
  using namespace sparsa;
  const int64_t rows = leads * height, places = (width + 31) / 32, chunk = rows / (32 * threads) + 1;
  const Scratch<int32_t> starts(leads * depth);
  const Scratch<Word> words(right_offsets[leads * depth]);
  if (!starts || !words) return kNoMemory;
  const int64_t word_count = pack_rows(right_offsets, right_columns, leads * depth, starts, words);
  int failed = 0;
#pragma omp parallel num_threads(threads) if (offsets[rows] > 1 << 12) reduction(| : failed)
  {
    const Scratch<uint32_t> set(places);
    const Scratch<int32_t> used(std::min(places, word_count));
    failed = !set || !used;
#pragma omp for schedule(dynamic, chunk)
    for (int64_t row = 0; row < rows; ++row) {
      if (failed) continue;
      const int32_t* bounds = starts + (leads > 1 ? row / height * depth : 0);
      int64_t count = 0, length = 0;
      for (int64_t at = offsets[row], stop = offsets[row + 1]; at < stop; ++at)
        for (const Word *next = words + bounds[columns[at]], *end = words + bounds[columns[at] + 1]; next < end; ++next) {
          const Word word = *next;
          const uint32_t before = set[word.place];
          used[count] = word.place, count += !before;
          set[word.place] = before | word.bits;
        }
      if (out_columns) list_columns(set, used, count, places, out_columns + out_offsets[row]);
      for (int64_t at = 0; at < count; ++at) length += __builtin_popcount(set[used[at]]), set[used[at]] = 0;
      if (!out_columns) out_offsets[row + 1] = length;
    }
  }
  if (failed) return kNoMemory;
  if (!out_columns) *total = accumulate(out_offsets, rows);
  return kDone;
}
