// Copies keys that the kernels can't read in place: those of a half type, or with a number of
// channels that isn't whole vectors.
#pragma once

#include "nearest/layout.h"

namespace toan {
namespace {

typedef std::uint16_t HalfBits __attribute__((vector_size(2 * kLanes), aligned(2)));

INLINE Bits in_32_bits(HalfBits x) {
#if defined(__AVX512F__)
  return Bits(_mm512_maskz_cvtepu16_epi32(0xFFFF, __m256i(x)));
#elif defined(__AVX2__)
  return Bits(_mm256_cvtepu16_epi32(__m128i(x)));
#else
  return __builtin_convertvector(x, Bits);
#endif
}

INLINE Vec from_bfloat16(HalfBits x) { return Vec(in_32_bits(x) << 16); }

INLINE Vec from_float16(HalfBits x) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xFFFF, __m256i(x));
#elif defined(__AVX2__)
  Vec wide;  // every CPU with AVX2 has this instruction, but its intrinsic needs another flag
  asm("vcvtph2ps %1, %0" : "=x"(wide) : "x"(__m128i(x)));
  return wide;
#else
  const Bits bits = in_32_bits(x), magnitude = bits & 0x7FFF;
  const Bits normal = (magnitude << 13) + ((127 - 15) << 23);
  const Bits denormal = Bits(__builtin_convertvector(Mask(magnitude), Vec) * 0x1p-24f);
  const Bits finite = magnitude < 0x0400 ? denormal : normal;
  return Vec((magnitude < 0x7C00 ? finite : normal | 0x7F800000) | (bits & 0x8000) << 16);
#endif
}

// Copies some of the vectors of `from` to rows of d floats. `convert` reads one vector's lanes.
template <class T, class Convert>
INLINE void widen(Array<T> from, Range vectors, float* to, Index d, Convert convert) {
  const Index channels = from.shape[1], whole = channels / kLanes * kLanes;
  const T* const end = from.data + from.shape[0] * channels;
  Mask real;  // lanes of the last vector
  for (int lane = 0; lane < kLanes; ++lane) real[lane] = whole + lane < channels ? -1 : 0;
  for (Index i = vectors.begin; i < vectors.end; ++i, to += d) {
    const T* source = from.data + i * channels;
    Index j = 0;
    for (; j < whole; j += kLanes) {
      prefetch(reinterpret_cast<const char*>(source + j) + kPageBytes);
      store(to + j, convert(source + j));
    }
    if (j < channels) {
      T last[kLanes] = {};
      const bool at_end = end - (source + j) < kLanes;
      if (at_end) __builtin_memcpy(last, source + j, (channels - j) * sizeof(T));
      store(to + j, Vec(Mask(convert(at_end ? last : source + j)) & real));
      j += kLanes;
    }
    for (; j < d; j += kLanes) store(to + j, Vec{});
  }
}

inline bool widens_keys(const Layout& in) { return !in.key.data || in.key.shape[1] != in.d; }

inline void widen_keys(const Layout& in, Range keys, float* to) {
  const Range own{keys.begin - in.first_key, keys.end - in.first_key};
  auto bits = [](const std::int16_t* x) INLINED { return *reinterpret_cast<const HalfBits*>(x); };
  if (in.key.data) {
    widen(in.key, own, to, in.d, [](const float* x) INLINED { return load(x); });
  } else if (in.bfloat16) {
    widen(in.half_key, own, to, in.d, [=](auto* x) INLINED { return from_bfloat16(bits(x)); });
  } else {
    widen(in.half_key, own, to, in.d, [=](auto* x) INLINED { return from_float16(bits(x)); });
  }
}

}  // namespace
}  // namespace toan
