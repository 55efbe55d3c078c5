// The rules of ../rules, read from the list that encoding.py writes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <vector>

namespace sparsa::planner {

enum Code { kBand = 1, kDocuments, kBox, kLines, kAllOf, kAnyOf, kNot, kAxis, kGathered = 24 };
enum Direction { kRows, kColumns, kDiagonals };

constexpr int kBatch = 32;  // the most rows that a rule answers for at once

inline uint32_t bits_below(int64_t count) { return (uint64_t{1} << std::clamp<int64_t>(count, 0, 32)) - 1; }
inline uint32_t bits_between(int64_t start, int64_t stop) { return bits_below(stop) & ~bits_below(start); }
inline int64_t floor_mod(int64_t value, int64_t period) { return (value % period + period) % period; }

struct Rows {
  int64_t entry;
  int64_t count;  // An int might alias the words, and loops over them would then not be vectorised.
  int64_t index[kBatch];

  Rows(int64_t entry, int64_t first, int64_t stop) : entry(entry), count(std::min<int64_t>(stop - first, kBatch)) {
    for (int n = 0; n < kBatch; ++n) index[n] = first + n;
  }
};

struct Rectangle {
  int64_t entry, top, bottom, left, right;  // inclusive
};

// Whether some entry of a rectangle may be kept, and whether all surely are.
struct Bounds {
  bool some, every;
};

// How the leaves that do not depend on `j - i` alone came out on a rectangle. If all are decided, two tiles on one
// diagonal with the same `outcomes` hold the same entries.
struct Verdicts {
  uint32_t outcomes = 0;
  int count = 0;
  bool decided = true;

  Bounds note(Bounds bounds) {
    decided &= bounds.some == bounds.every && ++count <= 32;
    outcomes = outcomes << 1 | bounds.every;
    return bounds;
  }
};

inline void require(bool condition) {
  if (!condition) throw std::invalid_argument("");
}

struct Reader {
  const int64_t* rest;
  int64_t left, entries;

  const int64_t* take(int64_t count) {
    require(0 <= count && count <= left);
    return left -= count, (rest += count) - count;
  }
  int64_t next() { return *take(1); }
  int64_t next_positive() { return require(left > 0 && *rest > 0), next(); }
  int64_t next_entries() { return require(left > 0 && (*rest == 1 || *rest == entries)), next(); }
};

struct Rule {
  int64_t entries = 1;

  virtual ~Rule() = default;
  virtual Bounds bounds(const Rectangle& area, Verdicts& verdicts) const = 0;
  // Bit `t` of `words[n]` is the rule at `(rows.index[n], j + t)`.
  virtual void words(const Rows& rows, int64_t j, uint32_t* words) const = 0;

  int64_t own(int64_t entry) const { return entries > 1 ? entry : 0; }
};

using RulePointer = std::unique_ptr<const Rule>;
inline RulePointer read_rule(Reader& list);

struct Band : Rule {
  const int64_t lo, hi, step;
  uint64_t comb = 0;

  explicit Band(Reader& list) : lo(list.next()), hi(list.next()), step(list.next_positive()) {
    for (int64_t t = 0; t < 32; t += step) comb |= uint64_t{1} << t;
  }

  Bounds bounds(const Rectangle& area, Verdicts&) const override {
    const int64_t lowest = area.left - area.bottom, highest = area.right - area.top;
    int64_t first = std::max(lowest, lo);
    if (step > 1) first += floor_mod(lo - first, step);
    const bool some = first <= std::min(highest, hi);
    return {some, step > 1 ? some && lowest == highest : lowest >= lo && highest <= hi};
  }

  void words(const Rows& rows, int64_t j, uint32_t* words) const override {
    for (int n = 0; n < rows.count; ++n) words[n] = bits_between(rows.index[n] + lo - j, rows.index[n] + hi + 1 - j);
    if (step == 1) return;
    for (int n = 0; n < rows.count; ++n)
      words[n] &= comb << std::min<int64_t>(floor_mod(rows.index[n] + lo - j, step), 32);
  }
};

struct Documents : Rule {
  const int64_t side, count, *const row_offsets, *const column_offsets;

