// Builds CSR structures from others. compiled.py describes each routine.
//
// One that takes `total` is called twice: with no `out_columns` to find the offsets, and then to fill the columns in.
#include "products.h"

using namespace sparsa;

extern "C" int transpose(const int32_t* offsets, const int32_t* columns, int64_t leads, int64_t height, int64_t width,
                         int32_t* out_offsets, int32_t* out_columns, int32_t* order) {
  std::fill_n(out_offsets, leads * width + 1, 0);
  for (int64_t lead = 0; lead < leads; ++lead, offsets += height) {
    int32_t* next = out_offsets + lead * width + 1;  // Each column's cursor ends up as the next one's offset.
    for (int64_t at = offsets[0], stop = offsets[height]; at < stop; ++at) ++next[columns[at]];
    for (int64_t column = 0, start = offsets[0]; column < width; ++column) {
      const int32_t count = next[column];
      next[column] = start, start += count;
    }
    for (int64_t row = 0; row < height; ++row)
      for (int64_t at = offsets[row], stop = offsets[row + 1]; at < stop; ++at) {
        const int32_t place = next[columns[at]]++;
        out_columns[place] = row, order[place] = at;
      }
  }
  return kDone;
}
