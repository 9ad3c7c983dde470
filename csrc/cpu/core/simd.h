// The one vector type that all kernels are written in, and the few operations that differ
// between instruction sets.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <utility>

#include "kernels.h"

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 36")

namespace toan {
namespace {

// A product's register tile, whose accumulators take three quarters of the registers.
constexpr Index kTileRows = 6;
#if defined(__AVX512F__)
constexpr Index kLanes = 16, kTileVectors = 4;
#elif defined(__AVX2__)
constexpr Index kLanes = 8, kTileVectors = 2;
#elif defined(__aarch64__)
constexpr Index kLanes = 4, kTileVectors = 4;
#else
constexpr Index kLanes = 4, kTileVectors = 2;
#endif
constexpr Index kTileColumns = kTileVectors * kLanes;
constexpr Index kLine = 16;   // floats in a cache line; channels are padded to whole lines
constexpr Index kBlock = 64;  // columns at a time; one register tile wide with AVX-512

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Mask __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4)));

INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
INLINE void store(float* to, Vec x) { *reinterpret_cast<UnalignedVec*>(to) = x; }
INLINE void add_to(float* to, Vec x) { store(to, load(to) + x); }
INLINE void prefetch(const void* soon) { __builtin_prefetch(soon); }
constexpr bool starts_line(Index j) { return kLanes == kLine || (j & (kLine - 1)) == 0; }
// For a loop over vectors, which fetches each line once.
INLINE void prefetch(const float* soon, Index j) {
  if (starts_line(j)) prefetch(soon + j);
}
// For what a product's next tile will write. Narrower vectors have no loads to spare for that.
INLINE void prefetch_for_tile(const void* soon) {
  if (kLanes == kLine) prefetch(soon);
}
INLINE Vec splat(float x) { return x - Vec{}; }  // unlike x + 0, this is exactly x, and so is free

// Interleaves the lower (kHalf = 0) or the upper halves of a and b: a[0], b[0], a[1], b[1], …
template <int kHalf, int... kLane>
INLINE Vec zip(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kHalf * kLanes + kLane) / 2 + kLane % 2 * kLanes...);
#else
  return __builtin_shuffle(a, b, Mask{(kHalf * kLanes + kLane) / 2 + kLane % 2 * kLanes...});
#endif
}

#if defined(__AVX2__) && !defined(__AVX512F__)
// No one instruction zips across the halves of a vector, so these are swapped first.
INLINE void transpose(Vec (&square)[kLanes]) {
  Vec x[kLanes], y[kLanes];
  UNROLL for (int i = 0; i < 4; ++i) {
    x[i] = _mm256_permute2f128_ps(square[i], square[i + 4], 0x20);
    x[i + 4] = _mm256_permute2f128_ps(square[i], square[i + 4], 0x31);
  }
  auto zip_quarters = [](const Vec* from, Vec* to) INLINED {
    constexpr int kFirst[] = {0, 1, 4, 5};
    UNROLL for (int i = 0; i < 4; ++i) {
      const Vec a = from[kFirst[i]], b = from[kFirst[i] + 2];
      to[2 * i] = _mm256_unpacklo_ps(a, b), to[2 * i + 1] = _mm256_unpackhi_ps(a, b);
    }
  };
  zip_quarters(x, y), zip_quarters(y, square);
}
#else
INLINE void transpose(Vec (&square)[kLanes]) {
  constexpr std::make_integer_sequence<int, kLanes> lanes;
  UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Vec zipped[kLanes];
    UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip<0>(square[i], square[i + kLanes / 2], lanes);
      zipped[2 * i + 1] = zip<1>(square[i], square[i + kLanes / 2], lanes);
    }
    UNROLL for (int i = 0; i < kLanes; ++i) square[i] = zipped[i];
  }
}
#endif

INLINE float sum_of_lanes(Vec x) {
  constexpr std::make_integer_sequence<int, kLanes> lanes;
  UNROLL for (int round = 1; round < kLanes; round *= 2)
    x = zip<0>(x, x, lanes) + zip<1>(x, x, lanes);
  return x[0];
}

