// The trial kernel: a toolchain that builds and loads this has C++ headers, vector types and, if asked, OpenMP.
#include <cstdint>
#ifdef _OPENMP
#include <omp.h>
#endif

typedef float Floats __attribute__((vector_size(16)));
typedef int32_t Ints __attribute__((vector_size(16)));

// GCC 8 has C++17, but lacks this builtin of simd.h.
Floats convert(Ints lanes) { return __builtin_convertvector(lanes, Floats); }

extern "C" int count_threads(int64_t threads) {
  int count = 0;
#pragma omp parallel num_threads(threads) reduction(+ : count)
  count += 1;
  return count;
}
