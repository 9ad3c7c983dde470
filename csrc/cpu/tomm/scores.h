// A chunk's scores against a tile of query positions, held as [key, query position]: the softmax
// then runs down the lanes with no horizontal step, and a NaN stays in its own lane.
//
// Elementwise work takes a strip at a time, one vector wide, which stays in the L1 cache.
#pragma once

#include "core/panels.h"

namespace toan {
namespace {

struct Strip {
  float* data;
  Index step, keys;

  Strip part(Index first, Index count) const { return {data + first * step, step, count}; }
  INLINE float* operator[](Index key) const { return data + key * step; }

  // Joins term(key) over the keys. Four partial results hide the latency of `join`, and short runs
  // keep the rounding error of a sum small.
  template <class Term, class Join>
  INLINE Vec fold(Vec none, const Term& term, Join join) const {
    constexpr Index kRun = 256;
    Vec total = none;
    for (Index key = 0; key < keys;) {
      const Index end = min(keys, key + kRun);
      Vec x[4] = {none, none, none, none};
      for (; key + 4 <= end; key += 4)
        UNROLL for (int i = 0; i < 4; ++i) x[i] = join(x[i], term(key + i));
      for (; key < end; ++key) x[0] = join(x[0], term(key));
      total = join(total, join(join(x[0], x[1]), join(x[2], x[3])));
    }
    return total;
  }

  template <class Term>
  INLINE Vec sum(const Term& term) const {
    return fold(Vec{}, term, [](Vec a, Vec b) INLINED { return a + b; });
  }

  // Replaces each vector x by change(key, x).
  template <class Change>
  INLINE void apply(Change change) const {
    float* at = data;
    _Pragma("GCC unroll 4") for (Index key = 0; key < keys; ++key, at += step)
        store(at, change(key, load(at)));
  }
};

// Products read float32 scores in place. For bfloat16, each strip is rounded once it is final.
class Scores {
 public:
  // For chunks of up to `keys`. The float32 scores have room for `held` keys of several chunks.
  Scores(Index keys, Index held, Index lanes, Arena& arena)
      : step_(odd_lines(lanes)),
        key_words_(odd_lines(words(keys))),
        lane_words_(odd_lines(words(lanes))),
        data_(arena.take(held * step_)),
        by_query_(arena.take(kBfloat16 ? lanes * key_words_ : 0)),
        by_key_(arena.take(kBfloat16 ? keys * lane_words_ : 0)) {}

  Scores from(Index key) const {
    Scores later = *this;
    later.data_ += key * step_;
    return later;
  }

  Panels sums() const { return {data_, kPanel, step_}; }
  Strip strip(Index lane, Index keys) const { return {data_ + lane, step_, keys}; }

  // As left operands: [query position, key] and [key, query position].
  Left by_query() const {
    return kBfloat16 ? Left{by_query_, key_words_, 1} : Left{data_, 1, step_};
  }
  Left by_key() const { return kBfloat16 ? Left{by_key_, lane_words_, 1} : Left{data_, step_, 1}; }

  void round_by_query(Index lane, Index keys) const {
    if constexpr (kBfloat16) {
      const Strip from = strip(lane, keys);
      const Index row = key_words_;
      for (Index key = keys; key % kPad; ++key) store(from[key], Vec{});
      float* to = by_query_ + lane * row;
      for (Index key = 0; key < keys; key += kPerWord * kLanes, to += kLanes) {
        Vec square[kLanes], x[kPerWord];
        UNROLL for (int i = 0; i < kLanes; ++i) {
          UNROLL for (int k = 0; k < kPerWord; ++k) x[k] = load(from[key + kPerWord * i + k]);
          square[i] = words_of(x);
        }
        transpose(square);
        UNROLL for (int i = 0; i < kLanes; ++i) store(to + i * row, square[i]);
      }
    }
  }

  void round_by_key(Index lane, Index keys) const {
    if constexpr (kBfloat16) {
      const Strip from = strip(lane, keys);
      Element* to = reinterpret_cast<Element*>(by_key_) + lane;
      for (Index key = 0, row = kPerWord * lane_words_; key < keys; ++key)
        store(to + key * row, load(from[key]));
    }
  }

 private:
  const Index step_, key_words_, lane_words_;
  float *data_, *const by_query_, *const by_key_;
};

// Dropout's hash, the same on every back end, of one uint32 or of a vector of them.
template <class T>
INLINE T mix(T x) {
  x = (x ^ (x >> 16)) * 0x21F0AAAD;
  x = (x ^ (x >> 15)) * 0x735A2D97;
  return x ^ (x >> 15);
}

}  // namespace
}  // namespace toan
