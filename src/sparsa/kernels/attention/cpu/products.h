// The three matrix products that both passes are made of, in two forms with one interface.
//
//   dot:             scores[key][lane]  = keys[key] . queries[lane]
//   add_to_queries:  sums[lane]         = sums[lane] * rescale[lane] + sum over keys of weights[key][lane] * keys[key]
//   add_to_keys:     sums[key]         += sum over lanes of weights[key][lane] * rows[lane]
//
// Each sums a chunk on its own before adding it to the total, which keeps the rounding error of long rows small.
#pragma once

#include "tiles.h"

namespace sparsa::attention {

// One vector of `size` floats for each lane of a tile: by lane, and by column for the products that want that.
struct LaneMatrix {
  const int64_t size, pitch;
  Buffer rows, columns;

  explicit LaneMatrix(int64_t size)
      : size(size), pitch(padded(size)), rows(kMaxLanes * pitch), columns(kMaxLanes * pitch) {}
  float* row(int lane) const { return rows + lane * pitch; }
};

// Both sizes are rounded up to whole vectors, so each buffer has its rows padded, and spare rows to match.
inline void transpose_matrix(float* target, int64_t target_pitch, const float* source, int64_t source_pitch,
                             int64_t source_rows, int64_t source_columns) {
  for (int64_t row = 0; row < source_rows; row += kLanes) {
    for (int64_t column = 0; column < source_columns; column += kLanes) {
      Vec block[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) block[i] = load(source + (row + i) * source_pitch + column);
      transpose(block);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(target + (column + i) * target_pitch + row, block[i]);
    }
  }
}

// The product of `left(row, step)` and `right[step][column]`, for a block that fits in the registers.
template <int Rows, int Vectors, class Left, class Emit>
SPARSA_INLINE void multiply_block(int64_t row, int64_t column, int64_t depth, Left left, const float* right,
                                  int64_t pitch, Emit emit) {
  Vec sums[Rows][Vectors] = {};
  right += column;
  int64_t step = 0;
  do {
    Vec loaded[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) loaded[v] = in_register(load(right + v * kLanes));
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) {
      const Vec factor = broadcast(left(row + r, step));
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add(factor, loaded[v], sums[r][v]);
    }
    right += pitch;
  } while (++step < depth);
#pragma GCC unroll 16
  for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) emit(row + r, column + v * kLanes, sums[r][v]);
}

template <int Vectors = kRegisters / 8, class Left, class Emit>
void multiply(int64_t rows, int64_t depth, Left left, const float* right, int64_t pitch, Emit emit,
              int64_t column = 0) {
  constexpr int kRows = Vectors == kRegisters / 8 ? 6 : 8;
  for (; column + Vectors * kLanes <= pitch; column += Vectors * kLanes) {
    int64_t row = 0;
    for (; row + kRows <= rows; row += kRows) multiply_block<kRows, Vectors>(row, column, depth, left, right, pitch, emit);
    if (row + 4 <= rows) multiply_block<4, Vectors>(row, column, depth, left, right, pitch, emit), row += 4;
    if (row + 2 <= rows) multiply_block<2, Vectors>(row, column, depth, left, right, pitch, emit), row += 2;
    if (row < rows) multiply_block<1, Vectors>(row, column, depth, left, right, pitch, emit);
  }
  if constexpr (Vectors > 1)
    if (column < pitch) multiply<Vectors / 2>(rows, depth, left, right, pitch, emit, column);
}

// Every lane against every key of the chunk, at the machine's full rate.
class PanelProducts {
 public:
  PanelProducts(const QueryTile& tile, const KeyChunk& chunk) : tile_(tile), chunk_(chunk) {}

  static void prepare_operand(const QueryTile& tile, LaneMatrix& matrix) {
    std::fill(matrix.row(tile.count), matrix.row(tile.pitch), 0.0f);
    transpose_matrix(matrix.columns, tile.pitch, matrix.rows, matrix.pitch, tile.count, matrix.size);
  }
  static void clear_sums(const QueryTile& tile, LaneMatrix& sums) {
    std::fill_n(+sums.columns, sums.size * tile.pitch, 0.0f);
  }
  static void finish_sums(const QueryTile& tile, LaneMatrix& sums) {
    transpose_matrix(sums.rows, sums.pitch, sums.columns, tile.pitch, sums.size, tile.count);
  }

  // Rounded as `dot` rounds, so that the two cancel exactly in a row of one key.
  static void add_row_products(const QueryTile& tile, float* sums, const LaneMatrix& a, const LaneMatrix& b) {
    for (int lane = 0; lane < tile.pitch; lane += kLanes) {
      Vec sum{};
      for (int64_t at = lane; at < a.size * tile.pitch; at += tile.pitch)
        sum = multiply_add(load(a.columns + at), load(b.columns + at), sum);
      store(sums + lane, load(sums + lane) + sum);
    }
  }

