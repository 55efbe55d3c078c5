// Runs the CUDA kernel on a CPU. Each thread of a block is a fibre that runs until it must wait for others, so a
// missing barrier shows as a result that depends on the order in which the fibres take turns.
#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <vector>

#define __forceinline__ inline
#define __shared__
#define __global__
#define __launch_bounds__(threads)
using std::fabs;
using std::sqrt;

struct alignas(16) double2 { double x, y; };
static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

template <class To, class From> To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}
static constexpr auto __float_as_int = bit_cast<int, float>;
static constexpr auto __int_as_float = bit_cast<float, int>;
static constexpr auto __double_as_longlong = bit_cast<long long, double>;
static constexpr auto __longlong_as_double = bit_cast<double, long long>;

struct Fibre {
  ucontext_t context;
  std::vector<char> stack = std::vector<char>(1 << 16);
  long arrivals[2];  // at the barriers of its warp, and of its block
  double offered[2];
  bool done;
};
static std::vector<Fibre> fibres;
static ucontext_t scheduler;
static std::function<void()> kernel;
static bool progressed;

static void wait_for(int kind, unsigned first, unsigned count) {
  Fibre& own = fibres[threadIdx.x];
  ++own.arrivals[kind];
  progressed = true;
  swapcontext(&own.context, &scheduler);
  for (unsigned other = first; other < first + count; ++other)
    while (fibres[other].arrivals[kind] < own.arrivals[kind]) swapcontext(&own.context, &scheduler);
}

static void __syncthreads() { wait_for(1, 0, blockDim.x); }
static void __syncwarp(unsigned lanes) {
  wait_for(0, threadIdx.x / 32 * 32 + __builtin_ctz(lanes), __builtin_popcount(lanes));
}

template <class T> T __shfl_xor_sync(unsigned lanes, T value, int distance) {
  const int slot = fibres[threadIdx.x].arrivals[0] % 2;
  fibres[threadIdx.x].offered[slot] = value;
  __syncwarp(lanes);
  return fibres[threadIdx.x ^ distance].offered[slot];
}

#include "eig/gpu.cu"

constexpr int kSharedBytes = 1 << 18;
double2 shared_memory[kSharedBytes / sizeof(double2)];

static void run_fibre() {
  kernel();
  fibres[threadIdx.x].done = progressed = true;
}

static bool run_block(bool backwards) {
  for (Fibre& fibre : fibres) {
    getcontext(&fibre.context);
    fibre.context.uc_stack.ss_sp = fibre.stack.data(), fibre.context.uc_stack.ss_size = fibre.stack.size();
    fibre.context.uc_link = &scheduler;
    fibre.arrivals[0] = fibre.arrivals[1] = fibre.done = 0;
    makecontext(&fibre.context, run_fibre, 0);
  }
  for (bool running = true; running;) {
    running = progressed = false;
    for (unsigned turn = 0; turn < blockDim.x; ++turn) {
      threadIdx.x = backwards ? blockDim.x - 1 - turn : turn;
      if (!fibres[threadIdx.x].done) running = true, swapcontext(&scheduler, &fibres[threadIdx.x].context);
    }
    if (running && !progressed) return false;
  }
  return true;
}

// Returns 0, 1 for a deadlock, or 2 for a write past the shared memory.
extern "C" int launch(int64_t backwards, int64_t blocks, int64_t threads, int64_t shared_bytes, const FLOAT* matrices,
                      FLOAT* values, FLOAT* vectors, int* info, int64_t count, int64_t n, int64_t max_sweeps,
                      int64_t workspace_elements, eig::Scalar* scratch) {
  kernel = [&] { solve_batch(matrices, values, vectors, info, count, n, max_sweeps, workspace_elements, scratch); };
  fibres.resize(threads);
  blockDim.x = threads, gridDim.x = blocks;
  unsigned char* bytes = reinterpret_cast<unsigned char*>(shared_memory);
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    std::memset(bytes, 0xFF, kSharedBytes);  // NaN
    if (!run_block(backwards)) return 1;
    for (int64_t i = shared_bytes; i < kSharedBytes; ++i)
      if (bytes[i] != 0xFF) return 2;
  }
  return 0;
}
