// Finds the tiles of one tile row. Work follows the tiles kept, not the row's length.
#pragma once

#include "pool.h"
#include "rules.h"

namespace sparsa::planner {

constexpr int32_t kFull = -1, kSpans = -2, kEmpty = -3, kUnknown = -4;
constexpr int kMostRows = 128, kMostWords = kMostRows * 128 / 32;
constexpr int64_t kWidestScan = 16;  // tiles that are looked up one by one, and not bisected

inline int64_t ceil_div(int64_t size, int64_t step) { return (size + step - 1) / step; }

struct Pattern {
  const int32_t *row_offsets, *columns, *bitmap_ids;  // `row_offsets` is null without a pattern
  const uint32_t* bitmaps;
  int64_t block_count, bitmap_count, block_size, entries;

  // Its tensors may have been written since they were checked.
  void check(int64_t row_count, int64_t column_count) const {
    const int64_t rows = entries * ceil_div(row_count, block_size), width = ceil_div(column_count, block_size);
    bool valid = row_offsets[0] == 0 && row_offsets[rows] <= block_count;
    for (int64_t row = 0; row < rows; ++row) valid &= row_offsets[row] <= row_offsets[row + 1];
    require(valid);
    for (int64_t n = 0; n < row_offsets[rows]; ++n)
      valid &= 0 <= columns[n] && columns[n] < width && (!bitmap_count || bitmap_ids[n] < bitmap_count);
    require(valid);
  }
};

// A mask as `band & spans & rest & pattern`, and the tiles' shape, whose sides are powers of two.
struct Problem {
  int64_t rows, columns, height, width, lo, hi;
  const int32_t* spans;  // null, or as in `Tiles`
  int64_t span_entries;
  Pattern pattern;
  int64_t bounds_only;  // Tiles that bounds leave open are kept unseen.

  int64_t row_words() const { return ceil_div(width, 32); }
};

// Neighbouring tiles of one kind.
struct Run {
  int32_t first, count, kind;
};

// One thread's state.
class TileRow {
 public:
  BitmapPool pool;

  TileRow(const Problem& problem, const Combination& rest)
      : pool(problem.height * problem.row_words()), problem_(problem), rest_(rest),
        shift_(__builtin_ctz(problem.width)) {}

  // Appends the row's tiles to `runs`, and returns their number.
  int64_t plan(int64_t entry, int64_t tile_row, std::vector<Run>& runs) {
    entry_ = entry, top_ = tile_row * problem_.height, rows_ = std::min(problem_.height, problem_.rows - top_);
    runs_ = &runs, count_ = 0;
    find_reach();
    if (problem_.pattern.row_offsets) walk_pattern();
    else for (const auto& [first, stop] : reach_) search(first, stop);
    return count_;
  }

 private:
  // The part of one of the pattern's blocks that lies in one tile.
  struct Piece {
    int32_t tile, block_row, block_column, bitmap;
  };

  // The kind of the tiles that something is the same for. A later key takes the slot of an earlier one.
  struct Memo {
    uint64_t key;
    int64_t diagonal;
    int32_t kind = kUnknown;
  };

  // Each row's interval under the band and the spans, the tiles that those reach, and those that they all cover.
  void find_reach() {
    const int32_t* spans = problem_.spans;
    if (spans) spans += 2 * ((problem_.span_entries > 1 ? entry_ * problem_.rows : 0) + top_);
    int64_t last_start = 0, first_stop = problem_.columns;
    bool in_order = true;
    reach_.clear();
    span_first_ = 0, span_stop_ = problem_.columns;
    for (int64_t n = 0; n < rows_; ++n) {
      const int64_t own_start = spans ? std::max(spans[2 * n], 0) : 0;
      const int64_t own_stop = spans ? std::min<int64_t>(spans[2 * n + 1], problem_.columns) : problem_.columns;
      const int64_t start = start_[n] = std::max(top_ + n + problem_.lo, own_start);
      const int64_t stop = stop_[n] = std::min(top_ + n + problem_.hi + 1, own_stop);
      span_first_ = std::max(span_first_, own_start), span_stop_ = std::min(span_stop_, own_stop);
      last_start = std::max(last_start, start), first_stop = std::min(first_stop, stop);
      if (start >= stop) continue;
      const int64_t first = start >> shift_, end = ((stop - 1) >> shift_) + 1;
      if (!reach_.empty() && first <= reach_.back().second && end >= reach_.back().first) {
        in_order &= first >= reach_.back().first;
        reach_.back() = {std::min(first, reach_.back().first), std::max(end, reach_.back().second)};
      } else {
        in_order &= reach_.empty() || first > reach_.back().second;
        reach_.emplace_back(first, end);
      }
    }
    full_first_ = ceil_div(last_start, problem_.width), full_stop_ = std::max<int64_t>(first_stop, 0) >> shift_;
    if (in_order) return;
    std::sort(reach_.begin(), reach_.end());
    size_t last = 0;
    for (const auto& run : reach_) {
      if (run.first > reach_[last].second) reach_[++last] = run;
      else reach_[last].second = std::max(reach_[last].second, run.second);
    }
    reach_.resize(last + 1);
  }

