// The exact similarities that prepare a matrix for the iteration: a diagonal scaling, and an order by size.
#pragma once

// Sums of squares of entries this large do not overflow, and as few small entries as possible underflow.
constexpr Float kBalancingSize = two_to(kExponentBias / 2 - 12);
constexpr Float kGradedRatio = 16, kSteepRatio = 4096;

// Infinite if any entry is not finite.
EIG_INLINE Real largest_entry(const Workspace& w) {
  return team_max(0, w.n, [&](int j) {
    Real largest{}, zero_or_nan{};
    for (int i = 0; i < w.n; ++i) {
      largest = larger(largest, largest_part(w.h(i, j)));
      zero_or_nan += magnitude(w.h(i, j) * Real{});
    }
    return zero_or_nan == 0 ? largest : from_bits((Bits{} + (2 * kExponentBias + 1)) << kMantissaBits);
  });
}

// Multiplies the matrices in `keep` by `factor`, and clears the others.
EIG_INLINE void rescale(const Workspace& w, Real factor, Mask keep) {
  for_each_entry(w, [&](int i, int j) { w.h(i, j) = select(keep, w.h(i, j) * factor, Scalar{}); });
}

// Evens out each row's 2-norm and its column's. Both include the diagonal: without it, a nearly triangular matrix is
// scaled so far that its eigenvectors lose all accuracy. Returns the matrices that did not settle.
EIG_INLINE Mask balance(const Workspace& w) {
  const int n = w.n;
  Mask changed = Real{} == 0;
  // A scale spreads along a chain of entries as heat does, in a time that grows as n * n.
  for (int sweep = 0; any(changed) && sweep < 256 + 4 * n * n; ++sweep) {
    changed = Mask{};
    for (int i = 0; i < n; ++i) {
      const Real column = team_sum(0, n, [&](int j) { return squared_modulus(w.h(j, i)); });
      const Real row = team_sum(0, n, [&](int j) { return squared_modulus(w.h(i, j)); });
      // A float's bits are nearly its logarithm, so this is the power of two nearest to (row / column) ** (1 / 4).
      const Bits exponent = (((to_bits(row) - to_bits(column)) >> (kMantissaBits + 1)) + 1) >> 1;
      const Real wanted = from_bits((exponent + kExponentBias) << kMantissaBits);
      const Real c = square_root(column), r = square_root(row);
      const Mask helps = (c > 0) & (r > 0) & (c * wanted + r * inverse_power(wanted) < Float(0.95) * (c + r));
      if (!any(helps)) continue;
      changed = changed | helps;
      const Real factor = helps ? wanted : real_of(1), inverse = inverse_power(factor);
      team_sync();
      for_each(0, n, [&](int j) {
        if (j == i) return assign(helps, w.exponent(i), w.exponent(i) + log_size(factor));
        w.h(j, i) = w.h(j, i) * factor;
        w.h(i, j) = w.h(i, j) * inverse;
      });
      team_sync();
    }
  }
  return changed;
}

// Replaces the sizes in value_im so that sorting keeps each banded or Hessenberg block in order or reverses it, and
// sorts other blocks only in `graded` matrices. Any other order fills in zeros on which the eigenvalues' accuracy
// depends. Returns the matrices that are to be sorted.
EIG_STAGE Mask protect_bands(const Workspace w, Mask graded) {
  const int n = w.n;
  Mask sorts = graded;
  for (int first = 0; first < n; ++first) {
    const auto inside = [&](int i) -> Mask { return w.block(i) == first; };
    if (!any(inside(first))) continue;
    const Index last = team_max(first, n, [&](int i) { return inside(i) ? index_of(i) : Index{}; });
    // The total of the entries at least `distance` above the diagonal, or below it.
    const auto weight = [&](bool upper, Index distance) {
      return team_sum(first, n, [&](int i) {
        Real total{};
        for (int j = i + 1; j < n; ++j)
          total += inside(j) & (distance <= j - i) ? magnitude(upper ? w.h(i, j) : w.h(j, i)) : Real{};
        return total;
      });
    };
    const Index half = (last - first + 1) >> 1;
    const Mask narrow_above = weight(true, half) == 0, narrow_below = weight(false, half) == 0;
    const Real top = w.value_im(first);
    const Real bottom = team_max(first, n, [&](int i) { return last == i ? w.value_im(i) : Real{}; });
    // With the heavier side of a band below the diagonal, the iteration can lose every digit (n = 40, in doubles), so
    // only a steep grade counts for more than that.
    const Mask is_band = narrow_above & narrow_below, banded = inside(first) & (narrow_above | narrow_below);
    const Mask leans = is_band & (weight(false, Index{}) > Float(1.5) * weight(true, Index{}));
    const Real steep = is_band ? real_of(kSteepRatio) : real_of(kGradedRatio);
    const Mask reverses = banded & ((graded & (bottom > steep * top)) | (leans & (top < steep * bottom)));
    sorts = sorts | reverses;
    team_sync();
    for_each(first, n, [&](int i) {
      assign(inside(i) & (banded | !graded), w.value_im(i), reverses ? real_of(i) : real_of(-i));
    });
    team_sync();
  }
  return sorts;
}

