// The operations of the expression language, on vectors of kLanes elements of any type.
//
// A bool is an int32 of 0 or -1. Narrow integers are held as int32, and half precision as float.
#pragma once

#include <cmath>

#include "common/simd.h"
#include "function.h"

namespace sparsa::attention::parts {

template <class T> struct Lanes { typedef T type __attribute__((vector_size(kLanes * sizeof(T)))); };
template <class T> using Of = typename Lanes<T>::type;
template <class V> using ElementOf = std::decay_t<decltype(std::declval<V>()[0])>;
template <class T> using Held = std::conditional_t<(sizeof(T) >= 4), T, std::conditional_t<std::is_class_v<T>, float, int32_t>>;
template <class V> constexpr bool kIsFloat = std::is_floating_point_v<ElementOf<V>>;
using Ints = Of<int32_t>;
using Longs = Of<int64_t>;

template <class T, class V> SPARSA_INLINE Of<T> convert(V x) { return __builtin_convertvector(x, Of<T>); }
template <class T> SPARSA_INLINE Of<T> splat(T x) { return x - Of<T>{}; }

SPARSA_INLINE Ints read(const int32_t* source) {
  Ints result;
  std::memcpy(&result, source, sizeof result);
  return result;
}

// The planner passes a float32 as a double, and a float64 as its bits.
template <class T> SPARSA_INLINE auto number(int64_t word) {
  if constexpr (std::is_same_v<T, bool>) return splat<int32_t>(-word);
  else if constexpr (std::is_floating_point_v<T>) return splat<T>(reinterpret<double>(word));
  else return splat<T>(word);
}

template <class To, class From, class V> SPARSA_INLINE Of<Held<To>> cast(V x) {
  if constexpr (std::is_same_v<From, bool>) return cast<To, int32_t>(-x);
  else if constexpr (std::is_class_v<To>) return widen(narrow(convert<float>(x), To{}), To{});
  else return convert<Held<To>>(convert<To>(x));
}

template <class V, class F> SPARSA_INLINE V each(V a, V b, F function) {
  for (int lane = 0; lane < kLanes; ++lane) a[lane] = function(a[lane], b[lane]);
  return a;
}

// Signed overflow is undefined, and unsigned is not.
template <class V> SPARSA_INLINE auto wrapping(V x) {
  if constexpr (kIsFloat<V>) return x;
  else return (Of<std::make_unsigned_t<ElementOf<V>>>)x;
}

#define SPARSA_UNARY(name, ...) template <class V> SPARSA_INLINE V op_##name(V a) { return __VA_ARGS__; }
#define SPARSA_BINARY(name, ...) template <class V> SPARSA_INLINE V op_##name(V a, V b) { return __VA_ARGS__; }
#define SPARSA_COMPARISON(name, sign) \
  template <class V> SPARSA_INLINE Ints op_##name(V a, V b) { return convert<int32_t>(a sign b); }
#define SPARSA_BY_LANE(name, function) SPARSA_UNARY(name, each(a, a, [](auto x, auto) { return std::function(x); }))
// A divisor of 0 counts as 1, and the least integer over -1 would trap.
#define SPARSA_DIVISION(name, by_minus_one, ...) \
  SPARSA_BINARY(name, each(a, b, [](auto x, auto y) { return y += !y, y == -1 ? decltype(x)(by_minus_one) : __VA_ARGS__; }))

SPARSA_BINARY(add, (V)(wrapping(a) + wrapping(b)))
SPARSA_BINARY(sub, (V)(wrapping(a) - wrapping(b)))
SPARSA_BINARY(mul, (V)(wrapping(a) * wrapping(b)))
SPARSA_BINARY(div, a / b)
SPARSA_DIVISION(floor_divide, 0 - uint64_t(x), x / y - (x % y != 0 && (x ^ y) < 0))
SPARSA_DIVISION(remainder, 0, x % y + (x % y != 0 && (x ^ y) < 0 ? y : 0))
SPARSA_DIVISION(trunc_divide, 0 - uint64_t(x), x / y)
SPARSA_DIVISION(fmod, 0, x % y)
template <class V> constexpr ElementOf<V> kTopBit = 8 * sizeof(ElementOf<V>) - 1;
SPARSA_BINARY(lshift, (b & kTopBit<V>) == b ? (V)(wrapping(a) << wrapping(b & kTopBit<V>)) : V{})
SPARSA_BINARY(rshift, a >> ((b & kTopBit<V>) == b ? b : V{} + kTopBit<V>))
SPARSA_BINARY(and, a & b)
SPARSA_BINARY(or, a | b)
SPARSA_BINARY(xor, a ^ b)
SPARSA_UNARY(invert, ~a)
SPARSA_COMPARISON(eq, ==)
SPARSA_COMPARISON(ne, !=)
SPARSA_COMPARISON(lt, <)
SPARSA_COMPARISON(le, <=)
SPARSA_BINARY(minimum, a != a ? a : a < b ? a : b)
SPARSA_BINARY(maximum, a != a ? a : a > b ? a : b)
SPARSA_UNARY(abs, a < 0 ? (V)-wrapping(a) : a)
SPARSA_UNARY(detach, a)
SPARSA_BY_LANE(floor, floor)
SPARSA_BY_LANE(ceil, ceil)
SPARSA_BY_LANE(round, nearbyint)
SPARSA_BY_LANE(sqrt, sqrt)
SPARSA_BY_LANE(exp, exp)
SPARSA_BY_LANE(exp2, exp2)
SPARSA_BY_LANE(log, log)
SPARSA_BY_LANE(log2, log2)
SPARSA_BY_LANE(tanh, tanh)
SPARSA_BY_LANE(erf, erf)
SPARSA_BY_LANE(sin, sin)
SPARSA_BY_LANE(cos, cos)
SPARSA_INLINE Vec op_exp(Vec a) { return sparsa::exp(a); }
SPARSA_INLINE Vec op_exp2(Vec a) { return sparsa::exp2(a); }
SPARSA_INLINE Vec op_tanh(Vec a) { return sparsa::tanh(a); }
SPARSA_INLINE Vec op_abs(Vec a) { return absolute(a); }

template <class V> SPARSA_INLINE V op_where(Ints condition, V a, V b) {
  return convert<ElementOf<decltype(a < b)>>(condition) != 0 ? a : b;
}

SPARSA_INLINE Ints op_quotient(Ints x, Ints factor, Ints shift) {
  const Ints sign = x >> 31;
  const auto product = convert<uint64_t>(wrapping(x ^ sign)) * uint64_t(uint32_t(factor[0]));
  return convert<int32_t>(product >> (31 + (shift[0] & 31))) ^ sign;
}

// One dimension's part of an offset. The index is clamped into range.
template <bool Wraps, class V> SPARSA_INLINE Longs along(const Table& table, int dim, V index) {
  constexpr int64_t most = std::numeric_limits<ElementOf<V>>::max();
  const V size = splat<ElementOf<V>>(table.sizes[dim] < most ? table.sizes[dim] : most);
  if constexpr (Wraps) index = index < 0 ? index + size : index;
  return convert<int64_t>(op_minimum(op_maximum(index, V{}), size - 1)) * table.strides[dim];
}

template <class T> SPARSA_INLINE Of<Held<T>> look_up(const Table& table, Longs offsets, bool is_shared) {
  const auto element = [source = static_cast<const T*>(table.data)](int64_t offset) -> Held<T> {
    if constexpr (std::is_class_v<T>) return to_scalar(source[offset]);
    else if constexpr (std::is_same_v<T, bool>) return -int32_t(source[offset]);
    else return source[offset];
  };
  if (is_shared) return splat(element(offsets[0]));
  Of<Held<T>> result;
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = element(offsets[lane]);
  return result;
}

// Only the first `live` lanes hold a query.
SPARSA_INLINE void add_to(const Table& sums, Longs offsets, bool is_shared, int live, int64_t slot, Vec grad) {
  const auto add = [&, target = static_cast<double*>(sums.data) + slot * sums.slot_stride](int64_t offset, double x) {
    if (sums.slot_stride) {
      target[offset] += x;
    } else if (x != 0) {
#pragma omp atomic
      target[offset] += x;
    }
  };
  if (is_shared) return add(offsets[0], reduce_add(lane_indices() < live ? grad : Vec{}));
  for (int lane = 0; lane < live; ++lane) add(offsets[lane], grad[lane]);
}

}  // namespace sparsa::attention::parts
