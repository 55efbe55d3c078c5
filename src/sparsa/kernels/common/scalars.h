// Real and complex numbers one at a time, for kernels that serve every such type and must build quickly.
#pragma once

#include <cstdint>

namespace sparsa {

// Unlike std::complex's, its product has no slow path for infinities. Nor has PyTorch's.
template <class Real> struct Complex {
  Real real, imag;

  template <class Other> explicit operator Complex<Other>() const { return {Other(real), Other(imag)}; }
  Complex operator+(Complex z) const { return {real + z.real, imag + z.imag}; }
  Complex operator*(Complex z) const { return {real * z.real - imag * z.imag, real * z.imag + imag * z.real}; }
  void operator+=(Complex z) { *this = *this + z; }
};

using complex64 = Complex<float>;
using complex128 = Complex<double>;

template <class T> struct Widened { using type = double; };
template <class Real> struct Widened<Complex<Real>> { using type = complex128; };

using Element = ELEMENT;
using Sum = Widened<Element>::type;

// The sum of term(n) over [start, stop), in four chains so that additions overlap.
template <class Term> inline __attribute__((always_inline)) Sum sum_of(int64_t start, int64_t stop, Term term) {
  Sum a{}, b{}, c{}, d{};
  for (; start + 4 <= stop; start += 4) a += term(start), b += term(start + 1), c += term(start + 2), d += term(start + 3);
  if (start < stop) a += term(start);
  if (start + 1 < stop) b += term(start + 1);
  if (start + 2 < stop) c += term(start + 2);
  return (a + b) + (c + d);
}

// Calls work(matrix, first line, stop line) for runs of lines, on as many threads as `cost` terms repay.
template <class Work> void for_each_run(int64_t matrices, int64_t lines, int64_t cost, int64_t threads, Work work) {
  constexpr int64_t kTermsPerThread = 1 << 14, kRunsPerThread = 8;
  if (threads > 1 + cost / kTermsPerThread) threads = 1 + cost / kTermsPerThread;
  const int64_t runs = threads == 1 ? 1 : (threads * kRunsPerThread + matrices - 1) / matrices;
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (threads > 1)
  for (int64_t task = 0; task < matrices * runs; ++task)
    work(task / runs, lines * (task % runs) / runs, lines * (task % runs + 1) / runs);
}

}  // namespace sparsa