  explicit Documents(Reader& list)
      : side(list.next()), count(list.next_positive()), row_offsets(list.take(count + 1)),
        column_offsets(list.take(count + 1)) {}

  // The document of a row in the shape.
  int64_t find(int64_t i) const { return std::upper_bound(row_offsets + 1, row_offsets + count, i) - row_offsets - 1; }

  std::pair<int64_t, int64_t> interval(int64_t document, int64_t i) const {
    const int64_t start = column_offsets[document], stop = column_offsets[document + 1];
    const int64_t diagonal = i + stop - row_offsets[document + 1];
    return {side < 0 ? std::max(diagonal, start) : start, side > 0 ? std::max(diagonal + 1, start) : stop};
  }

  Bounds bounds(const Rectangle& area, Verdicts& verdicts) const override {
    const auto top = interval(find(area.top), area.top), bottom = interval(find(area.bottom), area.bottom);
    const bool every = bottom.first <= area.left && area.right < top.second;
    return verdicts.note({top.first <= area.right && area.left < bottom.second, every});
  }

  void words(const Rows& rows, int64_t j, uint32_t* words) const override {
    int64_t document = 0;
    for (int n = 0; n < rows.count; ++n) {
      const int64_t i = rows.index[n];
      if (i < row_offsets[document] || i >= row_offsets[document + 1]) document = find(i);
      const auto [start, stop] = interval(document, i);
      words[n] = bits_between(start - j, stop - j);
    }
  }
};

struct Box : Rule {
  const int64_t* edges;

  explicit Box(Reader& list) { entries = list.next_entries(), edges = list.take(4 * entries); }

  Bounds bounds(const Rectangle& area, Verdicts& verdicts) const override {
    const int64_t* box = edges + 4 * own(area.entry);
    const bool rows_meet = std::max(box[0], area.top) < std::min(box[1], area.bottom + 1);
    const bool columns_meet = std::max(box[2], area.left) < std::min(box[3], area.right + 1);
    const bool every = box[0] <= area.top && area.bottom < box[1] && box[2] <= area.left && area.right < box[3];
    return verdicts.note({rows_meet && columns_meet, every});
  }

  void words(const Rows& rows, int64_t j, uint32_t* words) const override {
    const int64_t* box = edges + 4 * own(rows.entry);
    const uint32_t word = bits_between(box[2] - j, box[3] - j);
    for (int n = 0; n < rows.count; ++n) words[n] = box[0] <= rows.index[n] && rows.index[n] < box[1] ? word : 0;
  }
};

// A set of integers that reads 32 neighbours, or counts a range, in constant time.
class BitTable {
 public:
  BitTable(const int64_t* members, int64_t count) {
    least_ = *std::min_element(members, members + count);
    last_ = *std::max_element(members, members + count) - least_ + 33;
    words_.resize(last_ / 32 + 2), totals_.resize(words_.size());
    for (int64_t n = 0; n < count; ++n) words_[place(members[n]) / 32] |= 1u << place(members[n]) % 32;
    for (size_t n = 1; n < words_.size(); ++n) totals_[n] = totals_[n - 1] + __builtin_popcount(words_[n - 1]);
  }

  uint32_t word(int64_t first) const {
    const uint64_t at = place(first);
    return (words_[at / 32] | uint64_t{words_[at / 32 + 1]} << 32) >> at % 32;
  }

  int64_t count_below(int64_t stop) const {
    const uint64_t at = place(stop);
    return totals_[at / 32] + __builtin_popcount(words_[at / 32] & bits_below(at % 32));
  }

 private:
  uint64_t place(int64_t value) const { return std::clamp<int64_t>(value - least_ + 32, 0, last_); }

  int64_t least_, last_;
  std::vector<uint32_t> words_, totals_;
};

struct Lines : Rule {
  const int64_t direction;
  std::vector<BitTable> tables;

