// From products to scores and weights, shared by both passes. Each feature is a pass of its own over a chunk's scores,
// which lie in the first-level cache: one that is off costs a branch for each chunk.
#pragma once

#include "addends.h"

namespace sparsa::attention {

constexpr int kScoresSize = padded(kChunkKeys) * kMaxLanes;

SPARSA_INLINE Vec activate(Activation activation, Vec score) {
  if (activation == Activation::kSilu) return score * sigmoid(score);
  return activation == Activation::kRelu ? maximum(Vec{}, score) : score;
}

SPARSA_INLINE Vec activation_slope(Activation activation, Vec score) {
  if (activation == Activation::kSilu) {
    const Vec gate = sigmoid(score);
    return gate * (1.0f + score * (1.0f - gate));
  }
  return activation == Activation::kRelu ? (score <= 0.0f ? Vec{} : broadcast(1.0f)) : broadcast(1.0f);
}

// The draws of dropout.py.
namespace dropout {

constexpr uint32_t kStep = 0x9E3779B1, kFineBits = 0b111001, kQuerySalt = 0x100, kKeySalt = 0x200;

template <class Word> SPARSA_INLINE Word mix(Word word) {
  word = (word ^ (word >> 16)) * 0x7FEB352Du;
  word = (word ^ (word >> 15)) * 0x846CA68Bu;
  return word ^ (word >> 16);
}

template <class Word> SPARSA_INLINE Word word_of(Word origin, uint32_t index, uint32_t salt) {
  return (mix<Word>(origin + (index & ~kFineBits) * kStep) | 1u) * (mix<uint32_t>((index & kFineBits) + salt) | 1u);
}

}  // namespace dropout

class Scorer {
 public:
  Scorer(const Call& call, const QueryTile& tile, const KeyChunk& chunk) : call_(call), tile_(tile), chunk_(chunk) {
    for (int lane = 0; call.seed && lane < tile.pitch; ++lane) {
      using namespace dropout;
      const uint32_t first = call.seed[0], second = call.seed[1], stream = tile.stream(call, lane);
      query_words_[lane] = word_of(mix(mix(first ^ stream) ^ second), tile.query[lane], kQuerySalt);
      key_words_[lane] = mix(mix(second ^ stream) + first);
    }
  }

  // Everything between the scaled product and the mask. `products` may be `scores`, and must be without a function.
  void adjust(const float* products, float* addends, float* scores) const {
    if (Addends::present(call_)) {
      if (call_.function.value) std::fill_n(addends, chunk_.count * tile_.pitch, 0.0f);
      Addends(call_, tile_, chunk_).add_to(call_.function.value ? addends : scores);
    }
    if (call_.function.value) call_.function.value(call_.function, for_function(0), products, addends, scores);
  }

  // The reverse of adjust: hands the gradient of the scores to what was looked up, and leaves that of the products.
  void propagate(const float* products, float* addends, float* grad_scores, const Gradients& grads, int64_t part,
                 int64_t slot) const {
    if (call_.function.value) {
      addends = Addends::present(call_) ? addends : nullptr;
      call_.function.gradient(call_.function, for_function(slot), products, addends, grad_scores);
    }
    if (grads.bias.data || grads.projected)
      Addends(call_, tile_, chunk_).add_gradients(call_.function.value ? addends : grad_scores, grads, part);
  }

  // Zeroes the dropped entries. The factor for the kept ones is part of out_scale.
  void drop(float* weights) const {
    if (!call_.seed) return;
    const uint32_t threshold = call_.drop_threshold;
    for_each_vector([&](int at, int j, int lane) {
      const WordVec of_key = dropout::word_of(load_words<WordVec>(key_words_ + lane), chunk_.key[j], dropout::kKeySalt);
      const WordVec draw = load_words<WordVec>(query_words_ + lane) * of_key;
      store(weights + at, draw >= threshold ? load(weights + at) : Vec{});
    });
  }

  // Calls visit(offset into the scores, key in the chunk, first lane).
  template <class Visit> SPARSA_INLINE void for_each_vector(Visit visit) const {
    const int count = chunk_.count, pitch = tile_.pitch;
    for (int j = 0; j < count; ++j)
      for (int lane = 0; lane < pitch; lane += kLanes) visit(j * pitch + lane, j, lane);
  }

 private:
  ScoreChunk for_function(int64_t slot) const {
    return {tile_.batch, slot, tile_.head, tile_.query, chunk_.key, tile_.count, tile_.pitch, chunk_.count};
  }

  const Call& call_;
  const QueryTile& tile_;
  const KeyChunk& chunk_;
  uint32_t query_words_[kMaxLanes], key_words_[kMaxLanes];
};

}  // namespace sparsa::attention
