// The widest vectors of the machine that compiles this: AVX-512, AVX2, or 16 bytes (NEON, SSE, anything else).
//
// They are the compiler's own vector types, so arithmetic, comparisons, `mask ? a : b` and `v[lane]` all work, with
// scalars too. Intrinsics appear only where the portable form would be slow. Nothing here survives -ffast-math.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512VL__) && defined(__AVX512DQ__)
#define SPARSA_AVX512 1
#include <immintrin.h>
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define SPARSA_AVX2 1
#include <immintrin.h>
#elif defined(__aarch64__)
#define SPARSA_NEON 1
#include <arm_neon.h>
#endif

#define SPARSA_INLINE inline __attribute__((always_inline))

namespace sparsa {

#if SPARSA_AVX512
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif SPARSA_AVX2
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif SPARSA_NEON
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif
constexpr int kLanes = kVectorBytes / sizeof(float);

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLog2E = 1.44269504088896341f;
constexpr float kLn2 = 0.693147180559945309f;

typedef float Vec __attribute__((vector_size(kVectorBytes)));
typedef double DoubleVec __attribute__((vector_size(kVectorBytes)));
typedef int32_t IntVec __attribute__((vector_size(kVectorBytes)));  // also what comparing two Vec gives
typedef uint32_t WordVec __attribute__((vector_size(kVectorBytes)));
typedef uint16_t HalfBitsVec __attribute__((vector_size(kVectorBytes / 2)));

struct bfloat16 { uint16_t bits; };
struct float16 { uint16_t bits; };

// What elements of type T are computed in: double for double, and float for the rest.
template <class T> using ScalarOf = std::conditional_t<std::is_same_v<T, double>, double, float>;
template <class T> struct VectorFor { using type = Vec; };
template <> struct VectorFor<double> { using type = DoubleVec; };
template <class T> using VecOf = typename VectorFor<T>::type;
template <class T> constexpr int kLanesOf = kVectorBytes / sizeof(ScalarOf<T>);

template <class To, class From> SPARSA_INLINE To reinterpret(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  std::memcpy(&result, &value, sizeof result);
  return result;
}

// Subtracting zero keeps the sign of -0, so the compiler may drop it; adding zero would cost an instruction.
SPARSA_INLINE Vec broadcast(float value) { return value - Vec{}; }
SPARSA_INLINE DoubleVec broadcast(double value) { return value - DoubleVec{}; }

SPARSA_INLINE IntVec lane_indices() {
  IntVec indices{};
  for (int lane = 0; lane < kLanes; ++lane) indices[lane] = lane;
  return indices;
}

// Lane i is `set` where bit i of `bits` is 1, and `clear` elsewhere.
SPARSA_INLINE Vec select_by_bits(uint32_t bits, Vec set, Vec clear) {
#if SPARSA_AVX512
  return _mm512_mask_blend_ps(static_cast<__mmask16>(bits), clear, set);
#else
  return (((IntVec{} + 1) << lane_indices()) & static_cast<int32_t>(bits)) != 0 ? set : clear;
#endif
}

// Bit i of the result says whether lane i is other than zero.
SPARSA_INLINE uint32_t nonzero_bits(WordVec words) {
#if SPARSA_AVX512
  return _mm512_test_epi32_mask((__m512i)words, (__m512i)words);
#elif SPARSA_AVX2
  return _mm256_movemask_ps((__m256)(words != 0));
#else
  uint32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= uint32_t{words[lane] != 0} << lane;
  return bits;
#endif
}

// ---- Conversions, rounding to nearest even ----

SPARSA_INLINE Vec widen(HalfBitsVec bits, bfloat16) {
#if SPARSA_AVX512
  return (Vec)((WordVec)_mm512_cvtepu16_epi32((__m256i)bits) << 16);
#elif SPARSA_AVX2
  return (Vec)((WordVec)_mm256_cvtepu16_epi32((__m128i)bits) << 16);
#else
  return (Vec)(__builtin_convertvector(bits, WordVec) << 16);
#endif
}

SPARSA_INLINE HalfBitsVec narrow(Vec value, bfloat16) {
  const WordVec bits = (WordVec)value;
  const WordVec rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector(value == value ? rounded : WordVec{} + 0x7FC0, HalfBitsVec);
}

SPARSA_INLINE Vec widen(HalfBitsVec bits, float16) {
#if SPARSA_AVX512
  return _mm512_cvtph_ps((__m256i)bits);
#elif SPARSA_AVX2
  return _mm256_cvtph_ps((__m128i)bits);
#elif SPARSA_NEON
  return (Vec)vcvt_f32_f16((float16x4_t)bits);
#else
  const WordVec word = __builtin_convertvector(bits, WordVec), magnitude = word & 0x7FFF;
  const WordVec normal = (magnitude << 13) + (112u << 23);
  const WordVec subnormal = (WordVec)(__builtin_convertvector((IntVec)magnitude, Vec) * 0x1p-24f);
  const WordVec finite = magnitude < 0x400 ? subnormal : normal;
  return (Vec)((magnitude >= 0x7C00 ? normal | 0x7F800000 : finite) | (word & 0x8000) << 16);
#endif
}

SPARSA_INLINE HalfBitsVec narrow(Vec value, float16) {
#if SPARSA_AVX512
  return (HalfBitsVec)_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif SPARSA_AVX2
  return (HalfBitsVec)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif SPARSA_NEON
  return (HalfBitsVec)vcvt_f16_f32((float32x4_t)value);
#else
  const WordVec word = (WordVec)value, magnitude = word & 0x7FFFFFFF;
  const WordVec normal = (magnitude - (112u << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
  // One unit in the last place of 0.5 is the smallest float16, so the addition does the rounding.
  const WordVec subnormal = (WordVec)((Vec)magnitude + 0.5f) - 0x3F000000;
  WordVec result = magnitude < (113u << 23) ? subnormal : normal;
  result = magnitude >= (143u << 23) ? WordVec{} + 0x7C00 : result;
  result = magnitude > 0x7F800000 ? WordVec{} + 0x7E00 : result;
  return __builtin_convertvector(result | ((word >> 16) & 0x8000), HalfBitsVec);
#endif
}

SPARSA_INLINE float to_scalar(float value) { return value; }
SPARSA_INLINE double to_scalar(double value) { return value; }
SPARSA_INLINE float to_scalar(bfloat16 value) { return reinterpret<float>(uint32_t{value.bits} << 16); }
SPARSA_INLINE float to_scalar(float16 value) { return widen(HalfBitsVec{value.bits}, float16{})[0]; }

template <class T> SPARSA_INLINE T from_scalar(ScalarOf<T> value) {
  if constexpr (std::is_floating_point_v<T>) return value;
  else return T{narrow(Vec{value}, T{})[0]};
}

// ---- Memory: T is float, double, bfloat16 or float16, at any alignment ----

template <class T> SPARSA_INLINE VecOf<T> load(const T* source) {
  std::conditional_t<sizeof(T) == 2, HalfBitsVec, VecOf<T>> raw;
  std::memcpy(&raw, source, sizeof raw);
  if constexpr (sizeof(T) == 2) return widen(raw, T{});
  else return raw;
}

template <class T> SPARSA_INLINE void store(T* target, VecOf<T> value) {
  if constexpr (sizeof(T) == 2) {
    const HalfBitsVec raw = narrow(value, T{});
    std::memcpy(target, &raw, sizeof raw);
  } else {
    std::memcpy(target, &value, sizeof value);
  }
}

// The first `count` lanes, then zeros. Touches no other memory; `count` may be 0, or more than a vector.
template <class T> SPARSA_INLINE VecOf<T> load(const T* source, int64_t count) {
  if (count >= kLanesOf<T>) return load(source);
#if SPARSA_AVX512
  const __mmask16 lanes = (1u << count) - 1;
  if constexpr (sizeof(T) == 2) return widen((HalfBitsVec)_mm256_maskz_loadu_epi16(lanes, source), T{});
  else if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps(lanes, source);
  else return _mm512_maskz_loadu_pd(lanes, source);
#else
#if SPARSA_AVX2
  if constexpr (sizeof(T) == 4) return _mm256_maskload_ps(source, (__m256i)(lane_indices() < int32_t(count)));
#endif
  T padded[kLanesOf<T>] = {};
  std::memcpy(padded, source, count * sizeof(T));
  return load(padded);
#endif
}

template <class T> SPARSA_INLINE void store(T* target, VecOf<T> value, int64_t count) {
  if (count >= kLanesOf<T>) return store(target, value);
#if SPARSA_AVX512
  const __mmask16 lanes = (1u << count) - 1;
  if constexpr (sizeof(T) == 2) _mm256_mask_storeu_epi16(target, lanes, (__m256i)narrow(value, T{}));
  else if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(target, lanes, value);
  else _mm512_mask_storeu_pd(target, lanes, value);
#else
  T padded[kLanesOf<T>];
  store(padded, value);
  std::memcpy(target, padded, count * sizeof(T));
#endif
}

// For a loaded vector with several uses. Tuned for AMD, GCC would load it again for each, which halves a product's rate.
template <class V> SPARSA_INLINE V in_register(V value) {
#if SPARSA_AVX512 || SPARSA_AVX2
  asm("" : "+v"(value));
#endif
  return value;
}

// Lane i is source[indices[i]].
template <class T> SPARSA_INLINE VecOf<T> gather(const T* source, const int32_t* indices) {
#if SPARSA_AVX512 || SPARSA_AVX2
  if constexpr (sizeof(T) == 4) {  // Loads and blends beat the gather instruction on AMD.
    const auto two = [&](int at) __attribute__((always_inline)) {
      uint64_t pair;
      std::memcpy(&pair, indices + at, sizeof pair);
      return _mm256_blend_ps(_mm256_set1_ps(source[uint32_t(pair)]), _mm256_set1_ps(source[pair >> 32]), 0xAA);
    };
    const auto eight = [&](int at) __attribute__((always_inline)) {
      const __m256 low = _mm256_blend_ps(two(at), two(at + 2), 0xCC);
      return _mm256_blend_ps(low, _mm256_blend_ps(two(at + 4), two(at + 6), 0xCC), 0xF0);
    };
#if SPARSA_AVX512
    return _mm512_insertf32x8(_mm512_castps256_ps512(eight(0)), eight(8), 1);
#else
    return eight(0);
#endif
  }
#endif
  VecOf<T> lanes = {};
  for (int lane = 0; lane < kLanesOf<T>; ++lane) lanes[lane] = to_scalar(source[indices[lane]]);
  return lanes;
}

// ---- Arithmetic ----

// a * b + c, fused where the machine can.
SPARSA_INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
#if SPARSA_AVX512
  return _mm512_fmadd_ps(a, b, c);
#elif SPARSA_AVX2
  return _mm256_fmadd_ps(a, b, c);
#elif SPARSA_NEON
  return (Vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + c;
#endif
}

SPARSA_INLINE DoubleVec multiply_add(DoubleVec a, DoubleVec b, DoubleVec c) {
#if SPARSA_AVX512
  return _mm512_fmadd_pd(a, b, c);
#elif SPARSA_AVX2
  return _mm256_fmadd_pd(a, b, c);
#else
  return a * b + c;
#endif
}

// Both give `b` when either argument is NaN, on every machine.
template <class V> SPARSA_INLINE V maximum(V a, V b) { return a > b ? a : b; }
template <class V> SPARSA_INLINE V minimum(V a, V b) { return a < b ? a : b; }
#if SPARSA_AVX512
SPARSA_INLINE Vec maximum(Vec a, Vec b) { return _mm512_max_ps(a, b); }
SPARSA_INLINE Vec minimum(Vec a, Vec b) { return _mm512_min_ps(a, b); }
#elif SPARSA_AVX2
SPARSA_INLINE Vec maximum(Vec a, Vec b) { return _mm256_max_ps(a, b); }
SPARSA_INLINE Vec minimum(Vec a, Vec b) { return _mm256_min_ps(a, b); }
#endif

SPARSA_INLINE Vec absolute(Vec value) { return (Vec)((WordVec)value & 0x7FFFFFFF); }

// 2 ** x within two units in the last place. NaN stays NaN, and x < -125 gives 0: subnormal results would slow down
// every multiplication that they reach.
SPARSA_INLINE Vec exp2(Vec x) {
#if SPARSA_AVX512
  const Vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  // Adding 1.5 * 2 ** 23 rounds to an integer, and leaves that integer in the low bits.
  const Vec clamped = minimum(broadcast(129.0f), x), shifted = clamped + 0x1.8p23f;
  const Vec fraction = clamped - (shifted - 0x1.8p23f);
#endif
  Vec power = broadcast(1.534581216e-4f);
  for (float term : {1.339993121e-3f, 9.618488957e-3f, 5.550328777e-2f, 2.402264689e-1f, 6.931472057e-1f, 1.0f})
    power = multiply_add(power, fraction, broadcast(term));
#if SPARSA_AVX512
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, broadcast(-125.0f), _CMP_NLT_UQ), power, x - fraction);
#else
  const Vec half_scale = (Vec)(((WordVec)shifted + 126) << 23);  // halved, so that 2 ** 128 is within reach
  return x < -125.0f ? Vec{} : (power + power) * half_scale;
#endif
}

// The relative error grows as |x| * 2 ** -24, which is what the rounding of x itself causes.
SPARSA_INLINE Vec exp(Vec x) { return exp2(x * kLog2E); }

SPARSA_INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp(-x)); }

