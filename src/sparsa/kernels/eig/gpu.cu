// The eigensolver on a GPU: a team of TEAM threads for each matrix. A team is one thread, part of a warp, a warp, or
// a whole block. Defines: FLOAT, IS_COMPLEX, TEAM, and IN_SHARED_MEMORY, without which workspaces are in `scratch`.
#define EIG_INLINE __forceinline__
#define EIG_STAGE __forceinline__

extern __shared__ double2 shared_memory[];

namespace eig {

using Float = FLOAT;
using Real = Float;
using Mask = bool;
using Index = int;
constexpr int kWarp = 32, kPack = 1, kTeam = TEAM, kSquad = kTeam < kWarp ? kTeam : kWarp;

EIG_INLINE int to_bits(float x) { return __float_as_int(x); }
EIG_INLINE long long to_bits(double x) { return __double_as_longlong(x); }
EIG_INLINE float from_bits(int bits) { return __int_as_float(bits); }
EIG_INLINE double from_bits(long long bits) { return __longlong_as_double(bits); }
using Bits = decltype(to_bits(Real{}));

template <class T> EIG_INLINE T lane(T pack, int) { return pack; }
template <class T, class V> EIG_INLINE void set_lane(T& pack, int, V value) { pack = value; }
EIG_INLINE Real gather_lanes(const Real* packs, Index offset) { return packs[offset]; }
EIG_INLINE bool any(Mask mask) { return mask; }
EIG_INLINE int lowest(Index pack) { return pack; }
EIG_INLINE int highest(Index pack) { return pack; }
EIG_INLINE Real absolute(Real x) { return fabs(x); }
EIG_INLINE Real square_root(Real x) { return sqrt(x); }

EIG_INLINE void store_complex(Float* target, Float re, Float im) {
  struct alignas(2 * sizeof(Float)) Pair { Float re, im; };
  *reinterpret_cast<Pair*>(target) = {re, im};
}

EIG_INLINE int team_rank() { return threadIdx.x % kTeam; }
EIG_INLINE unsigned squad_lanes() { return (~0u >> (kWarp - kSquad)) << (threadIdx.x % kWarp / kSquad * kSquad); }
template <class T> EIG_INLINE T exchange(T value, int distance) { return __shfl_xor_sync(squad_lanes(), value, distance); }

EIG_INLINE void team_sync() {
  if (kTeam > kWarp) __syncthreads();
  else if (kTeam > 1) __syncwarp(squad_lanes());
}

#include "solve.h"

}  // namespace eig

extern "C" __global__ void __launch_bounds__(TEAM > 128 ? TEAM : 128)
    solve_batch(const eig::Float* matrices, eig::Float* values, eig::Float* vectors, int* info, long long count,
                long long n, long long max_sweeps, long long workspace_elements, eig::Scalar* scratch) {
  using namespace eig;
  const Batch batch = {matrices, values, vectors, info, count, n, max_sweeps};
  const int teams = blockDim.x / kTeam, team = threadIdx.x / kTeam;
  const long long slot = (long long)blockIdx.x * teams + team;
  Scalar* memory = IN_SHARED_MEMORY ? reinterpret_cast<Scalar*>(shared_memory) + team * int(workspace_elements)
                                    : scratch + slot * workspace_elements;
  for (long long matrix = slot; matrix < count; matrix += (long long)gridDim.x * teams) solve(batch, matrix, memory);
}
