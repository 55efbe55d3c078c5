// Eigenvectors: back-substitution in the Schur form, the way back to the input's basis, and normalisation.
#pragma once

constexpr Float kLargestComponent = two_to(20);  // a defective matrix's vectors grow by 1 / kEpsilon a row

// Solves for the eigenvector that ends in row k. A conjugate pair in rows k - 1 and k of a real matrix has one
// solve, for the positive imaginary part; column k of x gets the real parts and column k - 1 the imaginary.
struct Substitution {
  const Workspace& w;
  const int k;
  const Mask is_pair;
  const Complex value;

  EIG_INLINE Substitution(const Workspace& w, int k)
      : w(w), k(k), is_pair(w.ends_pair(k)), value{w.value_re(k), IS_COMPLEX ? w.value_im(k) : -w.value_im(k)} {}

#if IS_COMPLEX
  EIG_INLINE Complex load(int i) const { return w.x(i, k); }
  EIG_INLINE void store(Mask mask, int i, Complex entry) const { assign(mask, w.x(i, k), entry); }
#else
  EIG_INLINE Complex load(int i) const { return {w.x(i, k), is_pair ? w.x(i, k - 1) : Real{}}; }
  EIG_INLINE void store(Mask mask, int i, Complex entry) const {
    assign(mask, w.x(i, k), entry.re);
    assign(mask & is_pair, w.x(i, k - 1), entry.im);
  }
#endif

  // Minus row i of the Schur form times the components from `begin` on.
  EIG_INLINE Complex right_side(int i, int begin) const {
    Complex sum = as_complex(w.h(i, k) * w.x(k, k));
    for (int j = begin; j < k; ++j) sum = sum + load(j) * w.h(i, j);
    return -sum;
  }

  // Sets component i. A pivot that vanishes is moved by one rounding error of the eigenvalue, and the components
  // already found shrink if the new one would be too large.
  EIG_INLINE void divide(Mask mask, int i, Complex right, Complex pivot) const {
    const Real least = larger(kEpsilon * magnitude(value), real_of(kNegligible));
    pivot = select(magnitude(pivot) < least, as_complex(least), pivot);
    const Mask grows = mask & (magnitude(right) > kLargestComponent * magnitude(pivot));
    if (any(grows)) {
      const Real shrink = grows ? magnitude(pivot) / magnitude(right) : real_of(1);
      right = right * shrink;
      for (int j = i + 1; j < k; ++j) store(grows, j, load(j) * shrink);
      w.x(k, k) = w.x(k, k) * shrink;
    }
    store(mask, i, right / pivot);
  }

  EIG_INLINE void run() const {
    const Mask owns_column = !w.ends_pair(k + 1);
    if (!any(owns_column)) return;
    assign(owns_column, w.x(k, k), scalar_of(real_of(1)));
#if !IS_COMPLEX
    if (any(is_pair)) {
      const Complex upper = {(w.h(k - 1, k - 1) - w.h(k, k)) * Float(0.5), value.im};
      const Real scale = unit_scale(magnitude(upper) + absolute(w.h(k, k - 1)));
      store(is_pair, k - 1, upper * scale);
      assign(is_pair, w.x(k, k), w.h(k, k - 1) * scale);
    }
#endif
    for (int i = k - 1; i >= 0; --i) {
      const Mask unsolved = i == k - 1 ? Mask(owns_column & !is_pair) : owns_column;
      Complex right = right_side(i, i + 1), pivot = as_complex(w.h(i, i)) - value;
#if !IS_COMPLEX
      // A 2 x 2 block is solved by elimination with partial pivoting, one unknown in each of its rows.
      const Mask in_lower = unsolved & w.ends_pair(i), in_upper = unsolved & w.ends_pair(i + 1);
      if (any(in_lower)) {
        const Complex a = as_complex(w.h(i - 1, i - 1)) - value, b = as_complex(w.h(i - 1, i));
        const Complex c = as_complex(w.h(i, i - 1)), d = pivot, above = right_side(i - 1, i + 1);
        const Mask swaps = magnitude(c) > magnitude(a);
        const Complex ratio = select(swaps, a, c) / select(swaps, c, a);
        assign(in_lower, pivot, select(swaps, b, d) - ratio * select(swaps, d, b));
        assign(in_lower, right, select(swaps, above, right) - ratio * select(swaps, right, above));
      }
      if (any(in_upper)) {
        const Mask swaps = in_upper & (absolute(w.h(i + 1, i)) > magnitude(pivot));
        if (any(swaps)) {
          assign(swaps, right, right_side(i + 1, i + 2) - (as_complex(w.h(i + 1, i + 1)) - value) * load(i + 1));
          assign(swaps, pivot, as_complex(w.h(i + 1, i)));
        }
      }
#endif
      divide(unsolved, i, right, pivot);
    }
  }
};