SPARSA_INLINE Vec tanh(Vec x) {
  // The exponential form cancels near zero, where the Taylor series takes over.
  const Vec square = x * x;
  Vec series = broadcast(-1382.0f / 155925);
  for (float term : {62.0f / 2835, -17.0f / 315, 2.0f / 15, -1.0f / 3})
    series = multiply_add(series, square, broadcast(term));
  const Vec magnitude = 1.0f - 2.0f / (exp2(absolute(x) * (2 * kLog2E)) + 1.0f);
  const Vec far = (Vec)((WordVec)magnitude | ((WordVec)x & 0x80000000));
  return square < 0.16f ? multiply_add(series * square, x, x) : far;
}

// ---- Across lanes ----

namespace lanes {

template <class V> constexpr int kCount = sizeof(V) / sizeof(std::declval<V>()[0]);

// Lane i of the result is lane `Rule::source(i)` of a followed by b.
template <class Rule, class V, int... Lane> SPARSA_INLINE V shuffle(V a, V b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Rule::source(Lane)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Rule::source(Lane)...});
#endif
}

template <class Rule, class V> SPARSA_INLINE V shuffle(V a, V b) {
  return shuffle<Rule>(a, b, std::make_integer_sequence<int, kCount<V>>{});
}

template <int Step> struct Partner {
  static constexpr int source(int lane) { return lane ^ Step; }
};
// The even, and the odd, groups of Step lanes, taken from a and b in turn.
template <int Step> struct EvenGroups {
  static constexpr int source(int lane) { return lane & Step ? kLanes + lane - Step : lane; }
};
template <int Step> struct OddGroups {
  static constexpr int source(int lane) { return lane & Step ? kLanes + lane : lane + Step; }
};

}  // namespace lanes

