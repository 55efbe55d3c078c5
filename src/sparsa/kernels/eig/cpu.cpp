// The eigensolver on a CPU: one matrix in each vector lane, and packs shared among threads. Defines: FLOAT, IS_COMPLEX.
#include <atomic>
#include <cmath>
#include <cstdlib>

#include "common/simd.h"

#define EIG_INLINE SPARSA_INLINE
#define EIG_STAGE static __attribute__((noinline))  // registers are then allotted to each stage's loops alone

namespace eig {

using Float = FLOAT;
using Real = sparsa::VecOf<Float>;
using Mask = decltype(Real{} < Real{});
using Bits = Mask;
using Index = Mask;
constexpr int kPack = sparsa::kLanesOf<Float>, kTeam = 1, kSquad = 1;

template <class V> EIG_INLINE auto lane(const V& pack, int member) { return pack[member]; }
template <class V, class T> EIG_INLINE void set_lane(V& pack, int member, T value) { pack[member] = value; }
EIG_INLINE Bits to_bits(Real x) { return (Bits)x; }
EIG_INLINE Real from_bits(Bits bits) { return (Real)bits; }
EIG_INLINE Real absolute(Real x) { return (Real)((Bits)x & ~(Bits)(-Real{})); }
EIG_INLINE bool any(Mask mask) { return sparsa::nonzero_bits((sparsa::WordVec)mask) != 0; }
EIG_INLINE int highest(Index pack) { return sparsa::reduce_max(pack); }
EIG_INLINE int lowest(Index pack) { return -highest(-pack); }
EIG_INLINE void store_complex(Float* target, Float re, Float im) { target[0] = re, target[1] = im; }

EIG_INLINE Real square_root(Real x) {
  Real root;
#pragma omp simd
  for (int member = 0; member < kPack; ++member) root[member] = std::sqrt(x[member]);
  return root;
}

EIG_INLINE Real gather_lanes(const Real* packs, Index offsets) {
  Real result;
  for (int member = 0; member < kPack; ++member) result[member] = packs[offsets[member]][member];
  return result;
}

EIG_INLINE int team_rank() { return 0; }
EIG_INLINE void team_sync() {}
template <class T> EIG_INLINE T exchange(T value, int) { return value; }

#include "solve.h"

}  // namespace eig

// Returns 0, or 1 if no thread could get its workspace.
extern "C" int solve_batch(const eig::Float* matrices, eig::Float* values, eig::Float* vectors, int* info, int64_t count,
                           int64_t n, int64_t max_sweeps, int64_t workspace_elements, int64_t threads) {
  using namespace eig;
  const Batch batch = {matrices, values, vectors, info, count, n, max_sweeps};
  const int64_t packs = (count + kPack - 1) / kPack;
  // Tiny matrices are taken several packs at a time, so that threads do not queue for the counter.
  const int64_t share = kPack * larger<int64_t>(1, smaller(256 / (n * n), packs / (8 * threads)));
  std::atomic<int64_t> next{0};
#pragma omp parallel num_threads(threads) if (packs > 1)
  if (auto* memory = static_cast<Scalar*>(std::aligned_alloc(sizeof(Real), workspace_elements * sizeof(Scalar)))) {
    for (int64_t begin; (begin = next.fetch_add(share, std::memory_order_relaxed)) < count;)
      for (int64_t first = begin; first < smaller(begin + share, count); first += kPack) solve(batch, first, memory);
    std::free(memory);
  }
  return next < count;
}
