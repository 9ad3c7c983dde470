// TOMM (Eq. 6), a tile of query positions at a time.
//
// Scores are held transposed, [key, query position]: the softmax then runs down the lanes with no
// horizontal step, the keys need neither packing nor padding, and a NaN stays in its own lane.
#pragma once

#include "gemm.h"
#include "tasks.h"

namespace toan {
namespace {

constexpr Index kQueryTile = 64;  // query positions; one register tile wide with AVX-512
constexpr Index kClassGroup = 8;  // classes that share one transposition of a query tile

// [rows, width] → [width, kQueryTile], with zeros up to the next whole vector.
void transpose(float* to, const float* from, Index rows, Index width, float factor) {
  for (Index k = 0; k < width; ++k)
    store(to + k * kQueryTile + (rows - 1) / kLanes * kLanes, Vec{});
  for (Index i = 0; i < rows; ++i)
    _Pragma("GCC unroll 8") for (Index k = 0; k < width; ++k) to[k * kQueryTile + i] = from[i * width + k] * factor;
}

// The keys under one softmax: a shot's, or with `joint` all of a class's.
struct Segment {
  Index support;  // the first one, counted over all of B
  Index keys;
  float weight;  // of its aligned map in the prototype
};

class AttentionTile {
 public:
  const Attention& in;
  const Index supports, positions, d, c, ways;

  AttentionTile(const Attention& in, Arena& arena)
      : in(in),
        supports(in.key.shape[1]),
        positions(in.key.shape[2]),
        d(in.key.shape[3]),
        c(in.value.shape[3]),
        ways(in.offsets.shape[0] - 1),
        to_base2_(__builtin_fabsf(in.scale) * 1.44269504f),
        queries_(arena.take(d * kQueryTile)),
        weights_(arena.take(longest_segment() * kQueryTile)),
        maxima_(arena.take(kQueryTile)),
        inverse_sums_(arena.take(kQueryTile)) {}

  // Takes `rows` consecutive query positions, counted over all of B and P.
  void load_queries(Index first, Index rows) {
    const Index batch_rows = in.query.shape[1] * in.query.shape[2];
    batch_ = first / batch_rows, first_ = first % batch_rows;
    rows_ = rows, lanes_ = round_up(rows, kLanes);
    query_rows_ = in.query.data + first * d;
    // Only the scale's sign goes in here: the rest follows the subtraction of the maximum, where
    // it adds no rounding error to large logits.
    transpose(queries_, query_rows_, rows, d, in.scale < 0 ? -1 : 1);
  }

  // Writes one class's prototype [rows, c] and, if `stats` is given, its softmax statistics.
  void align(Index way, float* prototype, float* stats) {
    zero(prototype, rows_ * c);
    for_segments(way, [&](Segment segment) {
      softmax(segment);
      if (stats) {
        __builtin_memcpy(stats + statistic(segment, 0), maxima_, rows_ * sizeof(float));
        __builtin_memcpy(stats + statistic(segment, 1), inverse_sums_, rows_ * sizeof(float));
      }
      gemm_deep(rows_, c, segment.keys, {weights_, 1, kQueryTile}, {values(segment), c},
                [prototype, c = c, inverse = inverse_sums_, weight = segment.weight](
                    Index i, Index j, Vec x)
                    INLINED { add_to(prototype + i * c + j, x * (inverse[i] * weight)); });
    });
  }

 protected:
  const float to_base2_;
  float *const queries_, *const weights_, *const maxima_, *const inverse_sums_;
  const float* query_rows_ = nullptr;
  Index batch_ = 0, first_ = 0, rows_ = 0, lanes_ = 0;

  Index longest_segment() const {
    Index shots = 1;
    for (Index way = 0; in.joint && way < ways; ++way)
      shots = max(shots, in.offsets.data[way + 1] - in.offsets.data[way]);
    return shots * positions;
  }

  template <class Visit>
  void for_segments(Index way, Visit visit) const {
    const Index first = batch_ * supports + in.offsets.data[way];
    const Index shots = in.offsets.data[way + 1] - in.offsets.data[way];
    for (Index shot = 0; shot < shots; shot += in.joint ? shots : 1)
      visit(in.joint ? Segment{first, shots * positions, 1}
                     : Segment{first + shot, positions, 1.f / shots});
  }

