// The backward pass: the scores are recomputed once, for five products in all.
//
// A task takes one key head, or one part of its queries, and sums the gradients of its keys and values in a slot of
// its own. Parts are then added in order, so there are no atomics and every run gives the same bits.
#pragma once

#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "scoring.h"

namespace sparsa::attention {

// A task's sums for the gradients of k and v. Only the keys in [first, last) are ever touched.
struct KeySums {
  float *of_keys, *of_values;
  int64_t first, last;
};

// One thread's buffers.
class Backward {
 public:
  Backward(const Call& call, const Gradients& grads)
      : call_(call), grads_(grads), queries_(call.dim), grad_out_(call.value_dim), outputs_(call.value_dim), grad_queries_(call.dim),
        keys_(call, call.k, call.dim), values_(call, call.v, call.value_dim), weights_(kScoresSize),
        grad_scores_(kScoresSize), products_(call.function.value ? kScoresSize : 0),
        addends_(call.function.value ? kScoresSize : 0) {
    std::fill_n(ones_, kMaxLanes, 1.0f);
  }

  // `key_head` counts through the batch.
  KeySums run_part(int64_t key_head, int64_t part, int64_t slot) {
    const int64_t group = call_.heads / call_.kv_heads, batch = key_head / call_.kv_heads;
    const int64_t first_head = key_head % call_.kv_heads * group, tile_rows = call_.tile_rows();
    const auto offsets_of = [&](int64_t head) {
      return call_.tiles.row_offsets + QueryTile::entry_of(call_, batch, head) * tile_rows;
    };
    const int64_t first_row = part_start(offsets_of(first_head), part);
    const int64_t last_row = part_start(offsets_of(first_head), part + 1);

    const int64_t key_pitch = queries_.pitch, value_pitch = grad_out_.pitch;
    float* const memory = grads_.key_sums + slot * call_.kv_len * (key_pitch + value_pitch);
    KeySums sums{memory, memory + call_.kv_len * key_pitch, call_.kv_len, 0};
    for (int64_t head = first_head; head < first_head + group; head += call_.heads_per_tile) {
      for (const int32_t *all = offsets_of(head), *row = all + first_row; row < all + last_row; ++row) {
        if (row[0] == row[1]) continue;
        sums.first = std::min(sums.first, int64_t{call_.tiles.columns[row[0]]} * kTileWidth);
        sums.last = std::max(sums.last, (int64_t{call_.tiles.columns[row[1] - 1]} + 1) * kTileWidth);
      }
    }
    sums.last = std::max(sums.first, std::min(sums.last, call_.kv_len));
    std::fill(sums.of_keys + sums.first * key_pitch, sums.of_keys + sums.last * key_pitch, 0.0f);
    std::fill(sums.of_values + sums.first * value_pitch, sums.of_values + sums.last * value_pitch, 0.0f);

    for (int64_t row = first_row; row < last_row; ++row) {
      for (int64_t head = first_head; head < first_head + group; head += call_.heads_per_tile) {
        const QueryTile tile(call_, batch, head, row);
        if (call_.by_entry) run_tile<EntryProducts>(tile, sums, part, slot);
        else run_tile<PanelProducts>(tile, sums, part, slot);
      }
    }
    return sums;
  }

  void write_keys(int64_t key_head, const KeySums* parts, int64_t first, int64_t last) const {
    write_sums(grads_.k, call_.dim, &KeySums::of_keys, key_head, parts, first, last);
    write_sums(grads_.v, call_.value_dim, &KeySums::of_values, key_head, parts, first, last);
  }

 private:
  // Parts hold about equal numbers of tiles, with each row counted as one more.
  int64_t part_start(const int32_t* offsets, int64_t part) const {
    const int64_t rows = call_.tile_rows(), goal = (offsets[rows] - offsets[0] + rows) * part / grads_.parts;
    const auto before_goal = [&](const int32_t& offset) { return offset - offsets[0] + (&offset - offsets) < goal; };
    return std::partition_point(offsets, offsets + rows, before_goal) - offsets;
  }

  void write_sums(const View<Element>& view, int64_t size, float* KeySums::*sums, int64_t key_head,
                  const KeySums* parts, int64_t first, int64_t last) const {
    const int64_t pitch = padded(size), count = grads_.parts;
    Element* target = view.row(key_head / call_.kv_heads, key_head % call_.kv_heads, first);
    for (int64_t key = first; key < last; ++key, target += view.row_stride) {
      for (int64_t d = 0; d < size; d += kLanes) {
        Vec sum{};
        for (const KeySums* part = parts; part < parts + count; ++part)
          if (part->first <= key && key < part->last) sum += load(part->*sums + key * pitch + d);
        store(target + d, sum, size - d);
      }
    }
  }

  void read_query(const QueryTile& tile, int lane) {
    const int64_t size = call_.value_dim, index = tile.index(call_, lane), stride = grads_.out.column_stride;
    float* grad = grad_out_.row(lane);
    if (call_.softmax() && call_.lse[index] == -kInfinity) {  // An empty row gives nothing back, whatever it holds.
      std::fill_n(queries_.row(lane), queries_.pitch, 0.0f);
      std::fill_n(grad, grad_out_.pitch, 0.0f);
      std::fill_n(outputs_.row(lane), outputs_.pitch, 0.0f);
      lse_[lane] = kInfinity, remainder_[lane] = delta_[lane] = 0;
      return;
    }
    read_row(queries_.row(lane), tile.row(call_.q, lane), call_.dim, call_.scale);
    const Element *source = tile.row(grads_.out, lane), *out = tile.row(call_.out, lane);
    if (stride == 1) read_row(grad, source, size);
    else for (int64_t d = 0; d < grad_out_.pitch; ++d) grad[d] = d < size ? to_scalar(source[d * stride]) : 0;
    read_row(outputs_.row(lane), out, size);
    lse_[lane] = call_.lse[index], remainder_[lane] = call_.remainder[index];
    delta_[lane] = grads_.lse ? -grads_.lse[index] : 0;
  }

