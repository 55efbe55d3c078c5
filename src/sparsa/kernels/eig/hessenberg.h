// Householder reflectors, and the reduction to upper Hessenberg form.
#pragma once

// I - tau v v^H maps (head, tail) to (image, 0), where v = (1, tail * tail_factor). It is its own inverse.
struct Householder {
  Real tau;
  Scalar tail_factor, image;
};

// For a vector scaled to about 1. Outside `active` it is exactly the identity.
EIG_INLINE Householder householder(Scalar head, Real tail_squared, Mask active) {
  const Polar<Scalar> lead = polar(head);
  const Real norm = square_root(squared_modulus(head) + tail_squared), sum = norm + lead.modulus;
  return {active ? sum / norm : Real{}, select(active, conjugate(lead.direction) * (1 / sum), Scalar{}),
          -(lead.direction * norm)};
}

// Reflects the vector entry(begin), ..., entry(n - 1): a column from the left, or else a row from the right.
template <bool FromLeft, class Entry> EIG_INLINE void reflect_line(const Workspace& w, int begin, Real tau, Entry entry) {
  Scalar sum{};
  for (int i = begin; i < w.n; ++i) sum = sum + entry(i) * (FromLeft ? conjugate(w.reflector(i)) : w.reflector(i));
  sum = sum * tau;
  for (int i = begin; i < w.n; ++i) entry(i) = entry(i) - sum * (FromLeft ? w.reflector(i) : conjugate(w.reflector(i)));
}

EIG_INLINE void reduce_to_hessenberg(const Workspace& w) {
  const int n = w.n;
  for (int k = 0; k + 2 < n; ++k) {
    const Real tail = team_max(k + 2, n, [&](int i) { return magnitude(w.h(i, k)); });
    const Mask active = tail > 0;
    if (!any(active)) continue;
    const Scalar head = w.h(k + 1, k);
    const Real scale = unit_scale(larger(tail, magnitude(head)));
    const Real tail_squared = team_sum(k + 2, n, [&](int i) { return squared_modulus(w.h(i, k) * scale); });
    const Householder p = householder(head * scale, tail_squared, active);
    team_sync();
    for_each(k + 1, n, [&](int i) {
      w.reflector(i) = i == k + 1 ? scalar_of(real_of(1)) : w.h(i, k) * scale * p.tail_factor;
      assign(active, w.h(i, k), i == k + 1 ? p.image * inverse_power(scale) : Scalar{});
    });
    team_sync();
    for_each(k + 1, n, [&](int j) { reflect_line<true>(w, k + 1, p.tau, [&](int i) -> Scalar& { return w.h(i, j); }); });
    team_sync();
    for_each(0, n, [&](int i) { reflect_line<false>(w, k + 1, p.tau, [&](int j) -> Scalar& { return w.h(i, j); }); });
    if (w.wants_vectors)
      for_each(1, n, [&](int i) { reflect_line<false>(w, k + 1, p.tau, [&](int j) -> Scalar& { return w.z(i, j); }); });
    team_sync();
  }
  team_sync();
}
