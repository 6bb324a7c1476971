// What generated kernels share. Each function gives what JAX gives, also at the edges of its type.

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
struct alignas(16) Vector { u32 words[4]; };

#define FUNCTION __device__ __forceinline__
#define UNROLL _Pragma("unroll")

template <class To, class From> FUNCTION To bits_as(const From& x) {
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}

#include "hardware.cuh"

// Half-precision numbers are u16 in memory, and floats that have been rounded in between.
FUNCTION float round_bf16(float x) {
  u32 bits = bits_as<u32>(x);
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16x2.f32 %0, %1, 0f00000000;" : "=r"(bits) : "f"(x));
#else
  bits = x != x ? 0x7fff0000 : (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
#endif
  return bits_as<float>(bits);
}
FUNCTION float from_bf16(u16 x) { return bits_as<float>((u32)x << 16); }
FUNCTION u16 to_bf16(float rounded) { return bits_as<u32>(rounded) >> 16; }
FUNCTION float round_f16(float x) { return from_f16(to_f16(x)); }
FUNCTION float to_tf32(float x) { return bits_as<float>(x != x ? 0x7fffe000u : bits_as<u32>(x) + 0x1000 & ~0x1fffu); }

template <class T> FUNCTION int clamp_index(T i, int last) {
  return i < 0 ? 0 : (i64)i > last || (i64)i < 0 ? last : (int)i;
}

// The total order of floats, in which -0 is below 0 and NaNs are at the ends.
template <class T> FUNCTION T rank_of(T x) { return x; }
FUNCTION i32 rank_of(float x) { return bits_as<i32>(x) ^ u32(bits_as<i32>(x) >> 31) >> 1; }
FUNCTION i64 rank_of(double x) { return bits_as<i64>(x) ^ u64(bits_as<i64>(x) >> 63) >> 1; }

// A NaN wins.
template <class T> FUNCTION T maximum(T a, T b) {
  return a != a || (b == b && rank_of(a) > rank_of(b)) ? a : b;
}
template <class T> FUNCTION T minimum(T a, T b) {
  return a != a || (b == b && rank_of(a) < rank_of(b)) ? a : b;
}
#if __CUDA_ARCH__ >= 800
FUNCTION float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
FUNCTION float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif
template <class T> FUNCTION T sign_of(T x) { return x > 0 ? T(1) : x < 0 ? T(-1) : x; }
FUNCTION float logistic(float x) { return reciprocal(1 + exp(-x)); }
FUNCTION double logistic(double x) { return 1 / (1 + exp(-x)); }

constexpr double PI = 3.141592653589793, LN_2 = 0.6931471805599453;
template <class T> FUNCTION T tanpi(T x) { return sinpi(x) / cospi(x); }
template <class T> FUNCTION T over_pi(T x) { return x / T(PI); }
template <class T> FUNCTION T exp2m1(T x) { return fabs(x) < 1 ? expm1(x * T(LN_2)) : exp2(x) - 1; }
template <class T> FUNCTION T log2p1(T x) { return log1p(x) / T(LN_2); }

// By reflection, recurrence and the asymptotic series: DLMF 5.5.4, 5.5.2 and 5.11.2. The releases of
// JAX differ at zero, where this is -1 / x, as in the newest.
template <class T> FUNCTION T digamma(T x) {
  T sum = x >= 0 ? T(0) : x == floor(x) ? bits_as<float>(0x7fc00000u) : -T(PI) / tanpi(x);
  x = x < 0 ? 1 - x : x;
  const int shift = sizeof(T) == 4 ? 4 : 12;
  UNROLL for (int n = 0; n < shift; ++n) sum -= 1 / (n ? x + n : x);
  x += shift;
  const T terms[6] = {-691. / 32760, 1. / 132, -1. / 240, 1. / 252, -1. / 120, 1. / 12};
  T inverse = 1 / x, series = 0;
  UNROLL for (int n = 0; n < 6; ++n) series = (series + terms[n]) * inverse * inverse;
  return sum + (log(x) - inverse / 2 - series);
}

// The modified Bessel function over exp(|x|). Before it would overflow, DLMF 10.40.1 takes over.
template <int Order, class T> FUNCTION T scaled_bessel(T x) {
  const T size = fabs(x);
  if (!(size > 50)) return (Order ? cyl_bessel_i1(x) : cyl_bessel_i0(x)) * exp(-size);
  T inverse = 1 / size, series = 1;
  UNROLL for (int n = 12; n > 0; --n)
    series = 1 + series * inverse * T(((2 * n - 1) * (2 * n - 1) - 4 * Order) / (8. * n));
  return (Order && x < 0 ? -series : series) * sqrt(inverse / T(2 * PI));
}

// Integers wrap around, and no division or shift is undefined.
template <class T> struct Limits {
  static constexpr int bits = 8 * sizeof(T);
  static constexpr bool is_signed = T(-1) < T(0);
  static constexpr T most = T(~0ull >> (64 - bits + is_signed));
  static constexpr T least = T(~most);
};
template <class T> FUNCTION T plus(T a, T b) { return T((u64)a + (u64)b); }
template <class T> FUNCTION T minus(T a, T b) { return T((u64)a - (u64)b); }
template <class T> FUNCTION T times(T a, T b) { return T((u64)a * (u64)b); }
template <class T> FUNCTION T negated(T a) { return minus(T(0), a); }
template <class T> FUNCTION T quotient(T a, T b) {
  return b == 0 ? T(-1) : Limits<T>::is_signed && b == T(-1) ? negated(a) : T(a / b);
}
template <class T> FUNCTION T remainder_of(T a, T b) {
  return b == 0 ? a : Limits<T>::is_signed && b == T(-1) ? T(0) : T(a % b);
}
template <class T> FUNCTION u64 zero_extended(T a) { return (u64)a & ~0ull >> (64 - Limits<T>::bits); }
template <class T> FUNCTION T shift_left(T a, T n) {
  return zero_extended(n) < Limits<T>::bits ? T((u64)a << n) : T(0);
}
template <class T> FUNCTION T shift_right_logical(T a, T n) {
  return zero_extended(n) < Limits<T>::bits ? T(zero_extended(a) >> n) : T(0);
}
template <class T> FUNCTION T shift_right_arithmetic(T a, T n) {
  const int spare = 64 - Limits<T>::bits;
  const int count = zero_extended(n) < Limits<T>::bits ? (int)n : Limits<T>::bits - 1;
  return T((i64)((u64)a << spare) >> spare >> count);
}
template <class T, class Float> FUNCTION T saturated(Float x) {
  if (x != x) return 0;
  return x >= Float(Limits<T>::most) ? Limits<T>::most : x <= Float(Limits<T>::least) ? Limits<T>::least : T(x);
}

// The value of `x` in the lane whose number differs from this one's in the bits of `mask`.
template <class T> FUNCTION T exchanged(T x, int mask) { return T(__shfl_xor_sync(~0u, +x, mask)); }

FUNCTION u64 swapped_halves(u64 x) { return x << 32 | x >> 32; }

// Threefry-2x32 with 20 rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"). A key
// and a result hold their first word in the low half, as in memory. A counter holds it in the high.
FUNCTION u64 threefry(u64 key, u64 counter) {
  const u32 words[3] = {u32(key), u32(key >> 32), u32(key) ^ u32(key >> 32) ^ 0x1BD11BDAu};
  const int turns[8] = {13, 15, 26, 6, 17, 29, 16, 24};
  u32 a = u32(counter >> 32) + words[0], b = u32(counter) + words[1];
  UNROLL for (int group = 1; group <= 5; ++group) {
    UNROLL for (int round = 0; round < 4; ++round) {
      const int by = turns[(group - 1) % 2 * 4 + round];
      a += b;
      b = (b << by | b >> (32 - by)) ^ a;
    }
    a += words[group % 3];
    b += words[(group + 1) % 3] + group;
  }
  return (u64)b << 32 | a;
}
template <class T> FUNCTION T random_bits(u64 key, u64 counter) {
  const u64 both = threefry(key, counter);
  return sizeof(T) == 8 ? T(swapped_halves(both)) : T(both ^ both >> 32);
}