  explicit Lines(Reader& list) : direction(list.next()) {
    entries = list.next_entries();
    const int64_t count = list.next_positive();
    for (int64_t entry = 0; entry < entries; ++entry) tables.emplace_back(list.take(count), count);
  }

  Bounds bounds(const Rectangle& area, Verdicts& verdicts) const override {
    const BitTable& table = tables[own(area.entry)];
    const int64_t first = direction == kRows ? area.top : area.left - (direction == kDiagonals ? area.bottom : 0);
    const int64_t last = direction == kRows ? area.bottom : area.right - (direction == kDiagonals ? area.top : 0);
    const int64_t count = table.count_below(last + 1) - table.count_below(first);
    const Bounds bounds{count > 0, count > last - first};
    return direction == kDiagonals ? bounds : verdicts.note(bounds);
  }

  void words(const Rows& rows, int64_t j, uint32_t* words) const override {
    const BitTable& table = tables[own(rows.entry)];
    if (direction == kColumns) std::fill_n(words, rows.count, table.word(j));
    else if (direction == kRows) for (int n = 0; n < rows.count; ++n) words[n] = -(table.word(rows.index[n]) & 1);
    else for (int n = 0; n < rows.count; ++n) words[n] = table.word(j - rows.index[n]);
  }
};

struct Axis : Rule {
  const int64_t stride, size, *const starts, *const stops, period = stride * size;

  explicit Axis(Reader& list)
      : stride(list.next_positive()), size(list.next_positive()), starts(list.take(size)), stops(list.take(size)) {}

  Bounds bounds(const Rectangle& area, Verdicts& verdicts) const override {
    const bool wraps = area.top / period != area.bottom / period;
    const int64_t first = wraps ? 0 : area.top / stride % size, last = wraps ? size - 1 : area.bottom / stride % size;
    const auto kept = [&](int64_t start, int64_t stop) {
      const int64_t width = std::max<int64_t>(stop - start, 0) * stride;
      const auto below = [&](int64_t j) {
        return j / period * width + std::clamp<int64_t>(j % period - start * stride, 0, width);
      };
      return below(area.right + 1) - below(area.left);
    };
    const bool every = kept(starts[last], stops[first]) > area.right - area.left;
    return verdicts.note({kept(starts[first], stops[last]) > 0, every});
  }

  void words(const Rows& rows, int64_t j, uint32_t* words) const override {
    int64_t start[kBatch], stop[kBatch];
    for (int n = 0; n < rows.count; ++n) {
      const uint32_t coordinate = uint32_t(rows.index[n]) / uint32_t(stride) % uint32_t(size);
      start[n] = starts[coordinate] * stride, stop[n] = stops[coordinate] * stride, words[n] = 0;
    }
    for (int64_t shift = -(j % period); shift < 32; shift += period)
      for (int n = 0; n < rows.count; ++n) words[n] |= bits_between(start[n] + shift, stop[n] + shift);
  }
};

// Swaps ever smaller corners of a 32 x 32 matrix of bits.
inline void transpose(uint32_t* words) {
  uint32_t low = 0x0000FFFF;
#pragma GCC unroll 5
  for (int half = 16; half > 0; half /= 2, low ^= low << half)
    for (int first = 0; first < 32; first += 2 * half)
      for (int n = first; n < first + half; ++n) {
        const uint32_t differing = (words[n] >> half ^ words[n + half]) & low;
        words[n] ^= differing << half, words[n + half] ^= differing;
      }
}

struct Gathered : Rule {
  const int64_t direction;
  int64_t count;
  const int64_t *firsts, *indices;
  std::vector<int32_t> distinct;  // how many of the flat indices before this one are not repeats
  RulePointer source;

  explicit Gathered(Reader& list) : direction(list.next()) {
    entries = list.next_entries(), count = list.next_positive();
    firsts = list.take(entries), indices = list.take(entries * count), source = read_rule(list);
    require(source->entries <= entries);
    distinct.resize(entries * count + 1);
    for (int64_t n = 0; n < entries * count; ++n)
      distinct[n + 1] = distinct[n] + (n % count == 0 || indices[n] != indices[n - 1]);
  }

