// Rows and keys rounded to small integers, whose products are two to four times as fast as
// float32's. A 32-bit word holds the codes of consecutive channels.
#pragma once

#include "core/simd.h"

namespace toan {
namespace {

#ifdef __AVX512VNNI__

using Code = std::int8_t;

// vpdpbusd reads one operand as unsigned, so keys are stored with this added.
constexpr std::int32_t kKeyOffset = 128;

// What one unit of a code stands for.
INLINE Vec step_of(Vec largest, Vec) { return largest * (1.f / 127); }
INLINE Mask round_to_integers(Vec x) { return Mask(_mm512_maskz_cvtps_epi32(0xFFFF, x)); }
INLINE void store_codes(Code* to, Mask x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_maskz_cvtepi32_epi8(0xFFFF, __m512i(x)));
}
INLINE void multiply_add_codes(Mask& sums, Mask keys, Mask queries) {
  // With the intrinsic, GCC copies every accumulator at every step.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(keys), "v"(queries));
}

#else

using Code = std::int16_t;
constexpr std::int32_t kKeyOffset = 0;

// With lengths near 2¹⁵, no code overflows 16 bits and no dot product overflows 32.
INLINE Vec step_of(Vec, Vec length) { return length * (1.f / 32000); }
INLINE Mask round_to_integers(Vec x) { return Mask(_mm256_cvtps_epi32(x)); }
INLINE void store_codes(Code* to, Mask x) {
  const __m128i low = _mm256_castsi256_si128(__m256i(x));
  const __m128i high = _mm256_extracti128_si256(__m256i(x), 1);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm_packs_epi32(low, high));
}
INLINE void multiply_add_codes(Mask& sums, Mask keys, Mask queries) {
  // With intrinsics, GCC makes all of a tile's products before their sums, and spills them.
  Mask products;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
      : "+x"(sums), "=&x"(products)
      : "x"(keys), "x"(queries));
}

#endif

constexpr Index kCodesPerWord = 4 / sizeof(Code);
constexpr Index kMostChannels = 1 << 17;  // whose products of 8-bit codes add up within 32 bits

// Lengths are never taken to be less than this, which covers squares that underflow.
constexpr float kTiny = 0x1p-50f;

// A vector x, less a centre, is step · codes + a rounding error. Each lane describes one x.
struct Encoded {
  Vec step;
  Vec length, error;  // the Euclidean norms of x − centre and of the rounding error
  Vec squared;        // |x − centre|²
  Vec along;          // (x − centre) · direction
};

INLINE Vec length_of(Vec squared) {
#ifdef __AVX512F__
  return _mm512_maskz_sqrt_ps(0xFFFF, squared) + kTiny;
#else
  return _mm256_sqrt_ps(squared) + kTiny;
#endif
}

// Encodes kLanes vectors, with `offset` added to each code, into rows `stride` codes apart. It
// prefetches as many vectors further on, which are usually the next to be encoded.
inline Encoded encode(const float* const* vectors, Index d, const float* centre,
                      const float* direction, std::int32_t offset, Code* codes, Index stride) {
  Vec largest[kLanes], squares[kLanes], along[kLanes];
  for (int i = 0; i < kLanes; ++i) {
    Vec top = {}, square = {}, dot = {};
    for (Index j = 0; j < d; j += kLanes) {
      const Vec x = load(vectors[i] + j) - load(centre + j);
      top = max(top, Vec(Bits(x) & 0x7FFFFFFF));
      square += x * x;
      dot += x * load(direction + j);
    }
    largest[i] = top, squares[i] = square, along[i] = dot;
  }
  Encoded out;
  out.squared = sum_of_each(squares), out.along = sum_of_each(along);
  out.length = length_of(out.squared);
  const Vec top = reduce_each(largest, [](Vec a, Vec b) INLINED { return max(a, b); });
  out.step = step_of(top + kTiny, out.length);
  const Vec inverse = 1 / out.step;
  for (int i = 0; i < kLanes; ++i) {
    const float *vector = vectors[i], factor = inverse[i];
    Vec square = {};
    for (Index j = 0; j < d; j += kLanes) {
      prefetch(vector + kLanes * d, j);
      const Vec x = (load(vector + j) - load(centre + j)) * factor;
      const Mask rounded = round_to_integers(x);
      const Vec error = x - __builtin_convertvector(rounded, Vec);
      square += error * error;
      store_codes(codes + i * stride + j, rounded + offset);
    }
    squares[i] = square;
  }
  out.error = length_of(sum_of_each(squares)) * out.step + kTiny;
  return out;
}

}  // namespace
}  // namespace toan
