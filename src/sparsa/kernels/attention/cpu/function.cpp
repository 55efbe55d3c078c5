// A score function. emitter.py writes SPARSA_VALUE and SPARSA_GRADIENT in terms of function_parts.h.
#include "function_parts.h"

using namespace sparsa::attention;
using namespace sparsa::attention::parts;
using sparsa::Vec, sparsa::kLanes, sparsa::load, sparsa::store, sparsa::bfloat16, sparsa::float16;

#define SPARSA_EACH_KEY(...)                                         \
  for (int n = 0, at = lane; n < keys; ++n, at += pitch) {           \
    [[maybe_unused]] const Ints j = splat<int32_t>(chunk.key[n]);    \
    __VA_ARGS__                                                      \
  }

#define SPARSA_EACH_VECTOR(...)                                                                     \
  const Table *const tables = reinterpret_cast<const Table*>(&function + 1);                        \
  const Table *const sums = tables + function.tables;                                               \
  const int64_t* const numbers = reinterpret_cast<const int64_t*>(sums + function.tables);          \
  const int keys = chunk.keys, pitch = chunk.pitch;                                                 \
  for (int lane = 0; lane < pitch; lane += kLanes) {                                                \
    const Ints b = splat<int32_t>(chunk.batch), h = read(chunk.head + lane), i = read(chunk.query + lane); \
    const bool one_head = h[0] == h[kLanes - 1];                                                    \
    const int live = chunk.count - lane < kLanes ? chunk.count - lane : kLanes;                     \
    __VA_ARGS__                                                                                     \
  }

extern "C" void score_value(const ScoreFunction& __restrict function, const ScoreChunk& __restrict chunk,
                            const float* scores, const float* addends, float* results) {
  SPARSA_EACH_VECTOR(SPARSA_VALUE)
}

extern "C" void score_gradient(const ScoreFunction& __restrict function, const ScoreChunk& __restrict chunk,
                               const float* scores, float* addends, float* seeds) {
  SPARSA_EACH_VECTOR(SPARSA_GRADIENT)
}
