// The type that products read. They read it in 32-bit words, held as floats: a word is one float32,
// or with TOAN_BFLOAT16 two bfloat16 that follow each other along the depth. Sums are float32.
#pragma once

#include "core/simd.h"

namespace toan {
namespace {

#ifdef TOAN_BFLOAT16

using Element = BFloat16;
constexpr Index kPerWord = 2;
constexpr Index kPad = 32;  // every side of an operand is padded to this, as AMX needs
constexpr std::uint32_t kSigns = 0x80008000;

typedef std::uint16_t Halves __attribute__((vector_size(2 * kLanes), aligned(2)));

INLINE Vec load(const BFloat16* from) {
  const __m256i halves = __m256i(*reinterpret_cast<const Halves*>(from));
  return Vec(Bits(_mm512_maskz_cvtepu16_epi32(0xFFFF, halves)) << 16);
}

INLINE void store(BFloat16* to, Vec x) {
  *reinterpret_cast<Halves*>(to) = Halves(_mm512_cvtneps_pbh(x));
}

// Rounds two rows to bfloat16, and pairs them in words. This is quicker than the CPU's conversion,
// but ties go away from zero, and only a NaN that came from bfloat16 is sure to stay a NaN. So it
// is used only on attention weights, their gradients and values that are bfloat16 already.
INLINE Vec words_of(const Vec (&rows)[2]) {
  constexpr std::uint32_t kHalfStep = 0x8000, kHighHalf = 0xFFFF0000;
  const Bits low = (Bits(rows[0]) + kHalfStep) >> 16;
  const Bits high = (Bits(rows[1]) + kHalfStep) & kHighHalf;
  return Vec(low | high);
}

#else

using Element = float;
constexpr Index kPerWord = 1, kPad = 1;
constexpr std::uint32_t kSigns = 0x80000000;

INLINE Vec words_of(const Vec (&rows)[1]) { return rows[0]; }

#endif

// The step of gemm.h. With AMX the tiles multiply the words, and gemm.h stays float32.
INLINE void multiply_add(Vec& sums, float word, Vec words) {
#if defined(TOAN_BFLOAT16) && !defined(TOAN_AMX)
  sums = _mm512_dpbf16_ps(sums, __m512bh(_mm512_set1_ps(word)), __m512bh(words));
#else
  sums += word * words;
#endif
}

constexpr bool kBfloat16 = kPerWord == 2;

using Elements = Array<Element>;

constexpr Index words(Index elements) { return ceil_div(elements, kPerWord); }
INLINE const float* as_words(const Element* data) { return reinterpret_cast<const float*>(data); }

}  // namespace
}  // namespace toan
