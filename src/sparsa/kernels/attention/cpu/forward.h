// The forward pass: each task takes one tile of queries through its keys, with a running softmax.
#pragma once

#include <cmath>

#include "scoring.h"

namespace sparsa::attention {

class RunningSoftmax {
 public:
  alignas(Vec) float row_max[kMaxLanes], row_sum[kMaxLanes];
  alignas(Vec) float rescale[kMaxLanes];  // what the last update multiplies earlier weights by

  RunningSoftmax(const QueryTile& tile, const float* sinks) : pitch_(tile.pitch) {
    for (int lane = 0; lane < pitch_; ++lane) {
      row_max[lane] = sinks ? sinks[tile.head[lane]] : -kInfinity;
      row_sum[lane] = row_max[lane] != -kInfinity;
      rescale[lane] = 1;
    }
  }

  // Turns scores into weights that are yet to be divided by `row_sum`.
  void update(float* scores, int keys) {
    int lane = 0;
    for (; lane + 4 * kLanes <= pitch_; lane += 4 * kLanes) update_lanes<4>(scores, keys, lane);
    for (; lane + 2 * kLanes <= pitch_; lane += 2 * kLanes) update_lanes<2>(scores, keys, lane);
    if (lane < pitch_) update_lanes<1>(scores, keys, lane);
  }

 private:
  template <int Vectors> SPARSA_INLINE void update_lanes(float* scores, int keys, int first_lane) {
    const int pitch = pitch_;
    float *const first = scores + first_lane, *const last = first + keys * pitch;
    Vec shift[Vectors], sum[Vectors] = {};
    for (int v = 0; v < Vectors; ++v) shift[v] = load(row_max + first_lane + v * kLanes);
    for (const float* row = first; row < last; row += pitch)
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) shift[v] = maximum(load(row + v * kLanes), shift[v]);
    for (int v = 0, lane = first_lane; v < Vectors; ++v, lane += kLanes) {
      const Vec before = load(row_max + lane);
      store(row_max + lane, shift[v]);
      shift[v] = shift[v] == -kInfinity ? Vec{} : shift[v];
      store(rescale + lane, exp(before - shift[v]));
    }
    for (float* row = first; row < last; row += pitch) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        const Vec weight = exp(load(row + v * kLanes) - shift[v]);
        store(row + v * kLanes, weight);
        sum[v] += weight;
      }
    }
    for (int v = 0, lane = first_lane; v < Vectors; ++v, lane += kLanes)
      store(row_sum + lane, multiply_add(load(row_sum + lane), load(rescale + lane), sum[v]));
  }

  const int pitch_;
};

struct Normalizer {
  float row_max, row_sum;
};

inline void write_result(const Call& call, Element* out, int64_t index, float* sums, Normalizer normalizer) {
  const float row_sum = call.softmax() ? normalizer.row_sum : 1;
  if (row_sum == 0) std::fill_n(sums, call.value_dim, 0.0f);
  write_row(out, sums, call.value_dim, row_sum == 0 ? 0 : float(call.out_scale) / row_sum);
  const float row_max = call.softmax() ? normalizer.row_max : 0, log_sum = std::log(row_sum), lse = row_max + log_sum;
  call.lse[index] = lse;
  call.remainder[index] = row_sum == 0 ? 0 : (row_max - lse) + log_sum;
}

// Too few tiles would leave threads idle, as in decoding. Then each tile's keys are split, and the results merged.
class Splits {
 public:
  const int64_t count, queries;

  Splits(const Call& call, int64_t count)
      : count(count), queries(count > 1 ? call.batch * call.heads * call.q_len : 0), call_(call),
        pitch_(padded(call.value_dim)), sums_(queries * count * pitch_), normalizers_(new Normalizer[queries * count]) {}

  void keep(int64_t index, int64_t split, const float* sums, Normalizer normalizer) const {
    std::copy_n(sums, call_.value_dim, sums_ + (index * count + split) * pitch_);
    normalizers_[index * count + split] = normalizer;
  }