// Leaves in z the eigenvectors of the balanced matrix, with conjugate pairs split over two columns as in x.
EIG_INLINE void find_eigenvectors(const Workspace& w) {
  for_each(0, w.n, [&](int k) { Substitution(w, k).run(); });
  team_sync();
  for (int k = w.n - 1; k >= 0; --k)
    for_each(0, w.n, [&](int i) {
      Scalar sum{};
      for (int j = 0; j <= k; ++j) sum = sum + w.z(i, j) * w.x(j, k);
      w.z(i, k) = sum;
    });
  team_sync();
}

// Replaces each exponent with the factor by which its row of z is still to be multiplied. Where those would overflow,
// z is scaled here, each vector by a power of two of its own.
EIG_INLINE void exponents_to_factors(const Workspace& w) {
  const int n = w.n;
  const Mask far = team_max(0, n, [&](int i) { return absolute(w.exponent(i)); }) > kExponentBias / 2 - 3;
  if (any(far)) {
    const auto top = [&](int k) -> Real& { return w.value_re(k); };
    for_each(0, n, [&](int k) {
      top(k) = real_of(kLogOfZero);
      for (int i = 0; i < n; ++i) top(k) = larger(top(k), rounded(log_size(w.z(i, k))) + w.exponent(i));
    });
    team_sync();
    for_each(0, n, [&](int k) {
      const Real partner = w.ends_pair(k + 1) ? top(k + 1) : w.ends_pair(k) ? top(k - 1) : top(k);
      for (int i = 0; i < n; ++i)
        assign(far, w.z(i, k), PowerOfTwo(w.exponent(i) - larger(top(k), partner)).times(w.z(i, k)));
    });
  }
  team_sync();
  for_each(0, n, [&](int i) { w.exponent(i) = power_of_two(far ? Real{} : w.exponent(i)); });
  team_sync();
}

// Undoes the balancing and writes unit vectors whose largest component is real and positive. `taint` is NaN for a
// matrix that failed, and otherwise 0.
EIG_INLINE void store_eigenvectors(const Workspace& w, Float* vectors, int count, Real taint) {
  const int n = w.n;
  exponents_to_factors(w);
  const auto row_scale = [&](int i) { return w.exponent(i); };
  for_each(0, n, [&](int k) {
    const Mask ends_pair = w.ends_pair(k);
#if IS_COMPLEX
    const auto component = [&](int i) { return w.z(i, k) * row_scale(i); };
#else
    // Both columns of a pair do the same arithmetic, so that they come out as exact conjugates.
    const Mask starts_pair = w.ends_pair(k + 1);
    const auto component = [&](int i) {
      const Real own = w.z(i, k), partner = starts_pair ? w.z(i, k + 1) : ends_pair ? w.z(i, k - 1) : Real{};
      return select(starts_pair, Complex{partner, own}, Complex{own, partner}) * row_scale(i);
    };
#endif
    Real size{}, total{}, largest{};
    for (int i = 0; i < n; ++i) size = larger(size, magnitude(component(i)));
    const Real scale = unit_scale(size);
    Complex anchor{};
    Index anchor_row{};
    for (int i = 0; i < n; ++i) {
      const Complex entry = component(i) * scale;
      const Real square = squared_modulus(entry);
      total += square;
      assign(square > largest, anchor, entry);
      assign(square > largest, anchor_row, index_of(i));
      largest = larger(largest, square);
    }
    const Complex factor = conjugate(anchor) * (1 / square_root(largest * total));
    for (int i = 0; i < n; ++i) {
      const Complex entry = component(i) * scale * factor;
      const Real imaginary = anchor_row == i ? Real{} : ends_pair ? -entry.im : entry.im;
      const Complex result = {entry.re + taint, imaginary + taint};
      for (int member = 0; member < count; ++member)
        store_complex(vectors + 2 * ((member * n + lane(w.order(i), member)) * n + k), lane(result.re, member),
                      lane(result.im, member));
    }
  });
}