// Sorts the rows and columns of each graded block by size. With the largest first, the errors of the later steps are
// graded too; in any other order, undoing the balancing magnifies them.
EIG_INLINE void sort_graded(const Workspace& w) {
  const int n = w.n;
  const auto size = [&](int i) -> Real& { return w.value_im(i); };
  for_each(0, n, [&](int i) {
    Real total = real_of(kSmallestNormal);
    for (int j = 0; j < n; ++j) total += w.same_block(i, j) ? magnitude(w.h(i, j)) + magnitude(w.h(j, i)) : Real{};
    size(i) = total;
  });
  team_sync();
  Real least = size(0);
  Mask rises{};
  for (int i = 1; i < n; ++i) {
    least = (w.block(i) < i) & (least < size(i)) ? least : size(i);
    rises = rises | (size(i) > kGradedRatio * least);
  }
  const Mask may_be_banded = magnitude(w.h(0, n - 1)) + magnitude(w.h(n - 1, 0)) == 0;
  if (!any(rises | may_be_banded)) return;
  const Mask sorts = protect_bands(w, rises) & (rises | may_be_banded);
  for (int member = 0; member < kPack; ++member)
    for (int i = 0; i < n && lane(sorts, member); ++i) {
      int best = i;
      for (int j = i + 1; j < n && lane(w.same_block(i, j), member); ++j)
        if (lane(size(j), member) > lane(size(best), member)) best = j;
      if (best == i) continue;
      for_each(0, n, [&](int j) { swap_lanes(w.h(i, j), w.h(best, j), member); });
      team_sync();
      for_each(0, n, [&](int j) { swap_lanes(w.h(j, i), w.h(j, best), member); });
      if (team_rank() == 0) {
        swap_lanes(size(i), size(best), member);
        swap_lanes(w.exponent(i), w.exponent(best), member);
        swap_lanes(w.order(i), w.order(best), member);
      }
      team_sync();
    }
}

struct Prepared {
  Mask is_finite, unsettled;
};

// Loads `count` matrices and leaves them balanced, with a largest entry of about 1.
EIG_STAGE Prepared prepare(const Workspace w, const Float* matrices, int count) {
  const Mask present = initialize(w, matrices, count);
  const Real largest = largest_entry(w);
  const Mask is_finite = largest * 0 == 0;
  Real scale = is_finite ? unit_scale(largest * (1 / kBalancingSize)) : real_of(1), size{};
  const Mask reducible = find_blocks(w, matrices, present & is_finite);
  const Mask unusual = reducible | (is_finite & may_be_lopsided(w, largest, scale));
  if (any(unusual)) {
    size = flatten_blocks(w, matrices, unusual);
    size = size > kLogOfZero / 256 ? size : rounded(log_size(largest));  // a nilpotent triangle has no cycle
    assign(unusual, scale, real_of(kBalancingSize / two_to(kLopsidedBits + 2)));
  }
  rescale(w, scale, is_finite);
  const Mask unsettled = balance(w);
  if (any(unusual)) join_blocks(w, matrices, unusual, size);
  sort_graded(w);
  const Real to_unit_size = unit_scale(largest_entry(w));
  rescale(w, to_unit_size, is_finite);
  const Real before = log_size(scale), after = log_size(to_unit_size);
  for_each(0, w.n, [&](int i) { w.value_exponent(i) = (unusual ? block_size(w, i, size) : -before) - after; });
  team_sync();
  return {is_finite, unsettled};
}
