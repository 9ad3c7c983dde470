// `nearest`, forward. A task takes a block of keys, which stays in the L2 cache, past many tiles of
// rows. The only state between tasks is each row's best k, held as ranks in the output itself.
#pragma once

#include "nearest/best.h"
#include "nearest/dense_search.h"
#include "nearest/exact.h"
#include "nearest/segment.h"
#include "nearest/widen.h"

namespace toan {
namespace {

constexpr Index kFewRows = 8;  // for which encoding a key costs more than scoring it

template <bool kEuclidean>
class Searcher {
 public:
  Searcher(const Layout& in, Rank* ranks, Locks& locks, Index block_keys, Arena& arena)
      : call_(in),
        in_(in),
        ranks_(ranks),
        locks_(locks),
        keys_(arena.take<std::int32_t>(block_keys)),
        segments_(arena.take<Segment>(min(block_keys, in.ways + block_keys / kSegmentKeys + 1))),
        pairs_(arena.take<Pair>(kMostPairs)),
        scores_(arena.take(kMostPairs)),
        widened_(arena.take(widens_keys(in) ? block_keys * in.d : 0)),
        dense_(in_, ranks, locks, block_keys, arena)
#ifdef TOAN_FILTER
        ,
        filter_(in_, block_keys * 5 / 4 + 2 * kLanes, min(block_keys, kSegmentKeys), arena)
#endif
  {
  }

  void search(Index batch, Range rows, Range block) {
    const Index present = cut_into_segments(batch, block);
    if (present == 0) return;
    if (widens_keys(call_)) {
      widen_keys(call_, block, widened_);
      in_.key.data = widened_, in_.first_key = block.begin;
    }
    const bool dense = is_dense(in_);
    [[maybe_unused]] const bool filters = !dense && encode_keys(rows, block, present);
    for (Index first = rows.begin; first < rows.end; first += kTile) {
      rows_ = {first, min(rows.end, first + kTile)};
      in_.find_places(rows_, places_);
      if (dense) {
        dense_.search(rows_, places_, segments_, present);
        continue;
      }
#ifdef TOAN_FILTER
      if (filters) filter_.load_rows(rows_);
#endif
      for (Index i = 0; i < segment_count_; ++i) search_tile(segments_[i]);
    }
  }

 private:
  // A row of the tile and a key of the segment.
  struct Pair {
    std::uint16_t row, key;
  };
  static Pair pair_of(Index row, Index key) { return {std::uint16_t(row), std::uint16_t(key)}; }
  static constexpr Index kBatchPairs = 512;  // that are scored, and then offered, together
  static constexpr Index kMostPairs = kBatchPairs + kTile * kTileRows + kLanes;

  const Layout& call_;
  Layout in_;  // the same, but its keys may be the block's widened copy
  Rank* const ranks_;
  Locks& locks_;
  std::int32_t* const keys_;
  Segment* const segments_;
  Pair* const pairs_;
  float* const scores_;
  float* const widened_;
  DenseSearcher<kEuclidean> dense_;
#ifdef TOAN_FILTER
  Filter filter_;
#endif
  Index segment_count_ = 0;
  Range rows_{};              // the tile's
  Index places_[kTile] = {};  // of its rows' results
  float floors_[kTile] = {};  // each row's k-th best score when it was last read, or NaN

  // Returns how many keys are present.
  Index cut_into_segments(Index batch, Range block) {
    Index present = 0;
    segment_count_ = 0;
    const Range ways = in_.ways_of(batch, block);
    for (Index way = ways.begin; way < ways.end; ++way) {
      const Range all = in_.class_keys(batch, way), here = overlap(all, block);
      std::int32_t* keys = keys_ + present;
      Index count = 0;
      for (Index key = here.begin; key < here.end; ++key)
        if (in_.present(key)) keys[count++] = key - block.begin;
      for (Index i = 0, parts = ceil_div(count, kSegmentKeys); i < parts; ++i) {
        const Range part = parts == 1 ? Range{0, count} : part_of(count, parts, i);  // it divides
        segments_[segment_count_++] = {way, block.begin, block.begin - all.begin, keys + part.begin,
                                       part.size(), here.size() < all.size()};
      }
      present += count;
    }
    return present;
  }

  // Encodes the segments for which the filter pays, and returns whether there are any.
  bool encode_keys([[maybe_unused]] Range rows, [[maybe_unused]] Range block,
                   [[maybe_unused]] Index present) {
    bool any = false;
#ifdef TOAN_FILTER
    if (rows.size() <= kFewRows || in_.d > kMostChannels) return false;
    for (Segment* segment = segments_; segment < segments_ + segment_count_; ++segment) {
      if (segment->count < fewest_filtered(min(in_.k, kMostEstimatedK))) continue;
      if (!any) filter_.begin(rows, block.begin, keys_, present);
      segment->encoded = filter_.add_keys(block.begin, segment->keys, segment->count);
      any = true;
    }
#endif
    return any;
  }