  const float* keys(Segment s) const { return in.key.data + s.support * positions * d; }
  const float* values(Segment s) const { return in.value.data + s.support * positions * c; }

  Index statistic(Segment s, Index which) const {
    return (s.support * 2 + which) * in.query.shape[1] * in.query.shape[2] + first_;
  }

 private:
  // Leaves the weights unnormalised: dividing the aligned map is cheaper.
  void softmax(Segment segment) {
    for (Index j = 0; j < lanes_; j += kLanes) store(maxima_ + j, splat(-__builtin_inff()));
    gemm(segment.keys, lanes_, d, {keys(segment), d, 1}, {queries_, kQueryTile},
         [scores = weights_, maxima = maxima_](Index i, Index j, Vec x) INLINED {
           store(scores + i * kQueryTile + j, x);
           store(maxima + j, max(load(maxima + j), x));
         });
    constexpr Index kRun = 64;  // keys summed before joining the total, which limits rounding
    const float to_base2 = to_base2_;
    Vec totals[kQueryTile / kLanes] = {};
    for (Index first = 0; first < segment.keys; first += kRun) {
      const Index run = min(kRun, segment.keys - first);
      for (Index j = 0; j < lanes_; j += kLanes) {
        const Vec maximum = load(maxima_ + j);
        float* column = weights_ + first * kQueryTile + j;
        Vec sum = {};
        for (Index i = 0; i < run; ++i, column += kQueryTile) {
          const Vec weight = exp2((load(column) - maximum) * to_base2);
          store(column, weight);
          sum += weight;
        }
        totals[j / kLanes] += sum;
      }
    }
    for (Index j = 0; j < lanes_; j += kLanes) store(inverse_sums_ + j, 1 / totals[j / kLanes]);
  }
};

// A tile holds whole rows of the softmax, so its backward pass needs no saved aligned map.
class AttentionGradientTile : public AttentionTile {
 public:
  float* const grad;  // [rows, c], filled by the caller

  AttentionGradientTile(const Attention& in, Arena& arena)
      : AttentionTile(in, arena),
        grad(arena.take(kQueryTile * c)),
        transposed_grad_(arena.take(c * kQueryTile)),
        dscores_(arena.take(longest_segment() * kQueryTile)),
        expected_(arena.take(kQueryTile)) {}

  // Adds one class's share to this tile's dquery [rows, d], and to all of dkey and dvalue.
  void backward(Index way, const float* stats, float* dquery, float* dkey, float* dvalue) {
    for_segments(way, [&](Segment segment) {
      if (segment.support == batch_ * supports + in.offsets.data[way]) {
        for (Index i = 0; i < rows_ * c; i += kLanes)
          store(grad + i, load(grad + i) * segment.weight);
        transpose(transposed_grad_, grad, rows_, c, 1);
      }
      score_gradients(segment, stats);
      const Index first = segment.support * positions;
      gemm(segment.keys, c, rows_, {weights_, kQueryTile, 1}, {grad, c},
           Add{dvalue + first * c, c});
      gemm(segment.keys, d, rows_, {dscores_, kQueryTile, 1}, {query_rows_, d},
           Add{dkey + first * d, d});
      gemm_deep(rows_, d, segment.keys, {dscores_, 1, kQueryTile}, {keys(segment), d},
                Add{dquery, d});
    });
  }

 private:
  float *const transposed_grad_, *const dscores_, *const expected_;

