// How the attention kernel calls a score function, which is a small library of its own. See function.cpp.
#pragma once

#include <cstdint>

namespace sparsa::attention {

// Scores lie as [key][lane]. `count` lanes hold a query, and `pitch` rounds that up to whole vectors.
struct ScoreChunk {
  int64_t batch, slot;  // Those with one slot never run at the same time.
  const int32_t *head, *query, *key;
  int count, pitch, keys;
};

constexpr int kMostDimensions = 8;

struct Table {
  void* data;
  int64_t slot_stride;  // of a gradient; 0 if all slots add to one, atomically
  int64_t sizes[kMostDimensions], strides[kMostDimensions];
};

// In memory it is followed by the tables, then as many gradients, which are doubles, and then the numbers.
struct ScoreFunction {
  void (*value)(const ScoreFunction&, const ScoreChunk&, const float* scores, const float* addends, float* results);
  // Replaces `seeds`, the results' gradient, by that of the scores, and `addends` by theirs.
  void (*gradient)(const ScoreFunction&, const ScoreChunk&, const float* scores, float* addends, float* seeds);
  int64_t tables;
};

}  // namespace sparsa::attention