// Lane i of the result joins all lanes of x[i], for kLanes vectors, each in the same order.
template <class Join>
INLINE Vec reduce_each(const Vec* x, Join join) {
  Vec y[kLanes / 2];
#if defined(__AVX2__) && !defined(__AVX512F__)
  UNROLL for (int i = 0; i < 4; ++i)
    y[i] = join(_mm256_permute2f128_ps(x[i], x[i + 4], 0x20),
                _mm256_permute2f128_ps(x[i], x[i + 4], 0x31));
  auto merge = [=](Vec a, Vec b) INLINED {
    return join(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
  };
#else
  auto merge = [=](Vec a, Vec b) INLINED {
    constexpr std::make_integer_sequence<int, kLanes> lanes;
    return join(zip<0>(a, b, lanes), zip<1>(a, b, lanes));
  };
  UNROLL for (int i = 0; i < kLanes / 2; ++i) y[i] = merge(x[i], x[i + kLanes / 2]);
#endif
  UNROLL for (int half = kLanes / 4; half > 0; half /= 2)
    UNROLL for (int i = 0; i < half; ++i) y[i] = merge(y[i], y[i + half]);
  return y[0];
}

INLINE Vec sum_of_each(const Vec* x) {
  return reduce_each(x, [](Vec a, Vec b) INLINED { return a + b; });
}

// Bit i is set unless a[i] < b[i], and so also where either is NaN.
INLINE std::uint32_t lanes_not_below(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, b, _CMP_NLT_UQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_NLT_UQ));
#elif defined(__x86_64__)
  return _mm_movemask_ps(_mm_cmpnlt_ps(a, b));
#else
  const Mask bits = ~(a < b) & Mask{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

// These two give b if either is NaN.
INLINE Vec min(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xFFFF, a, b);
#elif defined(__AVX2__)
  return _mm256_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}

INLINE Vec max(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xFFFF, a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

// These three pass a NaN on, as PyTorch's do.
INLINE Vec relu(Vec x) { return max(Vec{}, x); }
INLINE Vec leaky_relu(Vec x, float slope) { return x > 0 ? x : x * slope; }
INLINE Vec pool_max(Vec a, Vec b) { return a != a ? a : max(a, b); }

// 2^(x · scale) for x <= 0 < scale, to a relative error of 2e-7, or 1e-4 for results that become
// bfloat16. Flushing early keeps later products from turning subnormal, which is slow on many CPUs.
INLINE Vec exp2(Vec x, float scale) {
  constexpr float kFlushBelow = -100;
#ifdef TOAN_BFLOAT16
  constexpr float kMinimax[] = {0.0550089f, 0.242211f, 0.693283f, 1};
#else
  constexpr float kMinimax[] = {0.00132647272f, 0.00967151281f, 0.0555073374f,
                                0.240222421f,   0.693146978f,   1};
#endif
#ifdef __AVX512F__
  constexpr float kGain = 1;
  x *= scale;
  const Vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT);
#else
  // Adding 1.5 · 2²³ rounds to an integer, and leaves it in the lowest bits. Shifted into the
  // exponent field, those make 2^(integer − 27), or 0 at kFlushBelow. kGain makes up for the 27.
  constexpr float kRounder = 0x1.8p23f - kFlushBelow, kGain = 0x1p27f;
  x = max(splat(kFlushBelow / scale), x);
  const Vec biased = x * scale + kRounder;
  const Vec fraction = x * scale - (biased - kRounder);
#endif
  Vec power = splat(kMinimax[0] * kGain);
  UNROLL for (unsigned i = 1; i < sizeof kMinimax / sizeof(float); ++i)
    power = power * fraction + kMinimax[i] * kGain;
#ifdef __AVX512F__
  const __mmask16 kept = _mm512_cmp_ps_mask(x, splat(kFlushBelow), _CMP_NLT_UQ);
  return _mm512_maskz_scalef_ps(kept, power, x - fraction);
#else
  return power * Vec(Bits(biased) << 23);
#endif
}

constexpr Index min(Index a, Index b) { return a < b ? a : b; }
constexpr Index max(Index a, Index b) { return a > b ? a : b; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// At least this many floats, as an odd number of cache lines. Rows that far apart fall into all of
// the cache's sets, where a power of two would crowd them into a few.
constexpr Index odd_lines(Index floats) {
  const Index lines = ceil_div(floats, kLine);
  return (lines % 2 == 1 ? lines : lines + 1) * kLine;
}

// These touch only the first `count` lanes in memory; the rest load as zeros.
INLINE Vec load_first(const float* from, Index count) {
  if (count == kLanes) return load(from);
  Vec x = {};
  for (Index i = 0; i < count; ++i) x[i] = from[i];
  return x;
}

INLINE void store_first(float* to, Vec x, Index count) {
  if (count == kLanes) return store(to, x);
  for (Index i = 0; i < count; ++i) to[i] = x[i];
}

INLINE void copy(float* to, const float* from, Index count) {
  __builtin_memcpy(to, from, count * sizeof(float));
}

template <class T>
INLINE void zero(T* to, Index count) {
  __builtin_memset(to, 0, count * sizeof(T));
}

}  // namespace
}  // namespace toan