  void dot(float* scores, const KeyRows& keys, const LaneMatrix& queries) const {
    const int64_t pitch = tile_.pitch;
    multiply(
        chunk_.count, keys.size, [rows = keys.row](int64_t j, int64_t d) { return rows[j][d]; }, queries.columns, pitch,
        [=](int64_t j, int64_t lane, Vec sum) { store(scores + j * pitch + lane, sum); });
  }

  void add_to_queries(LaneMatrix& sums, const float* rescale, const float* weights, const KeyRows& keys) const {
    const int64_t pitch = tile_.pitch;
    multiply(
        keys.size, chunk_.count, [rows = keys.row](int64_t d, int64_t j) { return rows[j][d]; }, weights, pitch,
        [=, columns = +sums.columns](int64_t d, int64_t lane, Vec sum) {
          float* target = columns + d * pitch + lane;
          store(target, multiply_add(load(target), load(rescale + lane), sum));
        });
  }

  void add_to_keys(float* sums, const float* weights, const LaneMatrix& matrix) const {
    const int64_t pitch = tile_.pitch, sums_pitch = matrix.pitch;
    multiply(
        chunk_.count, tile_.count, [=](int64_t j, int64_t lane) { return weights[j * pitch + lane]; }, matrix.rows,
        sums_pitch, [=, key = chunk_.key](int64_t j, int64_t d, Vec sum) {
          float* target = sums + key[j] * sums_pitch + d;
          store(target, load(target) + sum);
        });
  }

 private:
  const QueryTile& tile_;
  const KeyChunk& chunk_;
};

// Only the visible entries, with vectors along the head dimension: for decoding and for very sparse masks, where few
// lanes see any one key.
class EntryProducts {
 public:
  EntryProducts(const QueryTile& tile, const KeyChunk& chunk) : tile_(tile), chunk_(chunk) {}

  static void prepare_operand(const QueryTile&, LaneMatrix&) {}
  static void clear_sums(const QueryTile& tile, LaneMatrix& sums) {
    std::fill(sums.row(0), sums.row(tile.count), 0.0f);
  }
  static void finish_sums(const QueryTile&, LaneMatrix&) {}
  static void add_row_products(const QueryTile& tile, float* sums, const LaneMatrix& a, const LaneMatrix& b) {
    for (int lane = 0; lane < tile.count; ++lane) {
      Vec sum{};
      for (int64_t d = 0; d < a.size; d += kLanes) sum = multiply_add(load(a.row(lane) + d), load(b.row(lane) + d), sum);
      sums[lane] += reduce_add(sum);
    }
  }

  void dot(float* scores, const KeyRows& keys, const LaneMatrix& queries) const {
    const int64_t size = keys.size, pitch = tile_.pitch;
    std::fill_n(scores, chunk_.count * pitch, 0.0f);
    if (is_shared(keys)) return in_groups([&](auto lanes, int first) { shared_dot<lanes>(scores, keys, queries, first); });
    for (int j = 0; j < chunk_.count; ++j) {
      for_each_lane(j, [&](int lane) {
        const float *key = keys.row[j], *query = queries.row(lane);
        Vec sum{};
        int64_t d = 0;
        for (; d + kLanes <= size; d += kLanes) sum = multiply_add(load(key + d), load(query + d), sum);
        if (d < size) sum = multiply_add(load(key + d, size - d), load(query + d), sum);
        scores[j * pitch + lane] = reduce_add(sum);
      });
    }
  }

  void add_to_queries(LaneMatrix& sums, const float* rescale, const float* weights, const KeyRows& keys) const {
    if (is_shared(keys)) {
      return in_groups([&](auto lanes, int first) {
        constexpr int kWide = std::min(8, kRegisters / 2 / lanes);
        int64_t d = 0;
        for (; d + kWide * kLanes <= keys.size; d += kWide * kLanes)
          shared_sum<lanes, kWide>(sums, first, d, rescale, weights, keys);
        for (; d < keys.size; d += kLanes) shared_sum<lanes, 1>(sums, first, d, rescale, weights, keys);
      });
    }
    std::fill_n(seen_count_, tile_.count, 0);
    for (int j = 0; j < chunk_.count; ++j) for_each_lane(j, [&](int lane) { seen_[lane][seen_count_[lane]++] = j; });
    for (int lane = 0; lane < tile_.count; ++lane) {
      int64_t d = 0;
      for (; d + 8 * kLanes <= keys.size; d += 8 * kLanes) add_to_query<8>(sums, lane, d, rescale, weights, keys);
      for (; d + 4 * kLanes <= keys.size; d += 4 * kLanes) add_to_query<4>(sums, lane, d, rescale, weights, keys);
      for (; d < keys.size; d += kLanes) add_to_query<1>(sums, lane, d, rescale, weights, keys);
    }
  }

