// The arguments of one call. call.py lays these structures out as tuples; every field is eight bytes.
#pragma once

#include <algorithm>
#include <memory>

#include "common/simd.h"
#include "function.h"

namespace sparsa::attention {

using Element = SPARSA_ELEMENT;

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t padded(int64_t count) { return divide_up(count, kLanes) * kLanes; }

// A (batch, head, row, column) tensor, with strides in elements.
template <class T> struct View {
  T* data;
  int64_t batch_stride, head_stride, row_stride, column_stride;

  int64_t offset(int64_t batch, int64_t head, int64_t row) const {
    return batch * batch_stride + head * head_stride + row * row_stride;
  }
  T* row(int64_t batch, int64_t head, int64_t row) const { return data + offset(batch, head, row); }
};

// sparsa.support.tiles.Tiles, at a width of kTileWidth. Over a cache, a plain band comes without `row_offsets`.
struct Tiles {
  const int32_t *row_offsets, *columns, *kinds;
  const uint32_t* bitmaps;
  const int32_t* spans;
  int64_t spans_stride, height, band_lo, band_hi, batches, heads;
};
constexpr int kTileWidth = 32;
constexpr int32_t kFull = -1, kSpans = -2;

enum class BiasType : int64_t { kFloat32, kFloat64, kBfloat16, kFloat16 };

// Sparse if `row_offsets` is set: then `values` has blocks for rows, and `batches` and `heads` are the pattern's.
struct Bias {
  View<const void> values;
  BiasType type;
  const int32_t *row_offsets, *columns;
  int64_t block_size, batches, heads;
};

struct Relative {
  View<const float> projected;
  const int32_t *q_coords, *k_coords, *ranges;
  int64_t terms, first_query, queries;
};
constexpr int32_t kInvalidCoordinate = std::numeric_limits<int32_t>::min();

// A user's int32 or int64 tensor, which may hold anything.
struct Integers {
  const void* data;
  int64_t is_wide, row_stride, column_stride;

  int64_t at(int64_t row, int64_t column, int64_t most) const {
    const int64_t place = row * row_stride + column * column_stride;
    const int64_t value = is_wide ? static_cast<const int64_t*>(data)[place] : static_cast<const int32_t*>(data)[place];
    return std::clamp<int64_t>(value, 0, most);
  }
};

// sparsa.kernels.attention.problem.Cache. `kv_len` is then the capacity.
struct Cache {
  Integers lengths, pages;
  int64_t is_whole, page_size, last_page;
};

enum class Activation : int64_t { kSoftmax, kSilu, kRelu, kIdentity };

struct Call {
  View<const Element> q, k, v;
  View<Element> out;
  float *lse, *remainder;
  int64_t batch, heads, kv_heads, q_len, kv_len, dim, value_dim;
  Tiles tiles;
  int64_t heads_per_tile, by_entry, threads;
  double scale, out_scale;  // out_scale includes dropout's 1 / (1 - p)
  Activation activation;
  const float* sinks;
  const int64_t* seed;
  int64_t drop_threshold;
  Bias bias;
  Relative relative;
  Cache cache;
  ScoreFunction function;  // last, for what follows it

  // Queries that take their positions' rows of the mask may begin in the middle of a tile.
  int64_t tile_rows() const { return divide_up(q_len + (cache.is_whole ? tiles.height - 1 : 0), tiles.height); }
  int64_t mask_tile_rows() const { return divide_up(cache.is_whole ? kv_len : q_len, tiles.height); }
  bool is_latent() const {
    return v.data == k.data && value_dim <= dim && v.batch_stride == k.batch_stride &&
           v.head_stride == k.head_stride && v.row_stride == k.row_stride;
  }
  bool softmax() const { return activation == Activation::kSoftmax; }
};

struct Gradients {
  View<const Element> out;
  const float* lse;
  View<Element> q, k, v;
  View<float> bias;
  int64_t bias_part_stride;  // a bias that all queries share gets one gradient for each part
  float* projected;
  float* key_sums;  // slots of kv_len * (padded(dim) + padded(value_dim))
  int64_t parts, heads_per_wave;
};

// Zeroed floats, aligned to a vector.
class Buffer {
 public:
  explicit Buffer(int64_t count) : vectors_(new Vec[divide_up(count, kLanes)]()) {}
  operator float*() const { return reinterpret_cast<float*>(vectors_.get()); }

 private:
  std::unique_ptr<Vec[]> vectors_;
};

// Tiny weights, which ALiBi makes in bulk, give subnormal products, and x86 takes a hundred times longer over those.
struct FlushSubnormals {
#if SPARSA_AVX512 || SPARSA_AVX2
  const unsigned saved = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(saved | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved); }
#endif
};

}  // namespace sparsa::attention
