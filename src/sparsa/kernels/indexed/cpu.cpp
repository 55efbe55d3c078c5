// Turns a sparse index, in place, into offsets into another sparse tensor's values; see problem.py.
#include <algorithm>
#include <cstdint>

extern "C" int locate(int64_t* index, int32_t* flags, const int32_t* corners, const int32_t* bitmap_ids,
                      const uint32_t* bitmaps, int64_t nnz, int64_t size, int64_t axis, int64_t lead_stride,
                      int64_t extent, const int32_t* offsets, const int32_t* columns, const int32_t* layout,
                      int64_t block_rows, int64_t block_columns, int64_t table_size, int64_t threads) {
  const int shift = __builtin_ctzll(table_size);
  const auto block_at = [&](int64_t row, int64_t column) -> int64_t {
    if (layout) return layout[row * block_columns + column];
    const int32_t *end = columns + offsets[row + 1], *found = std::lower_bound(columns + offsets[row], end, column);
    return found < end && *found == column ? found - columns : -1;
  };
  int out_of_range = 0, missed = 0;
#pragma omp parallel for num_threads(threads) if (nnz * size * size > 1 << 14) reduction(| : out_of_range, missed)
  for (int64_t n = 0; n < nnz; ++n) {
    const int64_t id = bitmap_ids ? bitmap_ids[n] : -1;
    for (int64_t i = 0; i < size; ++i) {
      for (int64_t j = 0; j < size; ++j) {
        int64_t& element = index[(n * size + i) * size + j];
        const int64_t named = element;
        element = -1;
        if (id >= 0 && !(bitmaps[(id * size + i) * ((size + 31) / 32) + j / 32] >> (j % 32) & 1)) continue;
        if (named < 0 || named >= extent) {
          out_of_range = 1;
          continue;
        }
        const int64_t lead = corners[3 * n] + named * lead_stride;
        const int64_t row = axis == 1 ? named : corners[3 * n + 1] * size + i;
        const int64_t column = axis == 2 ? named : corners[3 * n + 2] * size + j;
        const int64_t block = block_at(lead * block_rows + (row >> shift), column >> shift);
        if (block < 0) missed = 1;
        else element = (((block << shift) + (row & (table_size - 1))) << shift) + (column & (table_size - 1));
      }
    }
  }
  if (flags) flags[0] |= out_of_range, flags[1] |= missed;
  return 0;
}
