// The implicitly shifted QR iteration: double shifts in real arithmetic for real matrices, single shifts for complex.
#pragma once

constexpr int kBulge = IS_COMPLEX ? 2 : 3;  // rows that one reflector of a sweep mixes
constexpr int kExceptionalPeriod = 10;
constexpr int kPatience = 35;  // sweeps after which an entry need only be small beside its whole block

struct Bulge {
  Scalar entry[kBulge];
};

struct BulgeReflector {
  Scalar v[kBulge], tau_v[kBulge], image;
  Real tau;
  Mask active;

  EIG_INLINE BulgeReflector(const Bulge& bulge, Mask wanted) {
    Real tail{}, tail_squared{};
    for (int i = 1; i < kBulge; ++i) tail += magnitude(bulge.entry[i]);
    const Real scale = unit_scale(tail + magnitude(bulge.entry[0]));
    for (int i = 1; i < kBulge; ++i) tail_squared += squared_modulus(bulge.entry[i] * scale);
    active = wanted & (tail > 0);
    const Householder p = householder(bulge.entry[0] * scale, tail_squared, active);
    for (int i = 1; i < kBulge; ++i) {
      v[i] = select(active, bulge.entry[i] * scale * p.tail_factor, Scalar{});
      tau_v[i] = v[i] * p.tau;
    }
    tau = p.tau;
    image = p.image * inverse_power(scale);
  }

  template <bool FromLeft> EIG_INLINE void apply(Scalar* first, int step) const {
    Scalar entry[kBulge];
    for (int i = 0; i < kBulge; ++i) entry[i] = first[i * step];
    Scalar sum = entry[0];
    for (int i = 1; i < kBulge; ++i) sum = sum + entry[i] * (FromLeft ? conjugate(v[i]) : v[i]);
    first[0] = entry[0] - sum * tau;
    for (int i = 1; i < kBulge; ++i) first[i * step] = entry[i] - sum * (FromLeft ? tau_v[i] : conjugate(tau_v[i]));
  }

  // The similarity on rows and columns from k. Eigenvalues depend only on those in [low, high].
  EIG_INLINE void transform(const Workspace& w, int k, int low, int high) const {
    for_each(k, w.wants_vectors ? w.n : high + 1, [&](int j) { apply<true>(&w.h(k, j), w.stride); });
    if (w.wants_vectors) for_each(0, w.n, [&](int i) { apply<false>(&w.z(i, k), w.stride); });
    team_sync();
    for_each(w.wants_vectors ? 0 : low, smaller(k + kBulge, high) + 1, [&](int i) { apply<false>(&w.h(i, k), 1); });
  }
};

// The eigenvalues of [[a, b], [c, d]] are d + far and d + near. In a real matrix they may instead be
// d + half_gap +- i * root.
struct TwoByTwo {
  Scalar half_gap, root, far, near;
  Mask is_pair{};

  EIG_INLINE TwoByTwo(Scalar a, Scalar b, Scalar c, Scalar d) : half_gap((a - d) * real_of(0.5)) {
    const Real scale = unit_scale(magnitude(half_gap) + magnitude(b) + magnitude(c)), unscale = inverse_power(scale);
    const Scalar p = half_gap * scale, product = (b * scale) * (c * scale), discriminant = p * p + product;
#if IS_COMPLEX
    const Scalar r = square_root(discriminant), sum = select(p.re * r.re + p.im * r.im < 0, p - r, p + r);
#else
    const Scalar r = square_root(absolute(discriminant)), sum = p < 0 ? p - r : p + r;
    is_pair = discriminant < 0;
#endif
    root = r * unscale;
    far = sum * unscale;
    near = select(magnitude(sum) > 0, -(product / sum) * unscale, Scalar{});
  }
};

// The first column of the shifted block [low, high]. The shift is the trailing 2 x 2's eigenvalue nearer to the last
// entry; now and then it is an unrelated one, from each end in turn, to break cycles such as a permutation's.
EIG_INLINE Bulge first_bulge(const Workspace& w, Index low, Index high, Index sweeps) {
  const Scalar last = w.gather(high, high), last_link = w.gather(high, high - 1);
  const Scalar first = w.gather(low, low), first_link = w.gather(low + 1, low);
  const TwoByTwo corner(w.gather(high - 1, high - 1), w.gather(high - 1, high), last_link, last);
  const Mask exceptional = sweeps % kExceptionalPeriod == 0, from_top = sweeps % (2 * kExceptionalPeriod) != 0;
#if IS_COMPLEX
  const Real reach = magnitude(select(from_top, first_link, last_link));
  const Scalar unrelated = select(from_top, first, last) + Complex{reach * Float(0.75), reach * Float(0.25)};
  return {{first - select(exceptional, unrelated, last + corner.near), first_link}};
#else
  const Real second_link = w.gather(low + 2, low + 1);
  Real shift = last + (corner.is_pair ? corner.half_gap : corner.near), imaginary = corner.is_pair ? corner.root : Real{};
  if (any(exceptional)) {
    const Real reach = from_top ? absolute(first_link) + absolute(second_link)
                                : absolute(last_link) + absolute(w.gather(high - 1, high - 2));
    assign(exceptional, shift, (from_top ? first : last) + reach * Float(0.75));
    assign(exceptional, imaginary, reach * Float(0.66));
  }
  // Differences from the shift come first: expanding the polynomial would cancel when eigenvalues cluster.
  const Real gap = first - shift, scale = unit_scale(absolute(gap) + imaginary + absolute(first_link));
  const Real link = first_link * scale;
  return {{link * w.gather(low, low + 1) + gap * (gap * scale) + imaginary * (imaginary * scale),
           link * (gap + (w.gather(low + 1, low + 1) - shift)), link * second_link}};
#endif
}

