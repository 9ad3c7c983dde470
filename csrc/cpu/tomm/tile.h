// The attention of a tile of query positions. All queries' positions form one row axis, so a tile
// may span several queries, and only each batch's last one is ragged.
#pragma once

#include "tomm/scores.h"
#include "tomm/supports.h"

namespace toan {
namespace {

constexpr Index kClassGroup = 8;  // classes that share one packing of their queries
constexpr Index kMostScores = 1 << 19;  // that a tile holds, unless a single chunk has more

// Each softmax's maximum and 1 / sum, [B, S, 2, P·n], at its first shot; or with `keep` all
// weights, [B, S, m, P·n]. `data` may be null.
struct Statistics {
  float* data;
  bool known;  // to be read, not written
};

class Tile {
 public:
  const Supports& supports;
  const Index d, c, area, batch_rows;
  Range rows{};         // counted over all of B and P
  Index* const places;  // of each row in [B, P, C, n], for the first class

  // `capacity` is a multiple of kBlock. A tile that `holds` a class keeps all its chunks' weights.
  Tile(const Supports& supports, Index capacity, Arena& arena, bool holds = false)
      : supports(supports),
        d(supports.d),
        c(supports.c),
        area(supports.in.query.shape[2]),
        batch_rows(supports.in.query.shape[1] * area),
        places(arena.take<Index>(capacity)),
        in_(supports.in),
        // |scale| · log₂e, but never 0, which would make NaN of a masked key's −∞.
        to_base2_(__builtin_fmaxf(__builtin_fabsf(in_.scale) * 1.44269504f, 0x1p-100f)),
        transposed_queries_(Panels::take(arena, words(d), capacity)),
        prototype_(Panels::take(arena, capacity, c)),
        holds_(holds),
        weights_(supports.longest, holds ? supports.most_keys(true) : supports.longest, capacity,
                 arena) {}

  void load_queries(Range range) {
    rows = range, batch_ = rows.begin / batch_rows;
    lanes_ = round_up(rows.size(), max(kLanes, kPad));
    for (Index i = 0, query = rows.begin / area, at = rows.begin % area; i < rows.size(); ++i) {
      places[i] = query * supports.ways * area + at;
      if (++at == area) {
        at = 0;
        ++query;
      }
    }
    // Only the scale's sign goes in here: the rest follows the subtraction of the maximum, where
    // it adds no rounding error to large logits.
    pack_transposed(
        transposed_queries_, rows.size(), d, [&](Index i) { return query(i); },
        in_.scale < 0 ? kSigns : 0);
  }

  // Calls finish(row, channel, vector) on one class's prototype.
  template <class Finish>
  void align(Index way, Statistics stats, Finish finish) {
    supports.for_chunks(batch_, way, [&](Chunk chunk) {
      const Scores scores = weights_of(chunk);
      const bool weighed = stats.known && recall(chunk, stats.data);
      if (!weighed) score(chunk);
      for (Index lane = 0; lane < lanes_; lane += kLanes) {
        if (!weighed) softmax(chunk, lane, in_.keep ? Statistics{} : stats);
        drop(scores, chunk, lane);
        scores.round_by_query(lane, chunk.keys);
      }
      if (in_.keep && !weighed)
        for_kept(chunk, stats.data, [&](float* kept, float* own) { copy(kept, own, rows.size()); });
      const Left weights = scores.by_query();
      const Panels values = supports.values.right(chunk);
      const Index count = rows.size(), depth = words(chunk.keys);
      if (chunk.last)
        multiply(count, c, depth, weights, values, prototype_, !chunk.first, finish);
      else
        multiply(count, c, depth, weights, values, prototype_, !chunk.first);
    });
  }

 protected:
  const Attention<Element>& in_;
  const float to_base2_;
  const Panels transposed_queries_, prototype_;
  const bool holds_;
  const Scores weights_;
  Index batch_ = 0, lanes_ = 0;

  const Element* query(Index i) const { return in_.query.data + (rows.begin + i) * d; }

  Scores weights_of(Chunk chunk) const { return weights_.from(holds_ ? chunk.before : 0); }

  // Calls visit(in the statistics, in the tile) on each key's weights.
  template <class Visit>
  void for_kept(Chunk chunk, float* stats, Visit visit) const {
    float* first = stats + (chunk.support * supports.positions - batch_) * batch_rows + rows.begin;
    const Strip own = weights_of(chunk).strip(0, chunk.keys);
    for (Index key = 0; key < chunk.keys; ++key) visit(first + key * batch_rows, own[key]);
  }

  // Takes the weights from the statistics, if they were kept.
  bool recall(Chunk chunk, float* stats) const {
    if (!in_.keep) return false;
    for_kept(chunk, stats, [&](float* kept, float* own) {
      copy(own, kept, rows.size());
      for (Index lane = rows.size(); lane < lanes_; ++lane) own[lane] = 0;
    });
    return true;
  }

