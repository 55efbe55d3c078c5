// Copies square tiles between stacks of matrices; see op.py.
#include <algorithm>
#include <cstdint>

namespace {

struct Layout {
  int64_t batch, matrices, rows, columns, batch_stride, matrix_stride, row_stride, column_stride;
};

// One tile, cut to its matrix.
template <class T> struct Tile {
  T* corner;
  int64_t rows, columns;

  Tile(T* data, const Layout& layout, int64_t batch, const int32_t* place, int64_t size)
      : corner(data + batch * layout.batch_stride + place[0] * layout.matrix_stride +
               (place[1] * layout.row_stride + place[2] * layout.column_stride) * size),
        rows(std::min(size, layout.rows - place[1] * size)),
        columns(std::min(size, layout.columns - place[2] * size)) {}
};

template <class T>
void move(const void* source, void* target, const Layout& from, const Layout& to, const int32_t* sources,
          const int32_t* targets, int64_t count, int64_t size, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (to.batch * count * size * size > 1 << 16)
  for (int64_t n = 0; n < to.batch * count; ++n) {
    const Tile<const T> in((const T*)source, from, n / count, sources + n % count * 3, size);
    const Tile<T> out((T*)target, to, n / count, targets + n % count * 3, size);
    for (int64_t i = 0; i < out.rows; ++i) {
      T* row = out.corner + i * to.row_stride;
      const int64_t copied = i < in.rows ? std::min(in.columns, out.columns) : 0;
      if (copied && from.column_stride == 1) std::copy_n(in.corner + i * from.row_stride, copied, row);
      else for (int64_t j = 0; j < copied; ++j) row[j] = in.corner[i * from.row_stride + j * from.column_stride];
      std::fill(row + copied, row + out.columns, T{});
    }
  }
}

}  // namespace

extern "C" void move_tiles(const void* source, void* target, const Layout* from, const Layout* to,
                           const int32_t* sources, const int32_t* targets, int64_t count, int64_t size, int64_t bytes,
                           int64_t threads) {
  const auto run = bytes == 1 ? move<uint8_t> : bytes == 2 ? move<uint16_t> : bytes == 4 ? move<uint32_t> : move<uint64_t>;
  run(source, target, *from, *to, sources, targets, count, size, threads);
}