  // Makes the weights again, and dscores = scale · weights ⊙ (dweights − Σ weights ⊙ dweights).
  void score_gradients(Segment segment, const float* stats) {
    zero(maxima_, lanes_), zero(inverse_sums_, lanes_), zero(expected_, lanes_);
    __builtin_memcpy(maxima_, stats + statistic(segment, 0), rows_ * sizeof(float));
    __builtin_memcpy(inverse_sums_, stats + statistic(segment, 1), rows_ * sizeof(float));
    float *const weights = weights_, *const dscores = dscores_, *const expected = expected_;
    gemm(segment.keys, lanes_, d, {keys(segment), d, 1}, {queries_, kQueryTile},
         [weights, maxima = maxima_, inverse = inverse_sums_, to_base2 = to_base2_](
             Index i, Index j, Vec x) INLINED {
           store(weights + i * kQueryTile + j,
                 exp2((x - load(maxima + j)) * to_base2) * load(inverse + j));
         });
    gemm(segment.keys, lanes_, c, {values(segment), c, 1}, {transposed_grad_, kQueryTile},
         [=](Index i, Index j, Vec x) INLINED {
           store(dscores + i * kQueryTile + j, x);
           add_to(expected + j, x * load(weights + i * kQueryTile + j));
         });
    const float scale = in.scale;
    const Index lanes = lanes_;
    for (Index at = 0; at < segment.keys * kQueryTile; at += kQueryTile)
      for (Index j = 0; j < lanes; j += kLanes)
        store(dscores + at + j,
              (load(dscores + at + j) - load(expected + j)) * load(weights + at + j) * scale);
  }
};

// All queries' positions form one row axis, so only each batch's last tile is ragged.
struct QueryTiles {
  Index area, batch_rows, per_batch, ways, c;

  explicit QueryTiles(const Attention& in)
      : area(in.query.shape[2]),
        batch_rows(in.query.shape[1] * area),
        per_batch(ceil_div(batch_rows, kQueryTile)),
        ways(in.offsets.shape[0] - 1),
        c(in.value.shape[3]) {}

  Range rows(Index batch, Index tile) const {
    return {batch * batch_rows + tile * kQueryTile,
            batch * batch_rows + min(batch_rows, (tile + 1) * kQueryTile)};
  }

  // Calls visit(offset in the tile, offset in [B·P, C, hw, c], floats) for each query's rows.
  template <class Visit>
  void for_runs(Range rows, Index way, Visit visit) const {
    for (Index row = rows.begin, run; row < rows.end; row += run) {
      run = min(rows.end - row, area - row % area);
      visit((row - rows.begin) * c, ((row / area * ways + way) * area + row % area) * c, run * c);
    }
  }
};

void attention_forward(Attention in, Floats out, Floats stats, int threads) {
  const QueryTiles tiles(in);
  const Index groups = ceil_div(tiles.ways, kClassGroup);
  struct Scratch {
    AttentionTile tile;
    float* prototype;
  };
  parallel(
      in.query.shape[0] * groups * tiles.per_batch, threads,
      [&](Arena& arena) { return Scratch{{in, arena}, arena.take(kQueryTile * tiles.c)}; },
      [&](Index task, Scratch& scratch) {
        const Index slab = task / tiles.per_batch;
        const Range rows = tiles.rows(slab / groups, task % tiles.per_batch);
        const Range ways = part_of(tiles.ways, groups, slab % groups);
        scratch.tile.load_queries(rows.begin, rows.size());
        for (Index way = ways.begin; way < ways.end; ++way) {
          scratch.tile.align(way, scratch.prototype, stats.data);
          tiles.for_runs(rows, way, [&](Index from, Index to, Index floats) {
            copy(out.data + to, scratch.prototype + from, floats);
          });
        }
      });
}

// dkey is [parts, B, S, n, d], and dvalue likewise.
void attention_backward(Attention in, Floats grad, Floats stats, Floats dquery, Floats dkey,
                        Floats dvalue, int threads) {
  const QueryTiles tiles(in);
  const Index batches = in.query.shape[0], parts = dkey.shape[0];
  parallel(
      parts * batches, threads, [&](Arena& arena) { return AttentionGradientTile(in, arena); },
      [&](Index task, AttentionGradientTile& tile) {
        const Index part = task / batches;
        const Index keys_before = part * batches * tile.supports * tile.positions;
        const Range owned = part_of(tiles.per_batch, parts, part);
        for (Index i = owned.begin; i < owned.end; ++i) {
          const Range rows = tiles.rows(task % batches, i);
          tile.load_queries(rows.begin, rows.size());
          zero(dquery.data + rows.begin * tile.d, rows.size() * tile.d);
          for (Index way = 0; way < tiles.ways; ++way) {
            tiles.for_runs(rows, way, [&](Index to, Index from, Index floats) {
              copy(tile.grad + to, grad.data + from, floats);
            });
            tile.backward(way, stats.data, dquery.data + rows.begin * tile.d,
                          dkey.data + keys_before * tile.d, dvalue.data + keys_before * tile.c);
          }
        }
      });
}

}  // namespace
}  // namespace toan
