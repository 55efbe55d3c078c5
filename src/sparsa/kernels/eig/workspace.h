// The memory in which one pack of matrices is solved, and the loops that share work among a team.
#pragma once

// Rows of `stride` Scalars; `workspace_elements` in problem.py counts them. The stride is odd, so that a column
// spreads over memory banks and cache sets, and exceeds n: with a spare row and column of zeros, the last
// reflector of a sweep needs no code of its own.
struct Workspace {
  Scalar* memory;
  int n, stride;
  bool wants_vectors;

  EIG_INLINE Workspace(Scalar* memory, int n, bool wants_vectors)
      : memory(memory), n(n), stride((n + 1) | 1), wants_vectors(wants_vectors) {}

  // The matrix, on its way through Hessenberg form to Schur form.
  EIG_INLINE Scalar& h(int row, int column) const { return memory[row * stride + column]; }
  EIG_INLINE Real& real_part(int row, int column) const { return reinterpret_cast<Real&>(h(row, column)); }
  // The triangular eigenvectors of the Schur form, kept in the zeros below its subdiagonal.
  EIG_INLINE Scalar& x(int row, int column) const { return h(column + 2, row); }
  // The current reflector of the Hessenberg reduction, in a row that the eigenvalues need only later.
  EIG_INLINE Scalar& reflector(int i) const { return h(n + 2, i); }
  // The first row of the diagonal block that holds row i, in a row that x needs only later.
  EIG_INLINE Index& block(int i) const { return reinterpret_cast<Index*>(&h(n + 1, 0))[i]; }
  EIG_INLINE Mask same_block(int i, int j) const { return block(i) == block(j); }
  // In its place once h is prepared: eigenvalue i of the input is 2 ** value_exponent(i) times that of h.
  EIG_INLINE Real& value_exponent(int i) const { return reinterpret_cast<Real*>(&h(n + 1, 0))[i]; }
  EIG_INLINE Real& value_re(int i) const { return reinterpret_cast<Real*>(&h(n + 2, 0))[i]; }
  EIG_INLINE Real& value_im(int i) const { return reinterpret_cast<Real*>(&h(n + 3, 0))[i]; }
  // Balancing: row i of h is row order(i) of the input, divided by 2 ** exponent(i), which may exceed any Float.
  EIG_INLINE Real& exponent(int i) const { return reinterpret_cast<Real*>(&h(n + 4, 0))[i]; }
  EIG_INLINE Index& order(int i) const { return reinterpret_cast<Index*>(&h(n + 5, 0))[i]; }
  // The product of all reflectors, and in the end the eigenvectors. Absent unless they are wanted.
  EIG_INLINE Scalar& z(int row, int column) const { return h(n + 6 + column, row); }

  // h at a place that differs from matrix to matrix.
  EIG_INLINE Scalar gather(Index row, Index column) const {
    const Real* parts = reinterpret_cast<const Real*>(memory);
    const Index offset = (row * stride + column) * kParts;
#if IS_COMPLEX
    return {gather_lanes(parts, offset), gather_lanes(parts + 1, offset)};
#else
    return gather_lanes(parts, offset);
#endif
  }

  // Whether rows k - 1 and k of the finished Schur form hold a conjugate pair, for k from 0 to n.
  EIG_INLINE Mask ends_pair(int k) const { return IS_COMPLEX || k == 0 ? Mask{} : magnitude(h(k, k - 1)) != 0; }
};

// Each index goes to one member of the team.
template <class Body> EIG_INLINE void for_each(int begin, int end, Body body) {
#pragma unroll 1
  for (int i = begin + team_rank(); i < end; i += kTeam) body(i);
}

// Every member gets the same bits, so that the whole team takes the same branches.
template <class Term, class Combine> EIG_INLINE auto team_reduce(int begin, int end, Term term, Combine combine) {
  decltype(term(0)) total{};
#pragma unroll 1
  for (int i = begin + team_rank() % kSquad; i < end; i += kSquad) total = combine(total, term(i));
  for (int distance = kSquad / 2; distance > 0; distance /= 2) total = combine(total, exchange(total, distance));
  return total;
}

template <class Term> EIG_INLINE auto team_sum(int begin, int end, Term term) {
  return team_reduce(begin, end, term, [](auto a, auto b) { return a + b; });
}

// At least 0.
template <class Term> EIG_INLINE auto team_max(int begin, int end, Term term) {
  return team_reduce(begin, end, term, [](auto a, auto b) { return larger(a, b); });
}