  // Sets `scores` to left × right, and those of masked keys to `masked`.
  void multiply_keys(const Scores& scores, Chunk chunk, Left left, Panels right, Index depth,
                     float masked) const {
    multiply(chunk.keys, lanes_, words(depth), left, right, scores.sums(), false);
    if (!in_.key_mask.data) return;
    for (Index key = 0; key < chunk.keys; ++key)
      if (supports.masked(chunk, key))
        for (Index lane = 0; lane < lanes_; lane += kLanes)
          store(scores.sums().at(key, lane), splat(masked));
  }

  void score(Chunk chunk) const {
    multiply_keys(weights_of(chunk), chunk, supports.keys.left(chunk), transposed_queries_, d,
                  -__builtin_inff());
  }

  // Turns a strip of scores into weights, which include the mean over shots.
  void softmax(Chunk chunk, Index lane, Statistics stats) const {
    const float to_base2 = to_base2_;
    const Index count = min(kLanes, rows.size() - lane);
    Index at = chunk.support * 2 * batch_rows + rows.begin - batch_ * batch_rows + lane;
    for (Index first = 0; first < chunk.keys; first += chunk.segment, at += 2 * batch_rows) {
      const Strip strip = weights_of(chunk).strip(lane, chunk.keys).part(first, chunk.segment);
      if (stats.known) {
        const Vec top = load_first(stats.data + at, count);
        const Vec factor = load_first(stats.data + at + batch_rows, count) * chunk.weight;
        strip.apply([=](Index, Vec x) INLINED { return exp2(x - top, to_base2) * factor; });
        continue;
      }
      // A finite maximum gives weights of 0 where every key is masked.
      const Vec top = strip.fold(
          splat(-__FLT_MAX__), [=](Index key) INLINED { return load(strip[key]); },
          [](Vec a, Vec b) INLINED { return max(a, b); });
      const Vec sum = strip.sum([=](Index key) INLINED {
        const Vec weight = exp2(load(strip[key]) - top, to_base2);
        store(strip[key], weight);
        return weight;
      });
      const Vec inverse = sum == 0 ? Vec{} : 1 / sum, factor = inverse * chunk.weight;
      strip.apply([=](Index, Vec x) INLINED { return x * factor; });
      if (stats.data) {
        store_first(stats.data + at, top, count);
        store_first(stats.data + at + batch_rows, inverse, count);
      }
    }
  }

  void drop(const Scores& scores, Chunk chunk, Index lane) const {
    if (in_.dropout_p == 0) return;
    Bits row;
    for (int i = 0; i < kLanes; ++i) row[i] = rows.begin - batch_ * batch_rows + lane + i;
    row = mix(row ^ std::uint32_t(in_.seed.data[0]));
    const std::uint32_t first = chunk.support * supports.positions, seed = in_.seed.data[1];
    const std::int32_t lowest = __builtin_nearbyint(in_.dropout_p * 0x1p24);
    const float gain = 1 / (1 - in_.dropout_p);
    scores.strip(lane, chunk.keys).apply([=](Index key, Vec x) INLINED {
      const std::uint32_t column = mix((first + std::uint32_t(key)) ^ seed);
      return Mask(mix(row ^ column) >> 8) >= lowest ? x * gain : Vec{};
    });
  }
};

// How many rows a tile takes. Supports too large for the L2 cache are read once for each tile, so
// tiles then grow, as long as that leaves each thread a few and their scores a few megabytes.
inline Index tile_capacity(const Supports& s, int threads) {
  constexpr Index kCacheBytes = 1 << 20, kMostRows = 256;
  if (s.per_batch * s.positions * (s.d + s.c) * Index(sizeof(Element)) < kCacheBytes) return kBlock;
  const Index share = s.batches * s.in.query.shape[1] * s.in.query.shape[2] / (4 * threads);
  const Index rows = min(min(kMostRows, share), kMostScores / max(1, s.longest));
  return max(kBlock, rows / kBlock * kBlock);
}

// Calls visit(tile, way, scratch) for each tile and class, with a vector of scratch for each row.
template <class Visit>
void for_tiles(const Attention<Element>& in, int threads, Visit visit) {
  const Supports supports(in, all_classes(in), kForward, threads);
  const Index capacity = tile_capacity(supports, threads);
  const Index batch_rows = in.query.shape[1] * in.query.shape[2];
  const Index tiles = ceil_div(batch_rows, capacity), groups = ceil_div(supports.ways, kClassGroup);
  struct Scratch {
    Tile tile;
    float* vectors;
  };
  parallel(
      supports.batches * groups * tiles, threads,
      [&](Arena& arena) {
        return Scratch{{supports, capacity, arena}, arena.take(capacity * kLanes)};
      },
      [&](Index task, Scratch& scratch) {
        [[maybe_unused]] const TileShapes shapes{};
        const Index slab = task / tiles, base = slab / groups * batch_rows;
        const Index first = task % tiles * capacity;
        scratch.tile.load_queries({base + first, base + min(batch_rows, first + capacity)});
        const Range ways = part_of(supports.ways, groups, slab % groups);
        for (Index way = ways.begin; way < ways.end; ++way)
          visit(scratch.tile, way, scratch.vectors);
      });
}

}  // namespace
}  // namespace toan
