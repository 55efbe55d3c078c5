// Diagonal scalings found from the logarithms of the entries, which neither overflow nor underflow.
#pragma once

constexpr int kLopsidedBits = 4;  // how far an entry may exceed what a scaling could bring it down to

// Whether scaling might shrink the largest entry by much. It cannot shrink the diagonal or the product of two mirrored
// entries. `scale` brings `largest` to a size that can be squared.
EIG_INLINE Mask may_be_lopsided(const Workspace& w, Real largest, Real scale) {
  const auto size = [&](int i, int j) { return largest_part(w.h(i, j)) * scale; };
  const Real fixed =
      team_max(0, w.n, [&](int i) { return larger(size(i, i) * size(i, i), size(i, i + 1) * size(i + 1, i)); });
  return squared_modulus(largest * scale) > fixed * two_to(2 * kLopsidedBits);
}

// Sets value_re(i) to the largest mean of the logarithms along a cycle in row i's block, by Karp's formula. No scaling
// brings all of the block's entries below that size, and one brings them to it. No block has more than `span` rows.
EIG_INLINE void find_cycle_means(const Workspace& w, int span) {
  const int n = w.n;
  // The heaviest walk of `length` steps that ends in row j. The spare row is cleared again below.
  const auto walk = [&](int length, int j) -> Real& { return length % 2 ? w.value_re(j) : w.real_part(n, j); };
  const auto longest_walk = [&](int j) -> Real& { return w.exponent(j); };
  const auto mean = [&](int j) -> Real& { return w.value_im(j); };
#pragma unroll 1
  for (int pass = 0; pass < 2; ++pass) {
    for_each(0, n, [&](int j) { walk(0, j) = Real{}, mean(j) = real_of(-kLogOfZero); });
    team_sync();
    for (int length = 0; length < span; ++length) {
      for_each(0, n, [&](int j) {
        Real heaviest = real_of(kLogOfZero);
        for (int i = larger(0, j - span + 1); i < smaller(n, j + span); ++i)
          heaviest = larger(heaviest, walk(length, i) + w.real_part(i, j));
        walk(length + 1, j) = heaviest;
        if (pass == 0) longest_walk(j) = heaviest;
        else mean(j) = smaller(mean(j), (longest_walk(j) - walk(length, j)) / Float(span - length));
      });
      team_sync();
    }
  }
  for_each(0, n, [&](int j) {
    Real largest = real_of(kLogOfZero);
    for (int i = 0; i < n; ++i) assign(w.same_block(i, j), largest, larger(largest, mean(i)));
    w.value_re(j) = largest;
    w.exponent(j) = w.real_part(n, j) = Real{};
  });
  team_sync();
}

// Leaves in h only the diagonal blocks of the matrices in `wanted`, each of about unit size, and scaled down to its
// cycle mean if it is lopsided. Balancing one row at a time stalls far from that on a long chain of large entries.
// Returns the largest cycle mean.
EIG_STAGE Real flatten_blocks(const Workspace w, const Float* matrices, Mask wanted) {
  const int n = w.n;
  for_each_entry(w, [&](int i, int j) {
    assign(wanted, w.real_part(i, j), w.same_block(i, j) ? log_size(w.h(i, j)) : real_of(kLogOfZero));
  });
  const int span = 1 + highest(team_max(0, n, [&](int i) { return wanted ? i - w.block(i) : Index{}; }));
  find_cycle_means(w, span);
  const auto mean = [&](int i) { return w.value_re(i); };
  const auto excess = [&](int j) {
    return team_max(larger(0, j - span + 1), smaller(n, j + span), [&](int i) {
      return w.same_block(i, j) & (w.real_part(i, j) > kLogOfZero)
                 ? w.real_part(i, j) + w.exponent(j) - w.exponent(i) - mean(j)
                 : Real{};
    });
  };
  Mask changed{};
  for (int j = 0; j < n; ++j) changed = changed | (wanted & (excess(j) > kLopsidedBits / 2));
  // Bellman and Ford's algorithm. Columns shrink no more than they must, so the rows whose errors are magnified most
  // are also those in which the eigenvectors are large.
  for (int sweep = 0; sweep < span && any(changed); ++sweep) {
    const Mask active = changed;
    changed = Mask{};
    for (int j = 0; j < n; ++j) {
      const Real step = excess(j);
      const Mask shrinks = active & (step > Float(1) / 256);  // anything less is the mean's rounding error
      if (!any(shrinks)) continue;
      changed = changed | shrinks;
      team_sync();
      if (team_rank() == 0) assign(shrinks, w.exponent(j), w.exponent(j) - step);
      team_sync();
    }
  }
  team_sync();
  for_each(0, n, [&](int i) { w.exponent(i) = rounded(w.exponent(i)); });
  load(w, matrices, wanted);
  for_each_entry(w, [&](int i, int j) {
    const PowerOfTwo factor(w.exponent(j) - w.exponent(i) - rounded(mean(j)));
    assign(wanted, w.h(i, j), select(w.same_block(i, j), factor.times(w.h(i, j)), Scalar{}));
  });
  Real largest = real_of(kLogOfZero);
  for (int i = 0; i < n; ++i) largest = larger(largest, mean(i));
  return rounded(largest);
}

// The power of two that divides row i's diagonal block, where 2 ** `size` divides the rest. A block that would be lost
// beside the others is raised to where it keeps its digits, which is still far below their rounding errors.
EIG_INLINE Real block_size(const Workspace& w, int i, Real size) {
  return smaller(size, rounded(w.value_re(i)) + (kExponentBias - 2 * kMantissaBits - kLopsidedBits - 2));
}

// Loads the whole of the matrices in `wanted`, scaled by their exponents and divided by 2 ** `size`. Each block's
// exponents first fall together until the entries above it are not much larger than that.
EIG_STAGE void join_blocks(const Workspace w, const Float* matrices, Mask wanted, Real size) {
  load(w, matrices, wanted);
  for (int j = 0; j < w.n; ++j) {
    const Real excess = team_max(0, w.n, [&](int i) {
      const Real above = log_size(w.h(i, j)) - w.exponent(i) - size - kLopsidedBits;
      return w.exponent(j) + (w.block(j) > i ? larger(above, Real{}) : Real{});
    });
    const Mask falls = wanted & (excess > 0);
    if (!any(falls)) continue;
    team_sync();
    for_each(0, w.n, [&](int i) { assign(falls & w.same_block(i, j), w.exponent(i), w.exponent(i) - rounded(excess)); });
    team_sync();
  }
  for_each_entry(w, [&](int i, int j) {
    const PowerOfTwo factor(w.exponent(j) - w.exponent(i) - (w.same_block(i, j) ? block_size(w, j, size) : size));
    assign(wanted, w.h(i, j), factor.times(w.h(i, j)));
  });
}
