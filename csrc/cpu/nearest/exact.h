// The float32 score of a row and a key, which defines the result unless dense.h scores the call.
// All functions here round alike, so equal keys tie whichever of them scores each. A distance is
// summed from differences, and so keeps its relative accuracy near zero.
#pragma once

#include "core/simd.h"

namespace toan {
namespace {

template <bool kEuclidean>
INLINE void add_to_score(Vec& sum, Vec query, Vec key) {
  if constexpr (kEuclidean) {
    const Vec difference = query - key;
    sum -= difference * difference;
  } else {
    sum += query * key;
  }
}

// Lane i is the score of queries[i] and keys[i].
template <bool kEuclidean>
INLINE Vec score_pairs(const float* const* queries, const float* const* keys, Index d) {
  constexpr int kAtOnce = 4;  // independent sums, to hide the latency
  Vec sums[kLanes];
  UNROLL for (int first = 0; first < kLanes; first += kAtOnce) {
    Vec some[kAtOnce] = {};
    for (Index j = 0; j < d; j += kLanes)
      UNROLL for (int i = 0; i < kAtOnce; ++i)
        add_to_score<kEuclidean>(some[i], load(queries[first + i] + j), load(keys[first + i] + j));
    UNROLL for (int i = 0; i < kAtOnce; ++i) sums[first + i] = some[i];
  }
  return sum_of_each(sums);
}

// The same for one query. It prefetches as many keys further on, which usually come next.
template <bool kEuclidean>
INLINE Vec score_keys(const float* query, const float* const* keys, Index d) {
  Vec sums[kLanes] = {};
  for (Index j = 0; j < d; j += kLanes) {
    const Vec row = load(query + j);
    UNROLL for (int i = 0; i < kLanes; ++i)
      add_to_score<kEuclidean>(sums[i], row, load(keys[i] + j));
    for (Index line = 0; line < kLanes * kLanes; line += kLine)
      prefetch(keys[0] + kLanes * (2 * d + j) + line);
  }
  return sum_of_each(sums);
}

// A grid is the register tile of the exhaustive search: each of its rows against each of its keys.
constexpr Index kGridRows = 4, kGridKeys = kTileVectors, kGridPairs = kGridRows * kGridKeys;

// Writes the scores as [key, row]. It also prefetches what lies `ahead` floats after each key.
template <bool kEuclidean>
INLINE void score_grid(const float* const* queries, const float* const* keys, Index d, Index ahead,
                       float* scores) {
  Vec sums[kGridPairs] = {};
  Index j = 0;
  do {
    Vec rows[kGridRows];
    UNROLL for (int r = 0; r < kGridRows; ++r) rows[r] = load(queries[r] + j);
    UNROLL for (int i = 0; i < kGridKeys; ++i) {
      const Vec key = load(keys[i] + j);
      if (ahead) prefetch(keys[i] + ahead, j);
      UNROLL for (int r = 0; r < kGridRows; ++r)
        add_to_score<kEuclidean>(sums[i * kGridRows + r], rows[r], key);
    }
  } while ((j += kLanes) < d);
  UNROLL for (int i = 0; i < kGridPairs; i += kLanes) store(scores + i, sum_of_each(sums + i));
}

}  // namespace
}  // namespace toan
