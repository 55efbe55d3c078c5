// The units of work: a tile of queries, and chunks of the keys that it sees.
//
// Scores are held transposed, as [key][lane] with one query in each lane, so that softmax runs down the lanes with no
// shuffles. A chunk lists its keys one by one: keys that the tile does not see are left out, wherever they lie, so
// small blocks and scattered entries are gathered at no extra cost.
#pragma once

#include "call.h"

namespace sparsa::attention {

constexpr int kMaxLanes = 64;
constexpr int kChunkKeys = 96;
constexpr int kKeysAhead = 8;  // A cache's rows may lie a page apart, where the hardware fetches nothing ahead.

template <class T> SPARSA_INLINE void prefetch_row(const T* row, int64_t size) {
  for (int64_t d = 0; d < size; d += 64 / sizeof(T)) __builtin_prefetch(row + d);
}

template <class V, class T> SPARSA_INLINE V load_words(const T* source) {
  V words;
  std::memcpy(&words, source, sizeof words);
  return words;
}

// A range of queries, in one or more heads that share their keys and their mask.
struct QueryTile {
  int64_t batch, kv_head, mask_entry, first_row, first_tile = 0, last_tile = 0;  // `first_row` is the mask's
  int64_t length, shift;  // the item's keys, and what a query's position is ahead of its number
  int rows, count, pitch;  // `count` lanes hold a query; `pitch` rounds that up to whole vectors
  uint64_t all_lanes, first_lane_of_each_head = 0;
  int32_t head[kMaxLanes], query[kMaxLanes];  // positions; spare lanes repeat the last query, so that they can be read

  // Over a cache, the last tile row may have no rows.
  QueryTile(const Call& call, int64_t batch, int64_t first_head, int64_t tile_row) : batch(batch) {
    const int64_t height = call.tiles.height;
    kv_head = first_head / (call.heads / call.kv_heads);
    mask_entry = entry_of(call, batch, first_head);
    length = call.cache.lengths.data ? call.cache.lengths.at(batch, 0, call.kv_len) : call.kv_len;
    shift = call.cache.lengths.data ? length - call.q_len : 0;
    const int64_t origin = call.cache.is_whole ? shift : 0, top = (origin & -height) + tile_row * height;
    first_row = std::max(top, origin);
    rows = std::max<int64_t>(std::min(top + height, origin + call.q_len) - first_row, 0);
    if (rows == 0) return;
    if (top >= 0) find_tiles(call, top / height);
    const int64_t first_query = first_row - origin + shift;
    count = rows * call.heads_per_tile;
    pitch = padded(count);
    all_lanes = ~uint64_t{0} >> (64 - count);
    int lane = 0;
    for (int member = 0; member < call.heads_per_tile; ++member) {
      first_lane_of_each_head |= uint64_t{1} << lane;
      for (int row = 0; row < rows; ++row, ++lane) head[lane] = first_head + member, query[lane] = first_query + row;
    }
    for (; lane < pitch; ++lane) head[lane] = head[count - 1], query[lane] = query[count - 1];
  }

  static int64_t entry_of(const Call& call, int64_t batch, int64_t head) {
    return (call.tiles.batches > 1 ? batch : 0) * call.tiles.heads + head / (call.heads / call.tiles.heads);
  }

  template <class T> T* row(const View<T>& view, int lane) const {
    return view.row(batch, head[lane], query[lane] - shift);
  }
  int64_t stream(const Call& call, int lane) const { return batch * call.heads + head[lane]; }
  // The lane's place in a contiguous (B, H, Lq) tensor.
  int64_t index(const Call& call, int lane) const { return stream(call, lane) * call.q_len + query[lane] - shift; }

 private:
  // Without a table, a tile's number is its column.
  void find_tiles(const Call& call, int64_t tile_row) {
    const Tiles& tiles = call.tiles;
    if (!tiles.row_offsets) {
      first_tile = std::max<int64_t>(first_row + tiles.band_lo, 0) / kTileWidth;
      last_tile = std::max(first_tile, divide_up(std::min(first_row + rows + tiles.band_hi, length), kTileWidth));
      return;
    }
    const int32_t *offsets = tiles.row_offsets + mask_entry * call.mask_tile_rows() + tile_row, *all = tiles.columns;
    first_tile = offsets[0], last_tile = offsets[1];
    if (length < call.kv_len)
      last_tile = std::lower_bound(all + first_tile, all + last_tile, divide_up(length, kTileWidth)) - all;
  }
};

// Walks a tile's keys in ascending order, a chunk at a time.
class KeyChunk {
 public:
  int count = 0;
  int32_t key[kChunkKeys];
  uint64_t visible[kChunkKeys];  // the lanes that see each key; never none