  template <class Products> void run_tile(const QueryTile& tile, const KeySums& sums, int64_t part, int64_t slot) {
    for (int lane = 0; lane < tile.count; ++lane) read_query(tile, lane);
    for (int lane = tile.count; lane < tile.pitch; ++lane) lse_[lane] = kInfinity, remainder_[lane] = delta_[lane] = 0;
    Products::prepare_operand(tile, queries_);
    Products::prepare_operand(tile, grad_out_);
    Products::prepare_operand(tile, outputs_);
    Products::add_row_products(tile, delta_, outputs_, grad_out_);
    if (call_.out_scale != 1) {
      for (int64_t at = 0; at < tile.count * grad_out_.pitch; ++at) grad_out_.rows[at] *= float(call_.out_scale);
      Products::prepare_operand(tile, grad_out_);
    }
    Products::clear_sums(tile, grad_queries_);

    KeyChunk chunk(call_, tile);
    const Scorer scorer(call_, tile, chunk);
    float *const weights = weights_, *const grad_scores = grad_scores_;
    float* const dots = call_.function.value ? products_ : weights_;
    while (chunk.advance()) {
      const Products products(tile, chunk);
      products.dot(grad_scores, values_.select(tile, chunk), grad_out_);
      scorer.drop(grad_scores);
      products.dot(dots, keys_.select(tile, chunk), queries_);
      scorer.adjust(dots, addends_, weights);
      if (call_.softmax()) {
        scorer.for_each_vector([=, lse = lse_, remainder = remainder_, delta = delta_](int at, int, int lane) {
          const Vec weight = exp(load(weights + at) - load(lse + lane) - load(remainder + lane));
          store(weights + at, weight);
          store(grad_scores + at, weight * (load(grad_scores + at) - load(delta + lane)));
        });
      } else {
        scorer.for_each_vector([=, activation = call_.activation](int at, int, int) {
          const Vec score = load(weights + at);
          store(weights + at, activate(activation, score));
          store(grad_scores + at, load(grad_scores + at) * activation_slope(activation, score));
        });
      }
      chunk.fill_masked(weights, 0);
      chunk.fill_masked(grad_scores, 0);
      scorer.drop(weights);
      products.add_to_keys(sums.of_values, weights, grad_out_);
      scorer.propagate(dots, addends_, grad_scores, grads_, part, slot);
      products.add_to_keys(sums.of_keys, grad_scores, queries_);
      products.add_to_queries(grad_queries_, ones_, grad_scores, keys_);
    }

    Products::finish_sums(tile, grad_queries_);
    for (int lane = 0; lane < tile.count; ++lane) {
      if (lse_[lane] == kInfinity && call_.softmax()) std::fill_n(grad_queries_.row(lane), call_.dim, 0.0f);
      write_row(tile.row(grads_.q, lane), grad_queries_.row(lane), call_.dim, call_.scale);
    }
  }

  const Call& call_;
  const Gradients& grads_;
  LaneMatrix queries_, grad_out_, outputs_, grad_queries_;
  KeyRows keys_, values_;
  Buffer weights_, grad_scores_, products_, addends_;
  // The gradient of a score is its weight times (the gradient of the weight - delta).
  alignas(Vec) float lse_[kMaxLanes], remainder_[kMaxLanes], delta_[kMaxLanes], ones_[kMaxLanes];
};

inline int thread_index() {
#ifdef _OPENMP
  return omp_get_thread_num();
#else
  return 0;
#endif
}

// Key heads run a wave at a time. Heads that add to the same bias gradient are never in the same wave.
inline void backward(const Call& call, const Gradients& grads) {
  constexpr int64_t kKeysPerTask = 256;
  const int64_t key_heads = call.batch * call.kv_heads, parts = grads.parts;
  const int64_t key_tasks = divide_up(call.kv_len, kKeysPerTask);
  std::vector<KeySums> finished(parts > 1 ? grads.heads_per_wave * parts : 0);
#pragma omp parallel num_threads(call.threads)
  {
    [[maybe_unused]] const FlushSubnormals flush{};
    Backward pass(call, grads);
    for (int64_t wave = 0; wave < key_heads; wave += grads.heads_per_wave) {
      const int64_t heads = std::min(grads.heads_per_wave, key_heads - wave);
#pragma omp for schedule(dynamic)
      for (int64_t task = 0; task < heads * parts; ++task) {
        // A whole head is written out at once, so its thread can use the same slot again.
        const int64_t slot = parts == 1 && heads > call.threads ? thread_index() : task;
        const KeySums sums = pass.run_part(wave + task / parts, task % parts, slot);
        if (parts == 1) pass.write_keys(wave + task, &sums, 0, call.kv_len);
        else finished[task] = sums;
      }
      if (parts == 1) continue;
#pragma omp for schedule(static)
      for (int64_t task = 0; task < heads * key_tasks; ++task) {
        const int64_t head = task / key_tasks, first = task % key_tasks * kKeysPerTask;
        pass.write_keys(wave + head, &finished[head * parts], first, std::min(first + kKeysPerTask, call.kv_len));
      }
    }
  }
}

}  // namespace sparsa::attention
