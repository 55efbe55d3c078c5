// Arithmetic on a pack: one number from each of the matrices that are solved together. See solve.h.
#pragma once

constexpr bool kSingle = sizeof(Float) == 4;
constexpr int kMantissaBits = kSingle ? 23 : 52;
constexpr int kExponentBias = kSingle ? 127 : 1023;

constexpr Float two_to(int exponent) {
  Float power = 1, base = exponent < 0 ? 0.5 : 2;
  for (int rest = exponent < 0 ? -exponent : exponent; rest > 0; rest /= 2) {
    if (rest % 2) power *= base;
    if (rest > 1) base *= base;
  }
  return power;
}

constexpr Float kEpsilon = two_to(-kMantissaBits);
constexpr Float kSmallestNormal = two_to(1 - kExponentBias);
constexpr Float kNegligible = kSmallestNormal / kEpsilon;  // beside a matrix whose largest entry is about 1

EIG_INLINE Real real_of(Float value) { return value - Real{}; }
EIG_INLINE Index index_of(int value) { return value + Index{}; }

template <class T> EIG_INLINE T select(Mask mask, T chosen, T other) { return mask ? chosen : other; }
template <class T> EIG_INLINE T larger(T a, T b) { return a > b ? a : b; }
template <class T> EIG_INLINE T smaller(T a, T b) { return a < b ? a : b; }

// 1 / x for x rounded down to a power of two, without a division.
EIG_INLINE Real inverse_power(Real x) {
  return from_bits((2 * kExponentBias - (to_bits(x) >> kMantissaBits)) << kMantissaBits);
}

// The power of two that brings `size` to about 1. Scaling by it is exact, and keeps squares from underflowing.
EIG_INLINE Real unit_scale(Real size) { return inverse_power(larger(size, real_of(kSmallestNormal))); }

EIG_INLINE Real conjugate(Real x) { return x; }
EIG_INLINE Real magnitude(Real x) { return absolute(x); }
EIG_INLINE Real largest_part(Real x) { return absolute(x); }
EIG_INLINE Real squared_modulus(Real x) { return x * x; }

struct alignas(2 * sizeof(Float)) alignas(Real) Complex {
  Real re, im;
};

EIG_INLINE Complex operator-(Complex a) { return {-a.re, -a.im}; }
EIG_INLINE Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
EIG_INLINE Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
EIG_INLINE Complex operator*(Complex a, Real b) { return {a.re * b, a.im * b}; }
EIG_INLINE Complex operator*(Complex a, Complex b) { return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; }

EIG_INLINE Complex select(Mask mask, Complex a, Complex b) { return {mask ? a.re : b.re, mask ? a.im : b.im}; }
EIG_INLINE Complex as_complex(Real x) { return {x, Real{}}; }
EIG_INLINE Complex as_complex(Complex x) { return x; }
EIG_INLINE Complex conjugate(Complex x) { return {x.re, -x.im}; }
EIG_INLINE Real magnitude(Complex x) { return absolute(x.re) + absolute(x.im); }  // within 1.42 times the modulus
EIG_INLINE Real largest_part(Complex x) { return larger(absolute(x.re), absolute(x.im)); }
EIG_INLINE Real squared_modulus(Complex x) { return x.re * x.re + x.im * x.im; }

EIG_INLINE Complex operator/(Complex a, Complex b) {
  const Real scale = unit_scale(magnitude(b));
  return (a * scale) * (conjugate(b * scale) * (1 / squared_modulus(b * scale)));
}

// Either root.
EIG_INLINE Complex square_root(Complex x) {
  const Real scale = unit_scale(magnitude(x)), modulus = square_root(squared_modulus(x * scale)) * inverse_power(scale);
  const Real major = square_root((modulus + absolute(x.re)) / 2), minor = major > 0 ? x.im / (2 * major) : Real{};
  return select(x.re >= 0, Complex{major, minor}, Complex{minor, major});
}

// x = direction * modulus, for x of at most about 1. A vanishing x points along the real axis.
template <class T> struct Polar {
  T direction;
  Real modulus;
};
EIG_INLINE Polar<Real> polar(Real x) { return {x < 0 ? real_of(-1) : real_of(1), absolute(x)}; }
EIG_INLINE Polar<Complex> polar(Complex x) {
  const Real square = squared_modulus(x), modulus = square_root(square);
  return {select(square > kNegligible, x * (1 / modulus), as_complex(real_of(1))), modulus};
}

constexpr Float kLogOfZero = -two_to(20);  // below any sum of logarithms along a path

// The nearest whole number, for x well below 1 / kEpsilon.
EIG_INLINE Real rounded(Real x) { return (x + Float(1.5) / kEpsilon) - Float(1.5) / kEpsilon; }

// log2 |x| to within 0.1, and exact for a power of two. It is a multiple of 1 / 32, so that sums are exact.
EIG_INLINE Real log_size(Real x) {
  constexpr Float kCarrier = two_to(kMantissaBits - 5);  // its last bit is worth 1 / 32
  const Mask subnormal = absolute(x) < kSmallestNormal;
  const Bits leading = to_bits(absolute(subnormal ? x * (1 / kEpsilon) : x)) >> (kMantissaBits - 5);
  const Real log = from_bits(to_bits(real_of(kCarrier)) + leading) - (kCarrier + kExponentBias);
  return x == 0 ? real_of(kLogOfZero) : subnormal ? log - kMantissaBits : log;
}
EIG_INLINE Real log_size(Complex x) {
  const Real major = largest_part(x), ratio = major > 0 ? smaller(absolute(x.re), absolute(x.im)) / major : Real{};
  return log_size(major) + log_size(square_root(1 + ratio * ratio));
}

// 2 ** exponent, for a whole exponent that a normal number can have.
EIG_INLINE Real power_of_two(Real exponent) {
  return from_bits((to_bits(exponent + (1 / kEpsilon + kExponentBias)) & (2 * kExponentBias + 1)) << kMantissaBits);
}

// 2 ** exponent for any whole exponent. Three factors reach from the least Float to the greatest.
struct PowerOfTwo {
  Real factors[3];

  EIG_INLINE explicit PowerOfTwo(Real exponent) {
    for (Real& factor : factors) {
      const Real step = larger(smaller(exponent, real_of(kExponentBias - 1)), real_of(1 - kExponentBias));
      factor = power_of_two(step), exponent -= step;
    }
  }
  template <class T> EIG_INLINE T times(T x) const { return x * factors[0] * factors[1] * factors[2]; }
};

// A team member that is masked off neither reads nor writes `target`, which may belong to another.
template <class T> EIG_INLINE void assign(Mask mask, T& target, T value) {
  if (kPack > 1 || any(mask)) target = select(mask, value, target);
}

template <class T> EIG_INLINE void swap_lanes(T& a, T& b, int member) {
  const auto kept = lane(a, member);
  set_lane(a, member, lane(b, member));
  set_lane(b, member, kept);
}

EIG_INLINE void swap_lanes(Complex& a, Complex& b, int member) {
  swap_lanes(a.re, b.re, member);
  swap_lanes(a.im, b.im, member);
}

#if IS_COMPLEX
using Scalar = Complex;
EIG_INLINE Scalar scalar_of(Real x) { return as_complex(x); }
#else
using Scalar = Real;
EIG_INLINE Scalar scalar_of(Real x) { return x; }
#endif
constexpr int kParts = IS_COMPLEX ? 2 : 1;