  void add_to_keys(float* sums, const float* weights, const LaneMatrix& matrix) const {
    const int64_t size = matrix.pitch;
    for (int j = 0; j < chunk_.count; ++j) {
      float* target = sums + chunk_.key[j] * size;
      for_each_lane(j, [&](int lane) {
        const Vec weight = broadcast(weights[j * tile_.pitch + lane]);
        const float* row = matrix.row(lane);
        for (int64_t d = 0; d < size; d += kLanes)
          store(target + d, multiply_add(weight, load(row + d), load(target + d)));
      });
    }
  }

 private:
  template <class Visit> SPARSA_INLINE void for_each_lane(int j, Visit visit) const {
    for (uint64_t lanes = chunk_.visible[j]; lanes; lanes &= lanes - 1) visit(__builtin_ctzll(lanes));
  }

  // As in decoding: every lane sees every key, so neighbouring lanes share each load. The sums round as the others do.
  bool is_shared(const KeyRows& keys) const { return !chunk_.masked() && keys.size % kLanes == 0; }

  template <class Visit> SPARSA_INLINE void in_groups(Visit visit) const {
    int first = 0;
    for (; first + 4 <= tile_.count; first += 4) visit(std::integral_constant<int, 4>{}, first);
    for (; first < tile_.count; ++first) visit(std::integral_constant<int, 1>{}, first);
  }

  template <int Lanes> void shared_dot(float* scores, const KeyRows& keys, const LaneMatrix& queries, int first) const {
    constexpr int kKeys = std::min(4, kLanes / Lanes);
    const int last = chunk_.count - 1;
    for (int j = 0; j <= last; j += kKeys) {
      Vec sums[kLanes] = {};
      for (int64_t d = 0; d < keys.size; d += kLanes) {
#pragma GCC unroll 4
        for (int n = 0; n < kKeys; ++n) {
          __builtin_prefetch(keys.row[std::min(j + n + kKeysAhead, last)] + d);
          const Vec key = in_register(load(keys.row[std::min(j + n, last)] + d));
#pragma GCC unroll 4
          for (int lane = 0; lane < Lanes; ++lane)
            sums[n * Lanes + lane] = multiply_add(key, load(queries.row(first + lane) + d), sums[n * Lanes + lane]);
        }
      }
      const Vec totals = reduce_add_each(sums);
      for (int n = 0; n < kKeys && j + n <= last; ++n)
        for (int lane = 0; lane < Lanes; ++lane) scores[(j + n) * tile_.pitch + first + lane] = totals[n * Lanes + lane];
    }
  }

  template <int Lanes, int Vectors>
  void shared_sum(LaneMatrix& sums, int first, int64_t d, const float* rescale, const float* weights,
                  const KeyRows& keys) const {
    Vec partial[Lanes][Vectors] = {};
    for (int j = 0; j < chunk_.count; ++j) {
      if (d == 0 && j + kKeysAhead < chunk_.count) prefetch_row(keys.row[j + kKeysAhead], keys.size);
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) {
        const Vec value = in_register(load(keys.row[j] + d + v * kLanes));
#pragma GCC unroll 4
        for (int lane = 0; lane < Lanes; ++lane)
          partial[lane][v] = multiply_add(broadcast(weights[j * tile_.pitch + first + lane]), value, partial[lane][v]);
      }
    }
#pragma GCC unroll 4
    for (int lane = 0; lane < Lanes; ++lane) {
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) {
        float* target = sums.row(first + lane) + d + v * kLanes;
        store(target, multiply_add(load(target), broadcast(rescale[first + lane]), partial[lane][v]));
      }
    }
  }

  template <int Vectors>
  SPARSA_INLINE void add_to_query(LaneMatrix& sums, int lane, int64_t d, const float* rescale, const float* weights,
                                  const KeyRows& keys) const {
    Vec partial[Vectors] = {};
    for (int n = 0; n < seen_count_[lane]; ++n) {
      const int j = seen_[lane][n];
      const Vec weight = broadcast(weights[j * tile_.pitch + lane]);
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) {
        const float* source = keys.row[j] + d + v * kLanes;
        partial[v] = multiply_add(weight, Vectors > 1 ? load(source) : load(source, keys.size - d), partial[v]);
      }
    }
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) {
      float* target = sums.row(lane) + d + v * kLanes;
      store(target, multiply_add(load(target), broadcast(rescale[lane]), partial[v]));
    }
  }

  const QueryTile& tile_;
  const KeyChunk& chunk_;
  mutable int seen_count_[kMaxLanes];
  mutable uint16_t seen_[kMaxLanes][kChunkKeys];
};

}  // namespace sparsa::attention
