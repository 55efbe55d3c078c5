// Numbers bitmaps, so that equal ones share a number.
#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

namespace sparsa::planner {

inline uint64_t mixed(uint64_t value) {
  value = (value ^ value >> 31) * 0x9E3779B97F4A7C15;
  return value ^ value >> 29;
}

class BitmapPool {
 public:
  struct Bitmap {
    const uint32_t* words;
    uint64_t hash;
  };
  std::vector<Bitmap> bitmaps;

  explicit BitmapPool(int64_t size) : size_(size) {}

  // The number of a bitmap, which is copied if it is new.
  int32_t add(const uint32_t* words) {
    uint64_t hash = 0;
    for (int64_t n = 0; n < size_; ++n) hash += mixed(uint64_t(n) << 32 | words[n]);
    const size_t count = bitmaps.size(), number = adopt({words, mixed(hash)});
    if (number == count) {
      if (count % kPerPage == 0) pages_.emplace_back(new uint32_t[kPerPage * size_]);
      uint32_t* copy = &pages_.back()[count % kPerPage * size_];
      bitmaps[number].words = static_cast<uint32_t*>(std::memcpy(copy, words, 4 * size_));
    }
    return number;
  }

  // The same for one that outlives the pool.
  int32_t adopt(Bitmap bitmap) {
    if (2 * bitmaps.size() >= slots_.size()) {
      slots_.assign(slots_.empty() ? 16 : 2 * slots_.size(), -1);
      for (size_t number = 0; number < bitmaps.size(); ++number) slot_of(bitmaps[number]) = number;
    }
    int32_t& slot = slot_of(bitmap);
    if (slot < 0) bitmaps.push_back(bitmap), slot = bitmaps.size() - 1;
    return slot;
  }

 private:
  static constexpr size_t kPerPage = 32;

  int32_t& slot_of(Bitmap bitmap) {
    for (uint64_t at = bitmap.hash;; ++at) {
      int32_t& slot = slots_[at & (slots_.size() - 1)];
      if (slot < 0 || (bitmaps[slot].hash == bitmap.hash && !std::memcmp(bitmaps[slot].words, bitmap.words, 4 * size_)))
        return slot;
    }
  }

  const int64_t size_;
  std::vector<int32_t> slots_;
  std::vector<std::unique_ptr<uint32_t[]>> pages_;
};

}  // namespace sparsa::planner