  void merge(int64_t index) const {
    const Normalizer* parts = &normalizers_[index * count];
    Normalizer whole{-kInfinity, 0};
    for (int64_t split = 0; split < count; ++split) whole.row_max = std::max(whole.row_max, parts[split].row_max);
    float* const sums = sums_ + index * count * pitch_;
    for (int64_t split = 0; split < count; ++split) {
      const float share = parts[split].row_max == whole.row_max ? 1 : std::exp(parts[split].row_max - whole.row_max);
      whole.row_sum += share * parts[split].row_sum;
      for (int64_t d = 0; d < pitch_; d += kLanes)
        store(sums + d, multiply_add(load(sums + split * pitch_ + d), broadcast(share), split ? load(sums + d) : Vec{}));
    }
    const int64_t stream = index / call_.q_len;
    Element* out = call_.out.row(stream / call_.heads, stream % call_.heads, index % call_.q_len);
    write_result(call_, out, index, sums, whole);
  }

 private:
  const Call& call_;
  const int64_t pitch_;
  Buffer sums_;
  std::unique_ptr<Normalizer[]> normalizers_;
};

// One thread's buffers.
class Forward {
 public:
  explicit Forward(const Call& call)
      : call_(call), queries_(call.dim), sums_(call.value_dim), keys_(call, call.k, call.dim),
        values_(call, call.v, call.value_dim), scores_(kScoresSize), addends_(call.function.value ? kScoresSize : 0) {}

  template <class Products> void run(const QueryTile& tile, int64_t split, const Splits& splits) {
    for (int lane = 0; lane < tile.count; ++lane)
      read_row(queries_.row(lane), tile.row(call_.q, lane), call_.dim, call_.scale);
    Products::prepare_operand(tile, queries_);
    Products::clear_sums(tile, sums_);

    KeyChunk chunk(call_, tile, split, splits.count);
    const Scorer scorer(call_, tile, chunk);
    RunningSoftmax softmax(tile, split == 0 ? call_.sinks : nullptr);
    float* const scores = scores_;
    while (chunk.advance()) {
      const Products products(tile, chunk);
      products.dot(scores, keys_.select(tile, chunk), queries_);
      scorer.adjust(scores, addends_, scores);
      if (call_.softmax()) {
        chunk.fill_masked(scores, -kInfinity);
        softmax.update(scores, chunk.count);
      } else {
        scorer.for_each_vector([&](int at, int, int) { store(scores + at, activate(call_.activation, load(scores + at))); });
        chunk.fill_masked(scores, 0);
      }
      scorer.drop(scores);
      const KeyRows& values = call_.is_latent() ? values_.share(keys_, chunk) : values_.select(tile, chunk);
      products.add_to_queries(sums_, softmax.rescale, scores, values);
    }

    Products::finish_sums(tile, sums_);
    for (int lane = 0; lane < tile.count; ++lane) {
      const int64_t index = tile.index(call_, lane);
      const Normalizer normalizer{softmax.row_max[lane], softmax.row_sum[lane]};
      if (splits.count == 1) write_result(call_, tile.row(call_.out, lane), index, sums_.row(lane), normalizer);
      else splits.keep(index, split, sums_.row(lane), normalizer);
    }
  }

 private:
  const Call& call_;
  LaneMatrix queries_, sums_;
  KeyRows keys_, values_;
  Buffer scores_, addends_;
};

inline void forward(const Call& call, int64_t splits) {
  const Splits results(call, splits);
  const int64_t tile_rows = call.tile_rows(), tasks = call.batch * call.heads / call.heads_per_tile * tile_rows * splits;
#pragma omp parallel num_threads(call.threads)
  {
    [[maybe_unused]] const FlushSubnormals flush{};
    Forward pass(call);
    // Head by head, so that the threads share its keys; last rows first, since under a causal mask they are longest.
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < tasks; ++task) {
      const int64_t stream = task / splits / tile_rows * call.heads_per_tile;
      const QueryTile tile(call, stream / call.heads, stream % call.heads, tile_rows - 1 - task / splits % tile_rows);
      if (tile.rows == 0) continue;
      if (call.by_entry) pass.run<EntryProducts>(tile, task % splits, results);
      else pass.run<PanelProducts>(tile, task % splits, results);
    }
#pragma omp for schedule(static) nowait
    for (int64_t index = 0; index < results.queries; ++index) results.merge(index);
  }
}

}  // namespace sparsa::attention
