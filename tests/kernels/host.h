// Runs a generated kernel on a CPU. The threads of a team of blocks are coroutines, and each runs
// until it has to wait, so a value that is read before its barrier is missing here as well.
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <vector>

using std::acos, std::acosh, std::asin, std::asinh, std::atan, std::atan2, std::atanh, std::cbrt;
using std::ceil, std::cos, std::cosh, std::erf, std::erfc, std::exp, std::exp2, std::expm1, std::fabs;
using std::floor, std::fmod, std::isfinite, std::lgamma, std::log, std::log1p, std::log2, std::pow;
using std::fma, std::nextafter, std::rint, std::round, std::sin, std::sinh, std::sqrt, std::tan, std::tanh;

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __cluster_dims__(...)

static struct { unsigned x; } threadIdx, blockIdx;

namespace host {
struct Barrier { unsigned arrived = 0, round = 0; };
struct Thread { ucontext_t start; jmp_buf place; bool is_started, is_done; };
struct Block {
  std::vector<Thread> threads;
  std::vector<long double> shared;
  Barrier all, warps[32];
  unsigned exchange[1024][6];
};
static std::vector<Block> team;
static Barrier whole_team;
static unsigned long progress;
static jmp_buf scheduler;
static void (*body)();

static Block& block() { return team[blockIdx.x % team.size()]; }
static void yield() {
  if (!_setjmp(block().threads[threadIdx.x].place)) _longjmp(scheduler, 1);
}
static void wait(Barrier& barrier, unsigned count) {
  const unsigned round = barrier.round;
  ++progress;
  if (++barrier.arrived == count) barrier = {0, round + 1};
  while (barrier.round == round) yield();
}
static void start() {
  body();
  block().threads[threadIdx.x].is_done = true;
  ++progress;
  _longjmp(scheduler, 1);
}
static void __attribute__((noinline)) resume(Thread& thread) {
  if (_setjmp(scheduler)) return;
  if (thread.is_started) _longjmp(thread.place, 1);
  thread.is_started = true;
  setcontext(&thread.start);
}

// Runs each warp in turn for as long as it can go on, and returns whether any thread is left.
static bool advance(unsigned first, bool is_reversed) {
  bool is_left = false;
  const unsigned size = team[0].threads.size(), warps = (size + 31) / 32, all = team.size() * warps;
  for (unsigned n = 0; n < all; ++n) {
    const unsigned warp = is_reversed ? all - 1 - n : n;
    blockIdx.x = first + warp / warps;
    for (unsigned long before = ~0ul; before != progress;) {
      before = progress;
      for (unsigned lane = 0; lane < 32; ++lane) {
        threadIdx.x = warp % warps * 32 + (is_reversed ? 31 - lane : lane);
        if (threadIdx.x >= size || block().threads[threadIdx.x].is_done) continue;
        is_left = true;
        resume(block().threads[threadIdx.x]);
      }
    }
  }
  return is_left;
}

// Every other team runs its threads in reverse, so that no order can be relied on.
static void run(unsigned blocks, unsigned size, unsigned members, unsigned bytes, void (*function)()) {
  const size_t stack = 256 << 10, all = members * size * stack;
  char* stacks = (char*)mmap(0, all, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  static unsigned teams = 0;
  ucontext_t blank;
  getcontext(&blank);
  body = function;
  for (unsigned first = 0; first < blocks; first += members) {
    team.assign(members, {});
    for (unsigned rank = 0; rank < members; ++rank) {
      team[rank].shared.resize(bytes / 16 + 1);
      memset(team[rank].shared.data(), 0xFF, bytes);
      team[rank].threads.assign(size, {blank});
      for (unsigned n = 0; n < size; ++n) {
        ucontext_t& context = team[rank].threads[n].start;
        context.uc_stack = {stacks + (rank * size + n) * stack, 0, stack};
        makecontext(&context, start, 0);
      }
    }
    const bool is_reversed = teams++ % 2;
    for (unsigned long before = progress; advance(first, is_reversed); before = progress)
      if (progress == before && advance(first, is_reversed) && progress == before) abort();  // a deadlock
  }
  munmap(stacks, all);
}
}  // namespace host

static void* shared_memory() { return host::block().shared.data(); }
static void __syncthreads() { host::wait(host::block().all, host::block().threads.size()); }
static void __syncwarp() { host::wait(host::block().warps[threadIdx.x / 32], 32); }
static void sync_cluster() { host::wait(host::whole_team, host::team.size() * host::block().threads.size()); }
static void __trap() { abort(); }
static unsigned long long nanoseconds() { return 1; }
static unsigned atomicAdd(unsigned* place, unsigned x) { return (*place += x) - x; }
static void prefetch(const void* place) { *(const volatile char*)place; }  // so that a fence sees it
static float reciprocal(float x) { return 1 / x; }

template <class T> T __shfl_xor_sync(unsigned, T x, int mask) {
  memcpy(host::block().exchange[threadIdx.x], &x, sizeof x);
  __syncwarp();
  memcpy(&x, host::block().exchange[threadIdx.x ^ mask], sizeof x);
  __syncwarp();
  return x;
}

static void publish(unsigned long long* place, unsigned long long first, unsigned long long second) {
  place[0] = first, place[1] = second;
  ++host::progress;
}
static void peek(const unsigned long long* place, unsigned long long& first, unsigned long long& second) {
  first = place[0], second = place[1];
}
static void before_next_try() { host::yield(); }

struct Counter { int bytes; unsigned short is_expecting, phase; };
static void count(unsigned long long* place, int bytes, bool starts) {
  Counter& counter = *(Counter*)place;
  if (starts && counter.is_expecting) abort();
  counter.bytes += bytes, counter.is_expecting |= starts;
  if (counter.is_expecting && !counter.bytes) counter = {0, 0, (unsigned short)(counter.phase + 1)};
  ++host::progress;
}
static void start_counter(unsigned long long* counter) { *counter = 0; }
static void expect_bytes(unsigned long long* counter, int bytes) { count(counter, bytes, true); }
static bool is_over(unsigned long long* counter, unsigned phase) { return (((Counter*)counter)->phase ^ phase) & 1; }
template <class Vector> void send(int rank, Vector* place, unsigned long long* counter, Vector x) {
  const auto offset = (char*)host::team.at(rank).shared.data() - (char*)shared_memory();
  *(Vector*)((char*)place + offset) = x;
  count((unsigned long long*)((char*)counter + offset), -16, false);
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

// Exact at the zeros, where sinpi has the sign of x and cospi is positive.
template <class T> T sinpi(T x) {
  const long double turn = remainderl(x, 2), near = fabsl(turn) > 0.5 ? copysignl(1, turn) - turn : turn;
  return near == 0 ? copysignl(0, x) : sinl(M_PIl * near);
}
template <class T> T cospi(T x) { return sinl(M_PIl * (0.5 - fabsl(remainderl(x, 2)))); }

template <class T> T cyl_bessel_i0(T x) { return std::cyl_bessel_il(0, fabs(x)); }
template <class T> T cyl_bessel_i1(T x) { return copysignl(std::cyl_bessel_il(1, fabs(x)), x); }

template <class T> T erfinv(T y) {
  if (!(fabs(y) < 1)) return fabs(y) == 1 ? y * INFINITY : NAN;
  long double x = 0;
  for (int step = 0; step < 60; ++step) x -= (erfl(x) - y) * expl(x * x) * sqrtl(M_PI) / 2;
  return x;
}

// The layout of the fragments is that of the PTX manual. `element(word, i)` unpacks a word.
template <int PerWord, class Vector, class Element>
void mma(float (&sums)[4], Vector a, unsigned b0, unsigned b1, Element element) {
  const auto lanes = host::block().exchange + threadIdx.x / 32 * 32;
  const unsigned lane = threadIdx.x % 32, own[6] = {a.words[0], a.words[1], a.words[2], a.words[3], b0, b1};
  memcpy(lanes[lane], own, sizeof own);
  __syncwarp();
  for (int n = 0; n < 4; ++n)
    for (int k = 0; k < 8 * PerWord; ++k) {
      const int half = k / (4 * PerWord), quarter = k / PerWord % 4, column = lane % 4 * 2 + n % 2;
      sums[n] += element(lanes[lane / 4 * 4 + quarter][2 * half + n / 2], k % PerWord) *
                 element(lanes[column * 4 + quarter][4 + half], k % PerWord);
    }
  __syncwarp();
}
static float as_float(unsigned bits) { return *(float*)&bits; }
#define mma_bf16(...) ::mma<2>(__VA_ARGS__, [](unsigned word, int i) { return as_float(word >> 16 * i << 16); })
#define mma_f16(...) ::mma<2>(__VA_ARGS__, [](unsigned word, int i) { return from_f16(word >> 16 * i); })
#define mma_tf32(...) ::mma<1>(__VA_ARGS__, [](unsigned word, int) { return as_float(word & ~0x1fffu); })
