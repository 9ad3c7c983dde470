// How a task cuts its block of keys, and whether the filter is of use on them.
#pragma once

#include "nearest/layout.h"

// The filter needs integer products that are faster than float32's.
#if defined(__AVX512VNNI__) || (defined(__AVX2__) && !defined(__AVX512F__))
#define TOAN_FILTER
#include "nearest/filter.h"
#endif

namespace toan {
namespace {

constexpr Index kSegmentKeys = 1152;  // whose estimates for a tile are held at once
constexpr Index kRunKeys = 48;        // that the exhaustive search takes past a tile's rows at once

// Among fewer keys than this, the filter rules out too few to pay.
inline Index fewest_filtered(Index k) {
  return k <= kMostEstimatedK ? 2 * kTileRows * (k + 1) : 32 * k;
}

// Dense scores round in their own way, so a call takes them for all of its classes or for none.
inline bool is_dense(const Layout& in) {
  constexpr Index kLongestSum = 1 << 15;  // channels, whose sum in one lane errs by about 3e-6
  return in.batch_keys < in.ways * fewest_filtered(in.k) && in.d <= kLongestSum;
}

// The keys of one class in a block, or some of them, without those that are masked.
struct Segment {
  Index way;
  Index first_key;           // `keys` count from here
  Index first_index;         // the index that this key would have in a result
  const std::int32_t* keys;  // in order
  Index count;
  bool shared;  // whether other blocks have keys of this class
#ifdef TOAN_FILTER
  EncodedKeys encoded{};  // with no groups if the segment is searched exhaustively
#endif
};

}  // namespace
}  // namespace toan