  Rectangle area(int64_t first, int64_t stop) const {
    return {entry_, top_, top_ + rows_ - 1, first << shift_, std::min(stop << shift_, problem_.columns) - 1};
  }

  int32_t plain_kind(int64_t tile) const { return full_first_ <= tile && tile < full_stop_ ? kFull : kSpans; }

  // Whether neither the shape nor the spans cut the tile, so that others can be like it.
  bool is_uncut(int64_t tile) const {
    return rows_ == problem_.height && span_first_ <= tile << shift_ && (tile + 1) << shift_ <= span_stop_;
  }

  void emit(int64_t first, int64_t stop, int32_t kind) {
    if (first >= stop || kind == kEmpty) return;
    Run* last = count_ ? &runs_->back() : nullptr;
    if (last && last->kind == kind && last->first + last->count == first) last->count += stop - first;
    else runs_->push_back({int32_t(first), int32_t(stop - first), kind});
    count_ += stop - first;
  }

  // Halves a range of tiles until the rule's bounds decide it.
  void search(int64_t first, int64_t stop) {
    Verdicts verdicts;
    const Bounds bounds = rest_.bounds(area(first, stop), verdicts);
    if (!bounds.some) return;
    if (bounds.every) {
      const int64_t full_first = std::clamp(full_first_, first, stop);
      const int64_t full_stop = std::clamp(full_stop_, full_first, stop);
      emit(first, full_first, kSpans), emit(full_first, full_stop, kFull), emit(full_stop, stop, kSpans);
    } else if (verdicts.decided && stop - first <= kWidestScan) {
      const uint64_t key = uint64_t(rest_.own(entry_)) << 32 | verdicts.outcomes;
      for (int64_t tile = first; tile < stop; ++tile) {
        const auto settle = [&] { return kind_of(tile); };
        emit(tile, tile + 1, is_uncut(tile) ? remembered(key, (tile << shift_) - top_, settle) : settle());
      }
    } else if (stop - first == 1) {
      emit(first, stop, kind_of(first));
    } else {
      search(first, (first + stop) / 2), search((first + stop) / 2, stop);
    }
  }

  template <class Settle> int32_t remembered(uint64_t key, int64_t diagonal, Settle settle) {
    const int side = __builtin_ctz(problem_.height | problem_.width);
    if (memo_.empty()) {
      const int64_t diagonals = problem_.rows > problem_.height ? (problem_.rows + problem_.columns) >> side : 0;
      memo_.resize(size_t{2} << (63 - __builtin_clzll(std::clamp<int64_t>(2 * diagonals, 1, 1 << 14))));
    }
    Memo& memo = memo_[(mixed(key) + (diagonal >> side)) & (memo_.size() - 1)];
    if (memo.kind == kUnknown || memo.key != key || memo.diagonal != diagonal) memo = {key, diagonal, settle()};
    return memo.kind;
  }

  // The kind of a tile that the band and the spans reach. With pieces, only their entries count.
  int32_t kind_of(int64_t tile, const Piece* first = nullptr, const Piece* last = nullptr) {
    Verdicts unused;
    const Rectangle tile_area = area(tile, tile + 1);
    const Bounds bounds = rest_.bounds(tile_area, unused);
    if (!bounds.some) return kEmpty;
    if ((bounds.every && !first) || problem_.bounds_only) return plain_kind(tile);

    const int64_t pitch = problem_.row_words();
    std::fill_n(words_, problem_.height * pitch, 0);
    for (const Piece* piece = first; piece != last; ++piece) paint(*piece, tile_area);
    uint32_t kept = 0, dropped = 0;
    for (int64_t row = 0; row < rows_; row += kBatch) {
      const Rows rows(entry_, top_ + row, top_ + rows_);
      for (int64_t word = 0, j = tile_area.left; j <= tile_area.right; ++word, j += 32) {
        uint32_t bits[kBatch];
        if (bounds.every) std::fill_n(bits, kBatch, ~0u);
        else rest_.words(rows, j, bits);
        const uint32_t in_shape = bits_below(tile_area.right + 1 - j);
        uint32_t* const column = words_ + row * pitch + word;
        for (int n = 0; first && n < rows.count; ++n) bits[n] &= column[n * pitch];
        for (int n = 0; n < rows.count; ++n) {
          const uint32_t visible = in_shape & bits_between(start_[row + n] - j, stop_[row + n] - j);
          kept |= bits[n] & visible, dropped |= ~bits[n] & visible;
        }
        for (int n = 0; n < rows.count; ++n) column[n * pitch] = bits[n] & in_shape;
      }
    }
    return !kept ? kEmpty : !dropped ? plain_kind(tile) : pool.add(words_);
  }