  const float* key_at(const Segment& segment, Index key) const {
    return in_.key_at(segment.first_key + segment.keys[key]);
  }

  Rank* class_ranks(const Segment& segment) const { return ranks_ + in_.class_shift(segment.way); }

  void read_floors(const Segment& segment) {
    const Rank* ranks = class_ranks(segment);
    const Locked locked(locks_, in_.lock_of(rows_, segment.way));
    for (Index row = 0; row < rows_.size(); ++row) floors_[row] = score_of(ranks[places_[row]]);
  }

  // Takes the first `count` of `pairs_`, with their `scores_`, into the rows' best.
  void offer(const Segment& segment, Index count) {
    if (count == 0) return;
    Rank* const ranks = class_ranks(segment);
    const Index k = in_.k, first_index = segment.first_index;
    const std::int32_t* const keys = segment.keys;
    const Pair* const pairs = pairs_;
    float* const scores = scores_;
    for (Index i = 0; i < count; i += kLanes) store(scores + i, Vec(ordered(load(scores + i))));
    const Locked locked(locks_, in_.lock_of(rows_, segment.way));
    for (Index i = 0; i < count; ++i) {
      const Rank rank = rank_of(bits_of(scores + i), first_index + keys[pairs[i].key]);
      keep_best(ranks + places_[pairs[i].row], k, rank);
    }
  }

  void search_tile(const Segment& segment) {
    std::uint64_t exhaustive = first_bits(rows_.size());  // a mask of rows
#ifdef TOAN_FILTER
    if (segment.encoded.groups) exhaustive = search_filtered(segment);
#endif
    if (exhaustive) search_exhaustively(segment, exhaustive);
  }

#ifdef TOAN_FILTER
  // Returns the mask of the rows that it has not searched.
  std::uint64_t search_filtered(const Segment& segment) {
    read_floors(segment);
    Index count = 0;
    Pair* const pairs = pairs_;
    const Index groups = segment.encoded.groups, keys = segment.count;
    auto collect = [&](Index group, std::uint64_t one, std::uint64_t any) INLINED {
      for_set_bits(one, [&](Index row) INLINED {
        pairs[count++] = pair_of(row, filter_.best_member(group, row) * groups + group);
      });
      for_set_bits(any, [&](Index row) INLINED {
        for (Index key = group; key < keys; key += groups) pairs[count++] = pair_of(row, key);
      });
      if (count < kBatchPairs) return;
      score_and_offer(segment, count);
      count = 0;
    };
    const std::uint64_t left = filter_.select(segment.encoded, floors_, collect);
    score_and_offer(segment, count);
    return left;
  }

  __attribute__((noinline)) void score_and_offer(const Segment& segment, Index count) {
    const Index d = in_.d;
    const float* first_query = in_.query_at(rows_.begin);
    const float* first_key = in_.key_at(segment.first_key);
    for (Index i = count; i % kLanes != 0; ++i) pairs_[i] = pairs_[0];
    for (Index first = 0; first < count; first += kLanes) {
      const float *queries[kLanes], *keys[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) {
        const Pair pair = pairs_[first + i];
        queries[i] = first_query + pair.row * d, keys[i] = first_key + segment.keys[pair.key] * d;
      }
      store(scores_ + first, score_pairs<kEuclidean>(queries, keys, d));
    }
    offer(segment, count);
  }
#endif

  __attribute__((noinline)) void search_exhaustively(const Segment& segment, std::uint64_t mask) {
    std::uint16_t rows[kTile];
    Index row_count = 0;
    for_set_bits(mask, [&](Index row) { rows[row_count++] = row; });
    read_floors(segment);
    for (Index first = 0; first < segment.count; first += kRunKeys) {
      const Range run{first, min(segment.count, first + kRunKeys)};
      const float* keys[kRunKeys];
      for (Index i = 0; i < kRunKeys; ++i) keys[i] = key_at(segment, min(first + i, run.end - 1));
      Index count = 0;
      bool offered = false;
      for (Index i = 0; i < row_count; i += kGridRows) {
        const Index grid_rows = min(kGridRows, row_count - i);
        if (grid_rows == 1) {
          count = search_run_by_one(run, keys, rows[i], count);
        } else {
          count = i == 0 ? search_run<true>(run, keys, rows + i, grid_rows, count)
                         : search_run<false>(run, keys, rows + i, grid_rows, count);
        }
        const bool last = i + kGridRows >= row_count;
        if (count >= kBatchPairs || (last && count > 0)) {
          offer(segment, count);
          count = 0, offered = true;
        }
      }
      if (offered) read_floors(segment);
    }
  }