  // Takes share `split` of `splits` equal shares of the keys.
  KeyChunk(const Call& call, const QueryTile& tile, int64_t split = 0, int64_t splits = 1) : call_(call), tile_(tile) {
    next_tile_ = tile.first_tile + (tile.last_tile - tile.first_tile) * split / splits;
    last_tile_ = tile.first_tile + (tile.last_tile - tile.first_tile) * (split + 1) / splits;
  }

  bool advance() {
    count = 0;
    masked_ = false;
    while (count < kChunkKeys) {
      if (pending_) take_keys();
      else if (next_tile_ < last_tile_) open_tile(next_tile_++);
      else break;
    }
    return count > 0;
  }

  bool masked() const { return masked_; }

  // Replaces, rather than adds to, what a lane may not see: a NaN there must not spread.
  void fill_masked(float* scores, float value) const {
    if (!masked_) return;
    const int pitch = tile_.pitch;
    for (int j = 0; j < count; ++j, scores += pitch) {
      const uint64_t lanes = visible[j];
      if (lanes == tile_.all_lanes) continue;
      for (int lane = 0; lane < pitch; lane += kLanes)
        store(scores + lane, select_by_bits(lanes >> lane, load(scores + lane), broadcast(value)));
    }
  }

 private:
  void find_row_ranges() {
    const Tiles& tiles = call_.tiles;
    for (int row = 0; row < padded(tile_.rows); ++row) {
      const int64_t query = tile_.first_row + row;
      int64_t start = std::max<int64_t>(query + tiles.band_lo, 0);
      int64_t stop = row < tile_.rows && tile_.query[row] >= 0 ? std::min(query + tiles.band_hi + 1, tile_.length) : 0;
      if (tiles.spans && row < tile_.rows) {
        const int32_t* span = tiles.spans + tile_.mask_entry * tiles.spans_stride + 2 * query;
        start = std::max<int64_t>(start, span[0]), stop = std::min<int64_t>(stop, span[1]);
      }
      start_[row] = start < stop ? start : 0, stop_[row] = start < stop ? stop : 0;
    }
    has_ranges_ = true;
  }

  void open_tile(int64_t index) {
    const Tiles& tiles = call_.tiles;
    first_key_ = (tiles.row_offsets ? tiles.columns[index] : index) * kTileWidth;
    const int64_t end = int64_t{first_key_} + kTileWidth;
    const int32_t kind = tiles.row_offsets ? tiles.kinds[index] : kSpans;
    const bool in_band = first_key_ >= tile_.first_row + tile_.rows - 1 + tiles.band_lo && end <= tile_.first_row + tiles.band_hi + 1;
    full_ = (tiles.row_offsets ? kind == kFull : in_band) && end <= tile_.length && tile_.query[0] >= 0;
    pending_ = ~0u;
    if (full_) return;
    if (!has_ranges_) find_row_ranges();
    WordVec seen{};
    for (int row = 0; row < tile_.rows; row += kLanes) {
      const IntVec start = maximum(load_words<IntVec>(start_ + row) - first_key_, IntVec{});
      const IntVec stop = minimum(load_words<IntVec>(stop_ + row) - first_key_, IntVec{} + kTileWidth);
      const WordVec ones = ~WordVec{};
      WordVec words = start < stop ? (ones << ((WordVec)start & 31)) & (ones >> (-(WordVec)stop & 31)) : WordVec{};
      if (kind >= 0) {
        const uint32_t* bitmap = tiles.bitmaps + kind * tiles.height + (tile_.first_row & (tiles.height - 1)) + row;
        words &= (WordVec)load(reinterpret_cast<const float*>(bitmap), tile_.rows - row);
      }
      seen |= row_words_[row / kLanes] = words;
    }
    pending_ = 0;
    for (int lane = 0; lane < kLanes; ++lane) pending_ |= seen[lane];
  }

  void take_keys() {
    uint32_t pending = pending_;
    int taken = count;
    if (full_) {
      const int first = __builtin_ctz(pending), length = std::min(kTileWidth - first, kChunkKeys - taken);
      for (int j = 0; j < length; ++j) key[taken + j] = first_key_ + first + j;
      std::fill_n(visible + taken, length, tile_.all_lanes);
      taken += length;
      pending = first + length == kTileWidth ? 0 : pending << length;
    }
    for (; pending && taken < kChunkKeys; pending &= pending - 1, ++taken) {
      const int column = __builtin_ctz(pending);
      uint64_t rows = 0;
      for (int row = 0; row < tile_.rows; row += kLanes)
        rows |= uint64_t{nonzero_bits(row_words_[row / kLanes] & (1u << column))} << row;
      key[taken] = first_key_ + column;
      visible[taken] = rows * tile_.first_lane_of_each_head;
      masked_ |= visible[taken] != tile_.all_lanes;
    }
    pending_ = pending, count = taken;
  }

