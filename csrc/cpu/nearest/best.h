// The best k matches of a row so far. A match is one integer, its Rank, which is greater for a
// higher score and, at equal scores, for a lower index. No two ranks are equal, so the best k do
// not depend on the order in which threads offer their matches.
#pragma once

#include "core/tasks.h"

namespace toan {
namespace {

using Rank = std::uint64_t;  // the score above the index; 0 is "no match yet"

constexpr std::uint32_t kSignBit = 0x80000000;
constexpr Index kSmallK = 8;  // up to here the best are kept sorted, and beyond it in a heap

// The scores as integers of the same order. NaN is the greatest, as in torch.topk.
INLINE Bits ordered(Vec scores) {
  const Vec canonical = scores != scores ? splat(__builtin_nanf("")) : scores + 0.f;  // −0 is 0
  return canonical < 0 ? ~Bits(canonical) : Bits(canonical) | kSignBit;
}

INLINE Rank rank_of(std::uint32_t ordered_score, std::uint32_t index) {
  return Rank(ordered_score) << 32 | std::uint32_t(~index);
}

INLINE Index index_of(Rank rank) { return std::uint32_t(~rank); }

// It is NaN for "no match yet", so that no score compares below it.
INLINE float score_of(Rank rank) {
  const std::uint32_t high = rank >> 32, bits = high & kSignBit ? high - kSignBit : ~high;
  float score;
  __builtin_memcpy(&score, &bits, sizeof score);
  return score;
}

// Puts `rank` in place of the least of a min-heap.
INLINE void replace_least(Rank* heap, Index size, Rank rank) {
  Index at = 0;
  for (Index child = 1; child < size; at = child, child = 2 * at + 1) {
    if (child + 1 < size && heap[child + 1] < heap[child]) ++child;
    if (rank <= heap[child]) break;
    heap[at] = heap[child];
  }
  heap[at] = rank;
}

// Keeps the best k of `best` and `rank`. The worst of them is always best[0].
INLINE void keep_best(Rank* best, Index k, Rank rank) {
  if (k > kSmallK) {
    if (rank > best[0]) replace_least(best, k, rank);
    return;
  }
  // An insertion without branches, which would be mispredicted half of the time.
  Rank rising = rank > best[0] ? rank : best[0];
  for (Index i = 1; i < k; ++i) {
    const Rank next = best[i];
    best[i - 1] = rising < next ? rising : next;
    rising = rising < next ? next : rising;
  }
  best[k - 1] = rising;
}

INLINE void sort_best_first(Rank* best, Index k) {
  if (k <= kSmallK) {
    for (Index i = 0, j = k - 1; i < j; ++i, --j) {
      const Rank worse = best[i];
      best[i] = best[j], best[j] = worse;
    }
    return;
  }
  for (Index size = k - 1; size > 0; --size) {
    const Rank least = best[0];
    replace_least(best, size, best[size]);
    best[size] = least;
  }
}

// Turns each row of ranks [rows, k] into indices, in place, and writes their scores.
void nearest_results(Array<std::int64_t> ranks, Floats values, int threads) {
  constexpr Index kTaskResults = 1 << 14;
  const Index rows = ranks.shape[0], k = ranks.shape[1];
  const Index tasks = ceil_div(rows * k, kTaskResults);
  parallel(tasks, threads, [=](Index task, int) {
    const Range owned = part_of(rows, tasks, task);
    Rank* best = reinterpret_cast<Rank*>(ranks.data);
    for (Index row = owned.begin; row < owned.end; ++row) sort_best_first(best + row * k, k);
    for (Index i = owned.begin * k; i < owned.end * k; ++i) {
      const Rank rank = best[i];
      values.data[i] = rank ? score_of(rank) : -__builtin_inff();
      ranks.data[i] = rank ? index_of(rank) : -1;
    }
  });
}

}  // namespace
}  // namespace toan