  // Appends the pairs that reach their row's floor to the `count` there are, and returns the total.
  // The first rows to meet a run of keys prefetch them.
  template <bool kPrefetches>
  Index search_run(Range run, const float* const* keys, const std::uint16_t* rows, Index row_count,
                   Index count) {
    const float* queries[kGridRows];
    Vec floors;
    for (Index r = 0; r < kGridRows; ++r)
      queries[r] = in_.query_at(rows_.begin + rows[min(r, row_count - 1)]);
    std::uint32_t real_lanes = 0;
    for (int i = 0; i < kLanes; ++i) {
      floors[i] = floors_[rows[min(i % kGridRows, row_count - 1)]];
      if (i % kGridRows < row_count) real_lanes |= 1u << i;
    }
    constexpr Index kPageFloats = kPageBytes / sizeof(float);
    const Index d = in_.d;
    const Index ahead = kPrefetches ? round_up(ceil_div(kPageFloats, d), kGridKeys) * d : 0;
    float scores[kRunKeys * kGridRows];
    for (Index i = 0; i < run.size(); i += kGridKeys)
      score_grid<kEuclidean>(queries, keys + i, d, ahead, scores + i * kGridRows);
    const Index size = run.size() * kGridRows;
    for (Index first = 0; first < size; first += kLanes) {
      const std::uint32_t lanes = lanes_not_below(load(scores + first), floors) & real_lanes;
      for_set_bits(lanes, [&](Index lane) INLINED {
        const Index at = first + lane;
        if (at >= size) return;
        pairs_[count] = pair_of(rows[at % kGridRows], run.begin + at / kGridRows);
        scores_[count++] = scores[at];
      });
    }
    return count;
  }

  // The same for a single row, of whose grids three quarters would be wasted.
  Index search_run_by_one(Range run, const float* const* keys, Index row, Index count) {
    const float* query = in_.query_at(rows_.begin + row);
    for (Index first = 0; first < run.size(); first += kLanes) {
      const Vec scores = score_keys<kEuclidean>(query, keys + first, in_.d);
      const std::uint64_t real_lanes = first_bits(min(kLanes, run.size() - first));
      for_set_bits(lanes_not_below(scores, splat(floors_[row])) & real_lanes, [&](Index lane) {
        pairs_[count] = pair_of(row, run.begin + first + lane);
        scores_[count++] = scores[lane];
      });
    }
    return count;
  }
};

// How many keys a task takes: whole classes where they are small enough, and equally many each.
inline Index block_size(const Layout& in, Index keys) {
  constexpr Index kBlockChannels = 384 << 10;  // their codes take half of a small L2 cache or more
  constexpr Index kWidenedChannels = 48 << 10;  // a copy that one tile of rows reads stays in L2
  const bool small = widens_keys(in) && in.batch_rows <= kTile;
  const Index channels = small ? kWidenedChannels : kBlockChannels;
  const Index most = min(max(channels / in.d, kRunKeys), 1 << 13);
  const Index class_keys = max(1, in.batch_keys / in.ways);
  if (class_keys > most) return ceil_div(class_keys, ceil_div(class_keys, most));
  const Index blocks = ceil_div(keys, most / class_keys * class_keys);
  return round_up(ceil_div(keys, blocks), class_keys);
}

template <bool kEuclidean>
void search(const Layout& in, Rank* ranks, int threads) {
  const Range batches = in.batches();
  if (batches.size() == 0) return;
  const Index keys = min(in.batch_keys, in.all_keys.size());
  const Index tiles = ceil_div(min(in.batch_rows, in.all_rows.size()), kTile);
  const Index block_keys = block_size(in, keys), blocks = ceil_div(keys, block_keys);
  // Each part of the rows encodes a block's keys again, so there are only enough to share the work.
  const Index wanted_tasks = threads == 1 ? 1 : min(8, max(1, tiles / 8)) * threads;
  const Index parts = min(tiles, ceil_div(wanted_tasks, batches.size() * blocks));
  Locks locks(8 * threads);
  parallel(
      batches.size() * blocks * parts, threads,
      [&](Arena& arena) { return Searcher<kEuclidean>(in, ranks, locks, block_keys, arena); },
      [&](Index task, Searcher<kEuclidean>& searcher) {
        const Index batch = batches.begin + task / (blocks * parts);
        const Range rows = in.rows_of(batch), owned = part_of(tiles, parts, task % parts);
        const Range keys = in.keys_of(batch);
        const Index first_key = keys.begin + task / parts % blocks * block_keys;
        const Range part{rows.begin + owned.begin * kTile, rows.begin + owned.end * kTile};
        const Range block{first_key, first_key + block_keys};
        searcher.search(batch, overlap(rows, part), overlap(keys, block));
      });
}

// Takes these keys into these rows' `ranks`, [B, P, C, n, k], which start as zeros.
void nearest_search(Search x, Array<std::int64_t> ranks, int threads) {
  Rank* best = reinterpret_cast<Rank*>(ranks.data);
  x.euclidean ? search<true>({x}, best, threads) : search<false>({x}, best, threads);
}

}  // namespace
}  // namespace toan