  Bounds bounds(const Rectangle& given, Verdicts& verdicts) const override {
    Rectangle area = given;
    if (direction == kColumns) area = {given.entry, given.left, given.right, given.top, given.bottom};
    const int64_t entry = own(area.entry), lines = area.bottom - area.top + 1;
    const int64_t first = entry * count + std::max<int64_t>(area.top - firsts[entry], 0);
    const int64_t last = entry * count + std::min(area.bottom - firsts[entry], count - 1);
    if (first > last) return verdicts.note({false, false});
    area.top = indices[first], area.bottom = indices[last];
    Verdicts unused;
    const Bounds bounds = source->bounds(area, unused);
    const int64_t kept = distinct[last + 1] - distinct[first];
    return verdicts.note({bounds.some && kept > 0, bounds.every && kept == lines});
  }

  void words(const Rows& rows, int64_t j, uint32_t* words) const override {
    if (direction == kRows) return copied_words(rows, j, words);
    // The source of a gathered rule is never gathered itself, so these rows are neighbours.
    uint32_t columns[32];
    copied_words(Rows(rows.entry, j, j + 32), rows.index[0], columns);
    transpose(columns);
    std::copy_n(columns, rows.count, words);
  }

  void copied_words(Rows rows, int64_t j, uint32_t* words) const {
    const int64_t entry = own(rows.entry), first = rows.index[0] - firsts[entry];
    std::fill_n(words, rows.count, 0);
    const int64_t start = std::max<int64_t>(first, 0), stop = std::min(first + rows.count, count);
    if (start >= stop) return;
    const int64_t at = entry * count + start;
    words += start - first, rows.count = stop - start;
    std::copy_n(indices + at, rows.count, rows.index);
    source->words(rows, j, words);
    for (int n = 0; n < rows.count; ++n) words[n] &= distinct[at + n] - distinct[at + n + 1];
  }
};

// And, or, or not, which has one part.
struct Combination : Rule {
  const int64_t code;
  std::vector<RulePointer> parts;

  Combination(int64_t code, Reader& list) : code(code) {
    for (int64_t count = list.next(); count > 0; --count) {
      parts.push_back(read_rule(list));
      entries = std::max(entries, parts.back()->entries);
    }
  }

  // No part is skipped: `verdicts` must list the same leaves for every rectangle.
  Bounds bounds(const Rectangle& area, Verdicts& verdicts) const override {
    Bounds all{true, true}, any{false, false};
    for (const RulePointer& part : parts) {
      const Bounds bounds = part->bounds(area, verdicts);
      all.some &= bounds.some, all.every &= bounds.every, any.some |= bounds.some, any.every |= bounds.every;
    }
    return code == kAllOf ? all : code == kAnyOf ? any : Bounds{!all.every, !all.some};
  }

  void words(const Rows& rows, int64_t j, uint32_t* words) const override {
    const uint32_t flip_parts = code == kAllOf ? ~0u : 0, flip_result = code == kAnyOf ? 0 : ~0u;
    uint32_t any[kBatch] = {}, more[kBatch] = {};
    for (const RulePointer& part : parts) {
      part->words(rows, j, more);
      for (int n = 0; n < kBatch; ++n) any[n] |= more[n] ^ flip_parts;
    }
    for (int n = 0; n < rows.count; ++n) words[n] = any[n] ^ flip_result;
  }
};

inline RulePointer read_rule(Reader& list) {
  switch (const int64_t code = list.next()) {
    case kBand: return RulePointer(new Band(list));
    case kDocuments: return RulePointer(new Documents(list));
    case kBox: return RulePointer(new Box(list));
    case kLines: return RulePointer(new Lines(list));
    case kAxis: return RulePointer(new Axis(list));
    case kGathered: return RulePointer(new Gathered(list));
    default: return require(kAllOf <= code && code <= kNot), RulePointer(new Combination(code, list));
  }
}

}  // namespace sparsa::planner
