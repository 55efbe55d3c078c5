// The numbers that two ascending lists share.
#pragma once

#include <algorithm>
#include <cstdint>

namespace sparsa {

constexpr int64_t kMuchLonger = 16;

// Calls visit(a, b) wherever *a == *b. A much longer list is searched instead of walked.
template <class Visit>
inline __attribute__((always_inline)) void intersect(const int32_t* a, const int32_t* a_end, const int32_t* b,
                                                     const int32_t* b_end, Visit visit) {
  const bool search_a = a_end - a > kMuchLonger * (b_end - b), search_b = b_end - b > kMuchLonger * (a_end - a);
  while (a < a_end && b < b_end) {
    if (*a == *b) visit(a++, b++);
    else if (*a < *b) a = search_a ? std::lower_bound(a, a_end, *b) : a + 1;
    else b = search_b ? std::lower_bound(b, b_end, *a) : b + 1;
  }
}

}  // namespace sparsa
