// Runs a generated kernel on a CPU. The threads of a block are coroutines, and each runs until it
// comes to a barrier, so a value that is read before its barrier is missing here as well.
#include <ucontext.h>

#include <cmath>
#include <cstring>
#include <vector>

using std::acos, std::acosh, std::asin, std::asinh, std::atan, std::atan2, std::atanh, std::cbrt;
using std::ceil, std::cos, std::cosh, std::erf, std::erfc, std::exp, std::exp2, std::expm1, std::fabs;
using std::floor, std::fmod, std::isfinite, std::lgamma, std::log, std::log1p, std::log2, std::pow;
using std::nextafter, std::rint, std::round, std::sin, std::sinh, std::sqrt, std::tan, std::tanh;

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static

static struct { unsigned x; } threadIdx, blockIdx;

namespace host {
static ucontext_t scheduler;
static std::vector<ucontext_t> threads;
static std::vector<char> is_done;
static unsigned long long exchange[1024];
static void (*body)();

static void start() {
  body();
  is_done[threadIdx.x] = true;
}

// Odd blocks run their threads in reverse, so that no order can be relied on.
static void run(unsigned blocks, unsigned size, void (*function)()) {
  const size_t stack = 256 << 10;
  static std::vector<char> stacks;
  stacks.resize(size * stack);
  body = function;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    threads.assign(size, {});
    is_done.assign(size, false);
    for (unsigned n = 0; n < size; ++n) {
      getcontext(&threads[n]);
      threads[n].uc_stack = {&stacks[n * stack], 0, stack};
      threads[n].uc_link = &scheduler;
      makecontext(&threads[n], start, 0);
    }
    for (bool is_running = true; is_running;) {
      is_running = false;
      for (unsigned n = 0; n < size; ++n) {
        threadIdx.x = blockIdx.x % 2 ? size - 1 - n : n;
        if (is_done[threadIdx.x]) continue;
        is_running = true;
        swapcontext(&scheduler, &threads[threadIdx.x]);
      }
    }
  }
}
}  // namespace host

static void __syncthreads() { swapcontext(&host::threads[threadIdx.x], &host::scheduler); }
static void __syncwarp() { __syncthreads(); }

template <class T> T __shfl_xor_sync(unsigned, T x, int mask) {
  memcpy(&host::exchange[threadIdx.x], &x, sizeof x);
  __syncwarp();
  memcpy(&x, &host::exchange[threadIdx.x ^ mask], sizeof x);
  __syncwarp();
  return x;
}

static float from_f16(unsigned short bits) {
  _Float16 x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

static unsigned short to_f16(float wide) {
  const _Float16 x = wide;
  unsigned short bits;
  memcpy(&bits, &x, sizeof x);
  return bits;
}

template <class T> T rsqrt(T x) { return 1 / sqrt(x); }

template <class T> T erfinv(T y) {
  if (!(fabs(y) < 1)) return fabs(y) == 1 ? y * INFINITY : NAN;
  long double x = 0;
  for (int step = 0; step < 60; ++step) x -= (erfl(x) - y) * expl(x * x) * sqrtl(M_PI) / 2;
  return x;
}