// Chases the bulge down each matrix's own block. Matrices with high = 0 are left alone.
EIG_INLINE void sweep(const Workspace& w, Index low, Index high, Index sweeps) {
  const Mask busy = high > 0;
  const Bulge start = first_bulge(w, low, busy ? high : index_of(kBulge - 1), sweeps);
  const int begin = lowest(busy ? low : index_of(w.n)), end = highest(high);
  team_sync();
  for (int k = begin; k < end; ++k) {
    const Mask chasing = (low < k) & (high > k);
    Bulge bulge = start;
    if (k > begin)
      for (int i = 0; i < kBulge; ++i) bulge.entry[i] = select(chasing, w.h(k + i, k - 1), start.entry[i]);
    const BulgeReflector reflector(bulge, (low <= k) & (high > k));
    reflector.transform(w, k, begin, end);
    if (k > begin && team_rank() == 0)
      for (int i = 0; i < kBulge; ++i)
        assign(chasing & reflector.active, w.h(k + i, k - 1), i == 0 ? reflector.image : Scalar{});
    team_sync();
  }
}

// Whether h(k, k - 1) can be dropped. The second test (Ahues and Tisseur) protects a graded matrix's small eigenvalues.
EIG_INLINE Mask is_negligible(const Workspace& w, int k, Real floor) {
  const Scalar above = w.h(k - 1, k - 1), below = w.h(k, k);
  const Real link = magnitude(w.h(k, k - 1));
  const Mask small = link <= kEpsilon * (magnitude(above) + magnitude(below));
  const Mask harmless = link * magnitude(w.h(k - 1, k)) <= kEpsilon * magnitude(below) * magnitude(above - below);
  return (small & harmless) | (link <= floor);
}

// Sweeps until every unreduced diagonal block has fewer than kBulge rows. Returns the matrices that used up
// `max_sweeps` on one eigenvalue; their subdiagonals are cleared, so that later steps can run.
EIG_STAGE Mask iterate(const Workspace w, int max_sweeps) {
  Index low{}, high = index_of(w.n - 1), sweeps{};
  Mask failed{};
  const auto is_linked = [&](int k) -> Mask { return magnitude(w.h(k, k - 1)) != 0; };
  while (true) {
    const int end = highest(high) + 1;
    const auto is_active = [&](int k) -> Mask { return (low <= k) & (high >= k); };
    Real floor = real_of(kNegligible);
    if (any((sweeps >= kPatience) & (high > 0))) {
      const Real size = team_max(0, end, [&](int j) {
        Real largest{};
        for (int i = 0; i < end; ++i)
          assign(is_active(i) & is_active(j), largest, larger(largest, magnitude(w.h(i, j))));
        return largest;
      });
      assign(sweeps >= kPatience, floor, larger(floor, kEpsilon * size));
      team_sync();
    }
    for_each(1, end, [&](int k) {
      assign(failed | is_negligible(w, k, is_active(k) ? floor : real_of(kNegligible)), w.h(k, k - 1), Scalar{});
    });
    team_sync();
    const Index previous = high;
    high = team_max(kBulge - 1, end, [&](int k) { return is_linked(k) & is_linked(k + 2 - kBulge) ? index_of(k) : Index{}; });
    if (!any(high > 0)) break;
    low = team_max(1, end, [&](int k) { return (high > k) & !is_linked(k) ? index_of(k) : Index{}; });
    sweeps = high == previous ? sweeps + 1 : index_of(1);
    failed = failed | ((high > 0) & (sweeps > max_sweeps));
    sweep(w, low, high, sweeps);
  }
  team_sync();
  return failed;
}

// Reads off the eigenvalues. A real 2 x 2 block with real eigenvalues is made triangular; a conjugate pair stays.
EIG_INLINE void collect_eigenvalues(const Workspace& w) {
  for_each(0, w.n, [&](int k) {
    const Complex value = as_complex(w.h(k, k));
    w.value_re(k) = value.re, w.value_im(k) = value.im;
  });
  team_sync();
#if !IS_COMPLEX
  for (int k = 1; k < w.n; ++k) {
    const Real c = w.h(k, k - 1), d = w.h(k, k);
    if (!any(c != 0)) continue;
    const TwoByTwo block(w.h(k - 1, k - 1), w.h(k - 1, k), c, d);
    const Mask splits = (c != 0) & !block.is_pair;
    team_sync();
    if (w.wants_vectors && any(splits)) {
      BulgeReflector({{block.far, c, Real{}}}, splits).transform(w, k - 1, k - 1, k);
      team_sync();
    }
    if (team_rank() == 0) {
      assign(c != 0, w.value_re(k - 1), d + (splits ? block.far : block.half_gap));
      assign(c != 0, w.value_re(k), d + (splits ? block.near : block.half_gap));
      assign((c != 0) & block.is_pair, w.value_im(k - 1), block.root);
      assign((c != 0) & block.is_pair, w.value_im(k), -block.root);
      assign(splits, w.h(k - 1, k - 1), w.value_re(k - 1));
      assign(splits, w.h(k, k), w.value_re(k));
      assign(splits, w.h(k, k - 1), Real{});
    }
    team_sync();
  }
#endif
}
