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
constexpr Index kLargeK = 100;  // from here on, passes over all k are faster than the heap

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
  // Without a branch on the sign, which would be mispredicted.
  const std::uint32_t high = rank >> 32, bits = high ^ (((high >> 31) - 1) | kSignBit);
  float score;
  __builtin_memcpy(&score, &bits, sizeof score);
  return score;
}

// Puts `rank` in place of the least of a min-heap, whose nodes have four children. The least child
// is found without branches, which would be mispredicted.
INLINE void replace_least(Rank* heap, Index size, Rank rank) {
  auto lesser = [=](Index a, Index b) INLINED { return a + ((b - a) & -Index(heap[b] < heap[a])); };
  Index at = 0;
  for (Index first = 1; first < size; first = 4 * at + 1) {
    Index child = first;
    if (first + 4 <= size) {
      child = lesser(first + (heap[first + 1] < heap[first]),
                     first + 2 + (heap[first + 3] < heap[first + 2]));
    } else {
      for (Index other = first + 1; other < size; ++other) child = lesser(child, other);
    }
    if (rank <= heap[child]) break;
    heap[at] = heap[child];
    at = child;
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

// Of distinct ranks, moves the nth lowest to ranks[nth], with the greater ones after it.
inline void select_nth(Rank* ranks, Index count, Index nth) {
  Range left{0, count};
  for (std::uint64_t random = 1; left.size() > 1;) {
    random = random * 6364136223846793005 + 1442695040888963407;  // Knuth's generator
    const Index last = left.end - 1, chosen = left.begin + (random >> 24) % left.size();
    const Rank pivot = ranks[chosen];
    ranks[chosen] = ranks[last];
    Index below = left.begin;
    for (Index i = left.begin; i < last; ++i) {  // without a branch, which would be mispredicted
      const Rank rank = ranks[i];
      ranks[i] = ranks[below], ranks[below] = rank;
      below += rank < pivot;
    }
    ranks[last] = ranks[below], ranks[below] = pivot;
    if (below == nth) return;
    left = below < nth ? Range{below + 1, left.end} : Range{left.begin, below};
  }
}

// For a large k, in place of `keep_best`: takes in many ranks at once. The worst is still best[0],
// but the others are no heap. `spare` has room for k + count.
inline void keep_best_of_many(Rank* best, Index k, const Rank* ranks, Index count, Rank* spare) {
  if (count == 0) return;
  __builtin_memcpy(spare, ranks, count * sizeof(Rank));
  for (Index i = 0; i < k; ++i) {
    spare[count] = best[i];
    count += best[i] != 0;
  }
  if (count >= k) select_nth(spare, count, count - k);
  const Index kept = min(count, k);
  __builtin_memcpy(best + k - kept, spare + count - kept, kept * sizeof(Rank));
}

// A radix sort by the bits from `lowest` on. It skips the bytes that all ranks share.
inline void sort_by_bytes(Rank* best, Index k, Rank* spare, int lowest) {
  Rank differing = 0;
  for (Index i = 1; i < k; ++i) differing |= best[i] ^ best[0];
  Rank *from = best, *to = spare;
  for (int shift = lowest; shift < 64; shift += 8) {
    if ((differing >> shift & 255) == 0) continue;
    Index starts[257] = {};
    for (Index i = 0; i < k; ++i) ++starts[(~from[i] >> shift & 255) + 1];
    for (Index i = 1; i < 256; ++i) starts[i] += starts[i - 1];
    for (Index i = 0; i < k; ++i) to[starts[~from[i] >> shift & 255]++] = from[i];
    Rank* const sorted = to;
    to = from, from = sorted;
  }
  if (from != best) __builtin_memcpy(best, from, k * sizeof(Rank));
}

// `spare` has room for k ranks.
INLINE void sort_best_first(Rank* best, Index k, Rank* spare) {
  if (k >= kLargeK) {
    sort_by_bytes(best, k, spare, 32);
    for (Index i = 1; i < k; ++i)  // only equal scores need their indices sorted too
      if (best[i] > best[i - 1]) return sort_by_bytes(best, k, spare, 0);
    return;
  }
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
  auto prepare = [=](Arena& arena) { return arena.take<Rank>(k); };
  parallel(tasks, threads, prepare, [=](Index task, Rank* spare) {
    const Range owned = part_of(rows, tasks, task);
    Rank* best = reinterpret_cast<Rank*>(ranks.data);
    for (Index row = owned.begin; k > 1 && row < owned.end; ++row)
      sort_best_first(best + row * k, k, spare);
    for (Index i = owned.begin * k; i < owned.end * k; ++i) {
      const Rank rank = best[i];
      values.data[i] = rank ? score_of(rank) : -__builtin_inff();
      ranks.data[i] = rank ? index_of(rank) : -1;
    }
  });
}

}  // namespace
}  // namespace toan
