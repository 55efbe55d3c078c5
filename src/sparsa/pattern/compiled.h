// What the routines on CSR structures share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>

namespace sparsa {

// Their results, as in compiled.py.
enum Status { kDone, kNoMemory, kRefused };

// Zeros, or null if there is no memory. Pages that are never touched cost nothing.
template <class T> class Scratch {
 public:
  explicit Scratch(int64_t count) : data_(static_cast<T*>(std::calloc(count + 1, sizeof(T)))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { std::free(data_); }
  operator T*() const { return data_; }

 private:
  T* data_;
};

// Turns the counts in offsets[1..rows] into offsets, and returns their total, which may be too large for them.
inline int64_t accumulate(int32_t* offsets, int64_t rows) {
  int64_t total = offsets[0] = 0;
  for (int64_t row = 1; row <= rows; ++row) offsets[row] = int32_t(total += offsets[row]);
  return total;
}

}  // namespace sparsa
