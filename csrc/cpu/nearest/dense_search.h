// The search of short classes, where every score is made and offered to its row's best.
#pragma once

#include "nearest/best.h"
#include "nearest/dense.h"
#include "nearest/segment.h"

namespace toan {
namespace {

template <bool kEuclidean>
class DenseSearcher {
 public:
  DenseSearcher(const Layout& in, Rank* ranks, Locks& locks, Index block_keys, Arena& arena)
      : in_(in),
        ranks_(ranks),
        locks_(locks),
        tile_(is_dense(in) ? in.d : 0, arena),
        scores_(arena.take(kRunKeys * kTile)),
        room_(is_dense(in) && in.k >= kLargeK ? min(in.k, block_keys) + kRunKeys : 0),
        waiting_(arena.take<Rank>(room_ * min(kTile, in.batch_rows))),
        spare_(arena.take<Rank>(room_ ? room_ + in.k : 0)) {}

  // A tile of rows, against a block's segments. Their `count` keys follow each other in one list.
  __attribute__((noinline)) void search(Range rows, const Index* places, const Segment* segment,
                                        Index count) {
    rows_ = rows, places_ = places;
    const std::int32_t* const list = segment->keys;
    const bool few = in_.batch_rows <= 2;  // too few to fill a vector's lanes
    if (!few) tile_.load_rows(in_, rows);
    for (Index first = 0; first < count; first += kRunKeys) {
      const Range run{first, min(count, first + kRunKeys)};
      const float* keys[kRunKeys];
      for (Index i = 0; i < kRunKeys; ++i)
        keys[i] = in_.key_at(segment->first_key + list[min(first + i, run.end - 1)]);
      few ? score_by_rows(keys, run.size())
          : tile_.score<kEuclidean>(keys, round_up(run.size(), kTileRows), scores_);
      for (float* key = scores_; key < scores_ + run.size() * kTile; key += kTile)
        for (float* x = key; x < key + rows.size(); x += kLanes) store(x, Vec(ordered(load(x))));

      for (Index next = run.begin; next < run.end;) {
        const Index segment_end = segment->keys + segment->count - list;
        const Index end = min(run.end, segment_end);
        const bool last = end == count || (end == segment_end && segment[1].way != segment->way);
        const Offer scores{scores_ + (next - first) * kTile, list + next, end - next,
                           segment->first_index};
        if (segment->shared) {
          const Locked locked(locks_, in_.lock_of(rows, segment->way));
          take(scores, segment->way, last);
        } else {  // for a single row, the lock would take as long as a key
          take(scores, segment->way, last);
        }
        next = end;
        if (end == segment_end) ++segment;
      }
    }
  }

 private:
  // Some keys of one class, with their `ordered` scores [count, kTile].
  struct Offer {
    const float* scores;
    const std::int32_t* keys;
    Index count, first_index;

    INLINE Rank rank(Index key, Index row) const {
      return rank_of(bits_of(scores + key * kTile + row), first_index + keys[key]);
    }
  };

  const Layout& in_;
  Rank* const ranks_;
  Locks& locks_;
  DenseTile tile_;
  float* const scores_;
  const Index room_;  // with a large k, for each row's ranks that wait for `keep_best_of_many`
  Rank *const waiting_, *const spare_;
  Index waiting_counts_[kTile] = {};
  Range rows_{};
  const Index* places_ = nullptr;

  // As DenseTile::score, but for one row at a time, with a key to a lane.
  void score_by_rows(const float* const* keys, Index count) {
    for (Index row = 0; row < rows_.size(); ++row) {
      const float* query = in_.query_at(rows_.begin + row);
      for (Index first = 0; first < count; first += kLanes) {
        const Vec scores = score_keys<kEuclidean>(query, keys + first, in_.d);
        UNROLL for (Index i = 0; i < kLanes; ++i) scores_[(first + i) * kTile + row] = scores[i];
      }
    }
  }

  // `last` says that the block has no more keys of this class.
  INLINE void take(const Offer offer, Index way, bool last) {
    Rank* const ranks = ranks_ + in_.class_shift(way);
    const Index k = in_.k, rows = rows_.size();
    const Index* const places = places_;
    if (k >= kLargeK) {
      for (Index row = 0; row < rows; ++row) take_later(offer, row, ranks + places[row], last);
    } else if (k > kSmallK) {  // one row's heap at a time, which then stays in the cache
      for (Index row = 0; row < rows; ++row)
        for (Index key = 0; key < offer.count; ++key)
          keep_best(ranks + places[row], k, offer.rank(key, row));
    } else {
      auto take_keys = [&](Index k) INLINED {
        for (Index key = 0; key < offer.count; ++key)
          for (Index row = 0; row < rows; ++row)
            keep_best(ranks + places[row], k, offer.rank(key, row));
      };
      k == 1 ? take_keys(1) : take_keys(k);  // the first compiles to one maximum
    }
  }

  void take_later(const Offer offer, Index row, Rank* best, bool last) {
    Rank* const waiting = waiting_ + row * room_;
    const Rank worst = best[0];
    Index count = waiting_counts_[row];
    for (Index key = 0; key < offer.count; ++key) {
      const Rank rank = waiting[count] = offer.rank(key, row);
      count += rank > worst;
    }
    const bool merges = last || count + kRunKeys > room_;
    if (merges) keep_best_of_many(best, in_.k, waiting, count, spare_);
    waiting_counts_[row] = merges ? 0 : count;
  }
};

}  // namespace
}  // namespace toan