  const Call& call_;
  const QueryTile& tile_;
  int64_t next_tile_, last_tile_;
  int32_t first_key_ = 0;
  uint32_t pending_ = 0;  // the open tile's keys that some query sees and no chunk has taken
  bool full_ = false, masked_ = false, has_ranges_ = false;
  int32_t start_[kMaxLanes], stop_[kMaxLanes];
  WordVec row_words_[kMaxLanes / kLanes];
};

// What a tiling holds, estimated from a sample of its tile rows. `vectors` counts each key once per vector of lanes.
struct Survey {
  double entries, keys, vectors, lanes_per_vector;
};

inline Survey survey(const Call& call) {
  const int64_t rows = call.tiles.batches * call.tiles.heads * call.tile_rows(), samples = std::min<int64_t>(rows, 61);
  const double weight = double(call.batch * call.heads / call.heads_per_tile * call.tile_rows()) / samples;
  Survey totals{0, 0, 0, kLanes};
  for (int64_t sample = 0; sample < samples; ++sample) {
    const int64_t row = (2 * sample + 1) * rows / (2 * samples), entry = row / call.tile_rows();
    const int64_t head = entry % call.tiles.heads * (call.heads / call.tiles.heads);
    const QueryTile tile(call, entry / call.tiles.heads, head, row % call.tile_rows());
    for (KeyChunk chunk(call, tile); chunk.advance();) {
      int64_t entries = 0;
      for (int j = 0; j < chunk.count; ++j) entries += __builtin_popcountll(chunk.visible[j]);
      totals.entries += weight * entries;
      totals.keys += weight * chunk.count;
      totals.vectors += weight * chunk.count * (tile.pitch / kLanes);
    }
  }
  return totals;
}

// Writes whole vectors: `target` must be padded, and its padding becomes 0.
template <class T> SPARSA_INLINE void read_row(float* target, const T* source, int64_t size, float factor = 1) {
  int64_t d = 0;
  for (; d + kLanes <= size; d += kLanes) store(target + d, load(source + d) * factor);
  if (d < size) store(target + d, load(source + d, size - d) * factor);
}

template <class T> SPARSA_INLINE void write_row(T* target, const float* source, int64_t size, float factor = 1) {
  for (int64_t d = 0; d < size; d += kLanes) store(target + d, load(source + d) * factor, size - d);
}

// A chunk's rows of k or of v, as floats.
class KeyRows {
 public:
  const int64_t size;
  const float* row[kChunkKeys];

  // Rows far apart fall into the same few cache sets, so they are worth a copy if they are read many times.
  KeyRows(const Call& call, const View<const Element>& view, int64_t size)
      : size(size), view_(view), cache_(call.cache), copies_(kChunkKeys * padded(size)),
        in_place_(std::is_same_v<Element, float> && (call.by_entry || view.row_stride == size)) {}

  const KeyRows& select(const QueryTile& tile, const KeyChunk& chunk) {
    const Element* source[kChunkKeys];
    locate(source, tile, chunk);
    const int64_t pitch = padded(size);
    if (in_place_) {
      for (int j = 0; j < chunk.count; ++j) row[j] = reinterpret_cast<const float*>(source[j]);
      return *this;
    }
    for (int j = 0; j < chunk.count; ++j) {
      if (j + kKeysAhead < chunk.count) prefetch_row(source[j + kKeysAhead], size);
      read_row(copies_ + j * pitch, source[j], size);
      row[j] = copies_ + j * pitch;
    }
    return *this;
  }

  // For values that are the first features of the keys.
  const KeyRows& share(const KeyRows& keys, const KeyChunk& chunk) {
    std::copy_n(keys.row, chunk.count, row);
    return *this;
  }

 private:
  SPARSA_INLINE void locate(const Element** source, const QueryTile& tile, const KeyChunk& chunk) const {
    const int64_t stride = view_.row_stride, size = cache_.page_size;
    if (!cache_.pages.data) {
      const Element* first = view_.row(tile.batch, tile.kv_head, 0);
      for (int j = 0; j < chunk.count; ++j) source[j] = first + chunk.key[j] * stride;
      return;
    }
    for (int j = 0; j < chunk.count;) {
      const int64_t place = chunk.key[j] / size, start = place * size;
      const Element* first = view_.row(cache_.pages.at(tile.batch, place, cache_.last_page), tile.kv_head, 0);
      for (; j < chunk.count && chunk.key[j] < start + size; ++j) source[j] = first + (chunk.key[j] - start) * stride;
    }
  }

  const View<const Element>& view_;
  const Cache& cache_;
  Buffer copies_;
  const bool in_place_;
};

}  // namespace sparsa::attention
