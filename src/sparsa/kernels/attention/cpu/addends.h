// The addends that are looked up in memory, bias and relative terms, and their gradients.
//
// They lie along keys, so a chunk's worth is collected as [lane][key] and transposed once.
#pragma once

#include "products.h"

namespace sparsa::attention {

class Addends {
 public:
  static bool present(const Call& call) { return call.bias.values.data || call.relative.terms; }

  Addends(const Call& call, const QueryTile& tile, const KeyChunk& chunk) : call_(call), tile_(tile), chunk_(chunk) {
    for (int j = 0; j < chunk.count; ++j)
      if (j == 0 || chunk.key[j] != chunk.key[j - 1] + 1) run_starts_[runs_++] = j;
    run_starts_[runs_] = chunk.count;
  }

  void add_to(float* scores) {
    std::fill_n(by_lane_[0], tile_.pitch * kPitch, 0.0f);
    for (int lane = 0; lane < tile_.count; ++lane) {
      float* row = by_lane_[lane];
      const float* projected = call_.relative.projected.data;
      for_each_relative(lane, [&](int j, int64_t offset) { row[j] += projected[offset]; });
      if (!call_.bias.values.data) continue;
      switch (call_.bias.type) {
        case BiasType::kFloat32: add_bias<float>(lane); break;
        case BiasType::kFloat64: add_bias<double>(lane); break;
        case BiasType::kBfloat16: add_bias<bfloat16>(lane); break;
        case BiasType::kFloat16: add_bias<float16>(lane); break;
      }
    }
    alignas(Vec) float by_key[kPitch * kMaxLanes];
    transpose_matrix(by_key, tile_.pitch, by_lane_[0], kPitch, tile_.count, chunk_.count);
    for (int i = 0; i < chunk_.count * tile_.pitch; i += kLanes) store(scores + i, load(scores + i) + load(by_key + i));
  }

  // `grad_scores` is 0 wherever it is masked.
  void add_gradients(const float* grad_scores, const Gradients& grads, int64_t part) {
    transpose_matrix(by_lane_[0], kPitch, grad_scores, tile_.pitch, chunk_.count, tile_.count);
    for (int lane = 0; lane < tile_.count; ++lane) {
      const float* row = by_lane_[lane];
      if (grads.projected) for_each_relative(lane, [&](int j, int64_t offset) { grads.projected[offset] += row[j]; });
      if (!grads.bias.data) continue;
      for_each_bias_run(grads.bias, lane, [&](int j, int length, int64_t offset, int64_t stride) {
        float* target = grads.bias.data + part * grads.bias_part_stride + offset;
        for (int n = 0; n < length; ++n) target[n * stride] += row[j + n];
      });
    }
  }

 private:
  static constexpr int kPitch = padded(kChunkKeys);

  template <class T> void add_bias(int lane) {
    for_each_bias_run(call_.bias.values, lane, [&](int j, int length, int64_t offset, int64_t stride) {
      const T* source = static_cast<const T*>(call_.bias.values.data) + offset;
      float* target = by_lane_[lane] + j;
      int n = 0;
      if constexpr (!std::is_same_v<T, double>)
        for (; stride == 1 && n + kLanes <= length; n += kLanes) store(target + n, load(target + n) + load(source + n));
      for (; n < length; ++n) target[n] += to_scalar(source[n * stride]);
    });
  }

  // Calls visit(first key in the chunk, keys, offset into `view`, stride) for each evenly spaced run of bias values.
  template <class T, class Visit> SPARSA_INLINE void for_each_bias_run(const View<T>& view, int lane, Visit visit) {
    const Bias& bias = call_.bias;
    const int64_t head = tile_.head[lane], query = tile_.query[lane], size = bias.block_size;
    const int64_t base = view.offset(tile_.batch, head, 0);
    const int32_t *block = nullptr, *last_block = nullptr;
    if (bias.row_offsets) {
      const int64_t entry = (bias.batches > 1 ? tile_.batch : 0) * bias.heads + (bias.heads > 1 ? head : 0);
      const int32_t* offsets = bias.row_offsets + entry * divide_up(call_.q_len, size) + query / size;
      block = bias.columns + offsets[0], last_block = bias.columns + offsets[1];
    }
    for (int run = 0; run < runs_; ++run) {
      const int j = run_starts_[run], length = run_starts_[run + 1] - j;
      if (length == 1 && !(chunk_.visible[j] >> lane & 1)) continue;
      const int64_t start = chunk_.key[j], stop = start + length;
      if (!bias.row_offsets) {
        visit(j, length, base + query * view.row_stride + start * view.column_stride, view.column_stride);
        continue;
      }
      block = std::lower_bound(block, last_block, start / size);
      for (const int32_t* at = block; at < last_block && *at * size < stop; ++at) {
        const int64_t origin = *at * size, first = std::max(start, origin), last = std::min(stop, origin + size);
        const int64_t row = base + ((at - bias.columns) * size + query % size) * size;
        visit(j + first - start, last - first, row + first - origin, 1);
      }
    }
  }

  // Calls visit(key in the chunk, offset into `projected`) for each term that applies.
  template <class Visit> SPARSA_INLINE void for_each_relative(int lane, Visit visit) {
    const Relative& relative = call_.relative;
    const int64_t query = tile_.query[lane], row = query - relative.first_query;
    if (row < 0 || row >= relative.queries) return;
    for (int64_t term = 0; term < relative.terms; ++term) {
      const int64_t coords = tile_.batch * relative.terms + term;
      const int64_t of_query = relative.q_coords[coords * call_.q_len + query];
      if (of_query == kInvalidCoordinate) continue;
      const int32_t *of_keys = relative.k_coords + coords * call_.kv_len, *range = relative.ranges + 3 * term;
      const int64_t lo = range[0], hi = range[1];
      const int64_t base = relative.projected.offset(tile_.batch, tile_.head[lane], row) + range[2] - lo;
      for (int j = 0; j < chunk_.count; ++j) {
        const int64_t of_key = of_keys[chunk_.key[j]];
        if (of_key != kInvalidCoordinate) visit(j, base + std::min(std::max(of_query - of_key, lo), hi));
      }
    }
  }

  const Call& call_;
  const QueryTile& tile_;
  const KeyChunk& chunk_;
  int runs_ = 0, run_starts_[kChunkKeys + 1];
  alignas(Vec) float by_lane_[kMaxLanes][kPitch];
};

}  // namespace sparsa::attention