  // The word of a block's row that holds column `column` of the block, from that column on.
  uint32_t block_word(int32_t bitmap, int64_t row, int64_t column) const {
    const int64_t size = problem_.pattern.block_size;
    return problem_.pattern.bitmaps[(bitmap * size + row) * ceil_div(size, 32) + column / 32] >> column % 32;
  }

  void paint(const Piece& piece, const Rectangle& tile) {
    const int64_t size = problem_.pattern.block_size, top = piece.block_row * size, left = piece.block_column * size;
    const int64_t stop = std::min(left + size, tile.right + 1), pitch = problem_.row_words();
    for (int64_t j = std::max(left, tile.left); j < stop; j += 32)
      for (int64_t i = std::max(top, tile.top); i < std::min(top + size, tile.bottom + 1); ++i) {
        const uint32_t bits = piece.bitmap < 0 ? ~0u : block_word(piece.bitmap, i - top, j - left);
        words_[(i - tile.top) * pitch + (j - tile.left) / 32] |= (bits & bits_below(stop - j)) << (j - tile.left) % 32;
      }
  }

  void find_pieces() {
    const Pattern& pattern = problem_.pattern;
    const int64_t size = pattern.block_size, wide = std::min(size, problem_.width), tall = std::min(size, rows_);
    const int32_t* offsets = pattern.row_offsets + (pattern.entries > 1 ? entry_ * ceil_div(problem_.rows, size) : 0);
    pieces_.clear();
    for (int64_t row = top_ / size; row * size < top_ + rows_; ++row)
      for (int64_t block = offsets[row]; block < offsets[row + 1]; ++block) {
        const int32_t column = pattern.columns[block], id = pattern.bitmap_count ? pattern.bitmap_ids[block] : kFull;
        const int64_t first_row = top_ & (size - 1), step = std::max<int64_t>(wide, 32);
        for (int64_t left = 0; left < size; left += step) {
          uint32_t used = id < 0 || wide >= 32 ? ~0u : 0;  // Narrow tiles of a partial block are often empty.
          for (int64_t n = 0; id >= 0 && wide < 32 && n < tall; ++n) used |= block_word(id, first_row + n, left);
          for (int64_t j = left; j < std::min(left + step, size); j += wide)
            if (used >> (j - left) & bits_below(wide) && column * size + j < problem_.columns)
              pieces_.push_back({int32_t((column * size + j) >> shift_), int32_t(row), column, id});
        }
      }
    if (size < rows_) std::sort(pieces_.begin(), pieces_.end(), [](auto& a, auto& b) { return a.tile < b.tile; });
  }

  void walk_pattern() {
    find_pieces();
    const int64_t size = problem_.pattern.block_size, down = ceil_div(rows_, size);
    const int64_t across = ceil_div(problem_.width, size);
    const bool has_arrangements = rest_.parts.empty() && down * across <= 64;
    auto run = reach_.begin();
    for (const Piece *first = pieces_.data(), *const end = first + pieces_.size(), *last; first != end; first = last) {
      const int64_t tile = first->tile;
      bool whole_blocks = true;
      uint64_t arrangement = 0;
      for (last = first; last != end && last->tile == tile; ++last) {
        whole_blocks &= last->bitmap < 0;
        const int64_t place = (last->block_row & (down - 1)) * across + (last->block_column & (across - 1));
        arrangement |= uint64_t{1} << place % 64;
      }
      while (run != reach_.end() && run->second <= tile) ++run;
      if (run == reach_.end() || tile < run->first) continue;
      const auto settle = [&] { return kind_of(tile, first, last); };
      if (whole_blocks && last - first == down * across) search(tile, tile + 1);
      else if (!whole_blocks || !has_arrangements || !is_uncut(tile) || plain_kind(tile) != kFull)
        emit(tile, tile + 1, settle());
      else emit(tile, tile + 1, remembered(arrangement, 0, settle));  // Without a rule, `search` remembers nothing.
    }
  }

  const Problem& problem_;
  const Combination& rest_;
  const int shift_;
  int64_t entry_, top_, rows_, count_;
  int64_t full_first_, full_stop_;  // the tiles wholly inside the band and the spans
  int64_t span_first_, span_stop_;  // the columns in every row's span
  int64_t start_[kMostRows], stop_[kMostRows];
  uint32_t words_[kMostWords];
  std::vector<Run>* runs_;
  std::vector<std::pair<int64_t, int64_t>> reach_;
  std::vector<Piece> pieces_;
  std::vector<Memo> memo_;
};

}  // namespace sparsa::planner
