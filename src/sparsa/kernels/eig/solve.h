// The eigensolver, written once for two kinds of parallelism.
//
// A *pack* is kPack matrices in the lanes of a vector; they share one instruction stream, so whatever differs between
// them is a Mask. A *team* is kTeam threads that share the rows and columns of one pack. The CPU has packs and no
// teams, and the GPU has teams and packs of one. No matrix's result depends on its neighbours.
//
// The file that includes this one defines, in the same namespace:
//   EIG_INLINE, EIG_STAGE    how to declare a small function, and a long one that need not be inlined
//   Float                    float or double; IS_COMPLEX says whether entries are pairs of them
//   Real, Bits, Index, Mask  packs of Floats, of their bit patterns, of integers and of truth values
//   lane, set_lane, gather_lanes, any, lowest, highest, to_bits, from_bits, absolute, square_root, store_complex
//   team_rank, team_sync, and exchange, which swaps a value between threads of a *squad* of kSquad
#pragma once

#include "numbers.h"
#include "workspace.h"
#include "blocks.h"
#include "exponents.h"
#include "balance.h"
#include "hessenberg.h"
#include "schur.h"
#include "vectors.h"

enum Status { kSolved = 0, kNotFinite = 1, kNotConverged = 2 };  // as in problem.py

struct Batch {
  const Float* matrices;
  Float *values, *vectors;  // complex; no vectors are computed if null
  int* info;
  long long count, n, max_sweeps;
};

// Solves the pack that starts at matrix `first`.
EIG_INLINE void solve(const Batch& batch, long long first, Scalar* memory) {
  const int n = batch.n, count = smaller<long long>(kPack, batch.count - first);
  const Workspace w(memory, n, batch.vectors != nullptr);
  const Prepared prepared = prepare(w, batch.matrices + first * n * n * kParts, count);
  reduce_to_hessenberg(w);
  const Mask gave_up = prepared.unsettled | iterate(w, batch.max_sweeps);
  collect_eigenvalues(w);

  const Index status =
      prepared.is_finite ? (gave_up ? index_of(kNotConverged) : index_of(kSolved)) : index_of(kNotFinite);
  const Real taint = status == index_of(kSolved) ? Real{} : from_bits(Bits{} - 1);
  for_each(0, count, [&](int member) { batch.info[first + member] = lane(status, member); });
  for_each(0, n, [&](int k) {
    const Complex value = PowerOfTwo(w.value_exponent(k)).times(Complex{w.value_re(k), w.value_im(k)});
    for (int member = 0; member < count; ++member)
      store_complex(batch.values + 2 * ((first + member) * n + k), lane(value.re + taint, member),
                    lane(value.im + taint, member));
  });
  if (w.wants_vectors) {
    team_sync();
    find_eigenvectors(w);
    store_eigenvectors(w, batch.vectors + 2 * first * n * n, count, taint);
  }
  team_sync();
}
