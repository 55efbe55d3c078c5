// Sparse @ dense for one ELEMENT type. launches.py chooses among these functions.
#include "panels.h"
#include "strips.h"
#include "vectors.h"

using namespace sparsa;

extern "C" int width_of_panels(int64_t block_size, int64_t features) { return panel_width(block_size, features); }

extern "C" void by_panels(const Call* call, Element* packed) { multiply_panels(*call, packed); }

extern "C" void by_strips(const Call* call) {
  if constexpr (std::is_same_v<Element, float>) multiply_strips(*call);  // Halves cost too much to broadcast.
}

extern "C" void by_vectors(const Call* call) { multiply_vectors(*call); }

// The greatest term of each row of single entries, and the first entry that gives it. NaN beats numbers. The features
// of the dense operand and of the results must be contiguous.
extern "C" void greatest_terms(const Call* arguments, int32_t* winners) {
  using Entries = decltype(Lanes{} < Lanes{});
  constexpr int kVectors = 4;
  const Call& call = *arguments;
  for_each_run(call, 1, 8, [&](int64_t index, int64_t, int64_t start, int64_t stop) {
    const Matrix matrix(call, index);
    const int64_t last = matrix.offsets[call.height] - 1;
    for (int64_t row = start; row < stop; ++row)
      for (int64_t first = 0; first < call.features; first += kVectors * kWidth) {
        const int64_t count = std::min<int64_t>(kVectors * kWidth, call.features - first);
        Lanes best[kVectors] = {};
        Entries from[kVectors];
        std::fill_n(from, kVectors, Entries{} - 1);
        for (int64_t entry = matrix.offsets[row]; entry < matrix.offsets[row + 1]; ++entry) {
          const Element* source = matrix.dense + call.columns[entry] * call.dense_row + first;
          if (first == 0) {
            const Element* ahead = matrix.dense + call.columns[std::min(entry + kPrefetchEntries, last)] * call.dense_row;
            for (int64_t at = 0; at < std::min<int64_t>(call.features, 128); at += 64 / sizeof(Element))
              __builtin_prefetch(ahead + at);
          }
#pragma GCC unroll 4
          for (int v = 0; v < kVectors; ++v) {
            if (v * kWidth >= count) break;
            const Lanes term = to_scalar(matrix.values[entry]) * load(source + v * kWidth, count - v * kWidth);
            const Entries beats = (term > best[v]) | ((term != term) & (best[v] == best[v])) | (from[v] < 0);
            best[v] = beats ? term : best[v];
            from[v] = beats ? Entries{} + int32_t(entry) : from[v];
          }
        }
        const int64_t offset = matrix.out + row * call.features + first;
        for (int64_t at = 0; at < count; at += kWidth) {
          store(call.out + offset + at, best[at / kWidth], count - at);
          if (sizeof(Scalar) == sizeof(int32_t) && count - at >= kWidth)
            std::memcpy(winners + offset + at, &from[at / kWidth], kVectorBytes);
          else
            for (int64_t lane = 0; lane < std::min<int64_t>(kWidth, count - at); ++lane)
              winners[offset + at + lane] = from[at / kWidth][lane];
        }
      }
  });
}
