// `nearest`, backward: it touches k keys for each row and class. One task owns each row or key of a
// gradient and adds to it in a fixed order, so the bits do not depend on the number of threads.
#pragma once

#include "nearest/exact.h"
#include "nearest/layout.h"

namespace toan {
namespace {

using Indices = Array<std::int64_t>;

// One term of a gradient: that of the score of `own` and `other` in `own`, times `factor`.
struct Match {
  float* gradient;
  const float *own, *other;
  float factor;
};

// At a distance of 0, its square root sends back inf or NaN. As in cdist, that gives no gradient.
inline bool is_singular(Match x, Index d) {
  if (__builtin_isfinite(x.factor)) return false;
  Vec score = {};
  for (Index j = 0; j < d; j += kLanes)
    add_to_score<true>(score, load(x.own + j), load(x.other + j));
  return sum_of_lanes(score) == 0;
}

inline void add_gradients(const Layout& in, const Match* matches, Index count) {
  // Keys are met in no order that the CPU could foresee, so those beyond the caches are prefetched.
  constexpr Index kCachedFloats = 1 << 21, kAhead = 4;
  const Index d = in.d;
  const bool euclidean = in.euclidean, prefetches = in.all_keys.size() * d > kCachedFloats;
  for (Index i = 0; i < count; ++i) {
    if (prefetches && i + kAhead < count) {
      const Match soon = matches[i + kAhead];
      for (Index j = 0; j < d; j += kLine) prefetch(soon.gradient + j), prefetch(soon.other + j);
    }
    const Match x = matches[i];
    if (euclidean) {
      if (is_singular(x, d)) continue;
      for (Index j = 0; j < d; j += kLanes)
        add_to(x.gradient + j, (load(x.other + j) - load(x.own + j)) * (2 * x.factor));
    } else {
      for (Index j = 0; j < d; j += kLanes) add_to(x.gradient + j, load(x.other + j) * x.factor);
    }
  }
}

// Adds the gradients of up to kTile rows' matches among some keys of one class, each of which
// describe(row, key, the score's gradient) turns into a Match.
template <class Describe>
INLINE void add_matches(const Layout& in, Indices indices, Floats grad, Index batch, Index way,
                        Range rows, const Index* places, Range keys, Describe describe) {
  if (keys.size() == 0) return;
  const Index first_key = in.class_keys(batch, way).begin, shift = in.class_shift(way);
  const Index lowest = keys.begin - first_key, end = keys.end - first_key;
  for (Index nth = 0; nth < in.k; ++nth) {
    Match matches[kTile];
    Index count = 0;
    for (Index i = 0; i < rows.size(); ++i) {
      const Index at = places[i] + shift + nth, index = indices.data[at];
      if (index >= lowest && index < end)
        matches[count++] = describe(rows.begin + i, first_key + index, grad.data[at]);
    }
    add_gradients(in, matches, count);
  }
}

// Adds to `dquery`, which is shaped as x.query.
void nearest_query_gradient(Search x, Indices indices, Floats grad, Floats dquery, int threads) {
  const Layout in{x};
  const Range batches = in.batches();
  const Index tiles = ceil_div(min(in.batch_rows, in.all_rows.size()), kTile);
  parallel(batches.size() * tiles, threads, [&](Index task, int) {
    const Index batch = batches.begin + task / tiles;
    const Index first = in.rows_of(batch).begin + task % tiles * kTile;
    const Range rows = overlap(in.rows_of(batch), {first, first + kTile});
    Index places[kTile];
    in.find_places(rows, places);
    for (Index way = 0; way < in.ways; ++way) {
      const Range keys = overlap(in.class_keys(batch, way), in.all_keys);
      add_matches(in, indices, grad, batch, way, rows, places, keys,
                  [&](Index row, Index key, float factor) INLINED {
                    float* gradient = dquery.data + (row - in.first_row) * in.d;
                    return Match{gradient, in.query_at(row), in.key_at(key), factor};
                  });
    }
  });
}

// Adds to `dkey`, which is shaped as x.key. With few classes, several tasks read each one's matches
// and take those of their own part of its keys.
void nearest_key_gradient(Search x, Indices indices, Floats grad, Floats dkey, int threads) {
  const Layout in{x};
  const Range batches = in.batches();
  const Index classes = batches.size() * in.ways;
  if (classes == 0) return;
  const Index parts = ceil_div(threads, classes);
  parallel(classes * parts, threads, [&](Index task, int) {
    const Index batch = batches.begin + task / parts / in.ways, way = task / parts % in.ways;
    const Range all = overlap(in.class_keys(batch, way), in.all_keys), rows = in.rows_of(batch);
    const Range part = part_of(all.size(), parts, task % parts);
    const Range keys{all.begin + part.begin, all.begin + part.end};
    for (Index first = rows.begin; keys.size() > 0 && first < rows.end; first += kTile) {
      const Range tile{first, min(rows.end, first + kTile)};
      Index places[kTile];
      in.find_places(tile, places);
      add_matches(in, indices, grad, batch, way, tile, places, keys,
                  [&](Index row, Index key, float factor) INLINED {
                    float* gradient = dkey.data + (key - in.first_key) * in.d;
                    return Match{gradient, in.key_at(key), in.query_at(row), factor};
                  });
    }
  });
}

}  // namespace
}  // namespace toan
