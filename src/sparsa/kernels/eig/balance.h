// Loading the matrices, and the exact similarities that prepare them: a permutation and a diagonal scaling.
#pragma once

// Sums of squares of entries this large do not overflow, and as few small entries as possible underflow.
constexpr Float kBalancingSize = two_to(kExponentBias / 2 - 12);
constexpr Float kLargestScale = two_to(kExponentBias / 2 - 3);
constexpr Float kGradedRatio = 16;
constexpr int kMaxBalancingSweeps = 64;

// Orders one matrix's rows and columns so that eigenvalues which its zeros isolate come first or last. Those of a
// triangular matrix are then exact. Rows outside [first, last] are isolated.
EIG_INLINE void isolate_eigenvalues(const Workspace& w, const Float* matrix, int member, int& first, int& last) {
  const auto order = [&](int i) { return int(lane(w.order(i), member)); };
  const auto is_isolated = [&](int i, int own_step, int other_step) {
    for (int j = first; j <= last; ++j) {
      const Float* entry = matrix + (order(i) * own_step + order(j) * other_step) * kParts;
      if (j != i && (entry[0] != 0 || entry[kParts - 1] != 0)) return false;
    }
    return true;
  };
  const auto swap = [&](int i, int j) { swap_lanes(w.order(i), w.order(j), member); };
  for (int i = last; i >= first; --i)
    if (is_isolated(i, w.n, 1)) swap(i, last), i = last--;
  for (int i = first; i <= last; ++i)
    if (is_isolated(i, 1, w.n)) swap(i, first), i = first++;
}

// Fills the workspace with `count` matrices, and the rest of the pack with zeros. Marks with scale 0 the rows that
// need no balancing.
EIG_INLINE void load_permuted(const Workspace& w, const Float* matrices, int count) {
  const int n = w.n;
  for_each(0, n + 1, [&](int j) {
    for (int i = count < kPack || j == n ? 0 : n; i <= n; ++i) w.h(i, j) = Scalar{};
    w.order(j) = index_of(j);
    w.scale(j) = Real{};
    if (w.wants_vectors)
      for (int k = 0; k <= n; ++k) w.z(j, k) = scalar_of(real_of(j == k && k < n));
  });
  team_sync();
  for (int member = 0; member < count; ++member) {
    const Float* matrix = matrices + member * n * n * kParts;
    if (team_rank() == 0) {
      int first = 0, last = n - 1;
      isolate_eigenvalues(w, matrix, member, first, last);
      for (int i = first; i <= last; ++i) set_lane(w.scale(i), member, 1);
    }
    team_sync();
    for (int i = 0; i < n; ++i) {
      const Float* row = matrix + lane(w.order(i), member) * n * kParts;
      for_each(0, n, [&](int j) {
        Real* parts = reinterpret_cast<Real*>(&w.h(i, j));
        for (int part = 0; part < kParts; ++part)
          set_lane(parts[part], member, row[lane(w.order(j), member) * kParts + part]);
      });
    }
  }
  team_sync();
}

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
  team_sync();
  for_each(0, w.n, [&](int j) {
    for (int i = 0; i < w.n; ++i) w.h(i, j) = select(keep, w.h(i, j) * factor, Scalar{});
  });
  team_sync();
}

// Evens out each row's 2-norm and its column's. Both include the diagonal: without it, a nearly triangular matrix is
// scaled so far that its eigenvectors lose all accuracy.
EIG_INLINE void balance(const Workspace& w) {
  const int n = w.n;
  bool changed = true;
  for (int sweep = 0; changed && sweep < kMaxBalancingSweeps; ++sweep) {
    changed = false;
    for (int i = 0; i < n; ++i) {
      const Real column = team_sum(0, n, [&](int j) { return w.scale(j) != 0 ? squared_modulus(w.h(j, i)) : Real{}; });
      const Real row = team_sum(0, n, [&](int j) { return w.scale(j) != 0 ? squared_modulus(w.h(i, j)) : Real{}; });
      // A float's bits are nearly its logarithm, so this is the power of two nearest to (row / column) ** (1 / 4).
      const Bits exponent = (((to_bits(row) - to_bits(column)) >> (kMantissaBits + 1)) + 1) >> 1;
      const Real wanted = from_bits((exponent + kExponentBias) << kMantissaBits), scale = w.scale(i) * wanted;
      const Real c = square_root(column), r = square_root(row);
      const Mask helps = (c > 0) & (r > 0) & (c * wanted + r * inverse_power(wanted) < Float(0.95) * (c + r)) &
                         (scale <= kLargestScale) & (scale >= 1 / kLargestScale);
      if (!any(helps)) continue;
      changed = true;
      const Real factor = helps ? wanted : real_of(1), inverse = inverse_power(factor);
      team_sync();
      for_each(0, n, [&](int j) {
        if (j == i) return assign(helps, w.scale(i), scale);
        w.h(j, i) = w.h(j, i) * factor;
        w.h(i, j) = w.h(i, j) * inverse;
      });
      team_sync();
    }
  }
}

// Sorts the rows and columns of a graded matrix by size. With the largest first, the errors of the later steps are
// graded too; in any other order, undoing the balancing magnifies them.
EIG_INLINE void sort_graded(const Workspace& w) {
  const int n = w.n;
  const auto size = [&](int i) -> Real& { return w.value_re(i); };  // 0 for a row that stays where it is
  for_each(0, n, [&](int i) {
    Real total = real_of(kSmallestNormal);
    for (int j = 0; j < n; ++j) total += w.scale(j) != 0 ? magnitude(w.h(i, j)) + magnitude(w.h(j, i)) : Real{};
    size(i) = w.scale(i) != 0 ? total : Real{};
  });
  team_sync();
  Real least = size(0);
  Mask rises{};
  for (int i = 1; i < n; ++i) {
    rises = rises | ((least > 0) & (size(i) > kGradedRatio * least));
    least = (least > 0) & (least < size(i)) ? least : size(i);
  }
  if (!any(rises)) return;
  for (int member = 0; member < kPack; ++member)
    for (int i = 0; i < n && lane(rises, member); ++i) {
      int best = i;
      for (int j = i + 1; j < n && lane(size(i), member) > 0; ++j)
        if (lane(size(j), member) > lane(size(best), member)) best = j;
      if (best == i) continue;
      for_each(0, n, [&](int j) { swap_lanes(w.h(i, j), w.h(best, j), member); });
      team_sync();
      for_each(0, n, [&](int j) { swap_lanes(w.h(j, i), w.h(j, best), member); });
      if (team_rank() == 0) {
        swap_lanes(size(i), size(best), member);
        swap_lanes(w.scale(i), w.scale(best), member);
        swap_lanes(w.order(i), w.order(best), member);
      }
      team_sync();
    }
}