template <class V, int Step = lanes::kCount<V> / 2> SPARSA_INLINE auto reduce_add(V value) {
  if constexpr (Step == 0) return +value[0];
  else return reduce_add<V, Step / 2>(value + lanes::shuffle<lanes::Partner<Step>>(value, value));
}

// A NaN lane may or may not show in the result.
template <class V, int Step = lanes::kCount<V> / 2> SPARSA_INLINE auto reduce_max(V value) {
  if constexpr (Step == 0) return +value[0];
  else return reduce_max<V, Step / 2>(maximum(value, lanes::shuffle<lanes::Partner<Step>>(value, value)));
}

// Lane i of the result is the sum of rows[i]: far cheaper than kLanes calls of reduce_add. Overwrites `rows`.
template <int Step = kLanes / 2> SPARSA_INLINE Vec reduce_add_each(Vec (&rows)[kLanes]) {
#pragma GCC unroll 16
  for (int row = 0; row < Step; ++row)
    rows[row] = lanes::shuffle<lanes::EvenGroups<Step>>(rows[row], rows[row + Step]) +
                lanes::shuffle<lanes::OddGroups<Step>>(rows[row], rows[row + Step]);
  if constexpr (Step == 1) return rows[0];
  else return reduce_add_each<Step / 2>(rows);
}

template <int Step = kLanes / 2> SPARSA_INLINE void transpose(Vec (&rows)[kLanes]) {
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) {
    if (row & Step) continue;
    const Vec upper = rows[row], lower = rows[row + Step];
    rows[row] = lanes::shuffle<lanes::EvenGroups<Step>>(upper, lower);
    rows[row + Step] = lanes::shuffle<lanes::OddGroups<Step>>(upper, lower);
  }
  if constexpr (Step > 1) transpose<Step / 2>(rows);
}

}  // namespace sparsa
