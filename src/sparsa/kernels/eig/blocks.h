// Loading the matrices, and the permutation that makes each block triangular, with diagonal blocks as small as can be.
#pragma once

template <class Body> EIG_INLINE void for_each_entry(const Workspace& w, Body body) {
  team_sync();
  for_each(0, w.n, [&](int j) {
    for (int i = 0; i < w.n; ++i) body(i, j);
  });
  team_sync();
}

// Copies the matrices in `wanted` to h, in the present order.
EIG_INLINE void load(const Workspace& w, const Float* matrices, Mask wanted) {
  const int n = w.n;
  team_sync();
  for (int member = 0; member < kPack; ++member)
    for (int i = 0; i < n && lane(wanted, member); ++i) {
      const Float* row = matrices + (member * n + lane(w.order(i), member)) * n * kParts;
      for_each(0, n, [&](int j) {
        Real* parts = reinterpret_cast<Real*>(&w.h(i, j));
        for (int part = 0; part < kParts; ++part)
          set_lane(parts[part], member, row[lane(w.order(j), member) * kParts + part]);
      });
    }
  team_sync();
}

// Fills the workspace with `count` matrices, and the rest of the pack with zeros. Returns the lanes that hold one.
EIG_INLINE Mask initialize(const Workspace& w, const Float* matrices, int count) {
  const int n = w.n;
  for_each(0, n + 1, [&](int j) {
    for (int i = count < kPack || j == n ? 0 : n; i <= n; ++i) w.h(i, j) = Scalar{};
    w.order(j) = index_of(j);
    w.block(j) = Index{};
    w.exponent(j) = Real{};
    if (w.wants_vectors)
      for (int k = 0; k <= n; ++k) w.z(j, k) = scalar_of(real_of(j == k && k < n));
  });
  Index members{};
  for (int member = 0; member < kPack; ++member) set_lane(members, member, member);
  load(w, matrices, members < count);
  return members < count;
}

// Orders the matrices in `wanted` by the strongly connected components of their non-zeros, and returns those that
// have more than one. Each diagonal block is then a problem of its own, which the others' rounding errors never reach.
EIG_INLINE Mask find_blocks(const Workspace& w, const Float* matrices, Mask wanted) {
  const int n = w.n;
  // A full subdiagonal closed by the corner, or the transpose of that, is one cycle through all rows.
  const auto has_gap = [&](bool transposed) {
    return team_max(0, n, [&](int i) {
      const int j = i > 0 ? i - 1 : n - 1;
      return magnitude(transposed ? w.h(j, i) : w.h(i, j)) == 0 ? index_of(1) : Index{};
    }) > 0;
  };
  wanted = wanted & has_gap(false);
  if (any(wanted)) wanted = wanted & has_gap(true);
  if (!any(wanted)) return wanted;

  // Warshall's algorithm: 1 where a path leads from i to j.
  const auto path = [&](int i, int j) -> Real& { return w.real_part(i, j); };
  for_each_entry(w, [&](int i, int j) {
    assign(wanted, path(i, j), magnitude(w.h(i, j)) != 0 ? real_of(1) : real_of(i == j));
  });
  for (int k = 0; k < n; ++k) {
    for_each(0, n, [&](int i) {
      const Mask passes = wanted & (path(i, k) != 0);
      if (i != k && any(passes))
        for (int j = 0; j < n; ++j) assign(passes, path(i, j), larger(path(i, j), path(k, j)));
    });
    team_sync();
  }
  // A later block is reached from more rows. Its lowest row tells apart blocks that are reached from as many.
  const auto key = [&](int i) -> Real& { return w.value_re(i); };
  for_each(0, n, [&](int j) {
    Real sources{}, lowest_row{};
    for (int i = n - 1; i >= 0; --i) {
      sources += path(i, j);
      lowest_row = path(i, j) * path(j, i) != 0 ? real_of(i) : lowest_row;
    }
    key(j) = sources * Float(n) + lowest_row;
  });
  team_sync();
  for_each(0, n, [&](int j) {
    Index start{}, offset{};
    for (int i = 0; i < n; ++i) {
      start += key(i) < key(j) ? index_of(1) : Index{};
      offset += key(i) == key(j) ? index_of(i < j) : Index{};
    }
    for (int member = 0; member < kPack; ++member) {
      if (!lane(wanted, member)) continue;
      const int place = lane(start + offset, member);
      set_lane(w.order(place), member, j);
      set_lane(w.block(place), member, lane(start, member));
    }
  });
  load(w, matrices, wanted);
  return w.block(n - 1) > 0;
}
