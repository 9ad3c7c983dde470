// The backward pass of a tile. A tile holds whole rows of each softmax, so it can take their mean
// gradient from the weights, and doesn't need the forward pass's output.
#pragma once

#include "tomm/tile.h"

namespace toan {
namespace {

struct SupportGradients {
  PartialSums keys, values;
};

class GradientTile : public Tile {
 public:
  GradientTile(const Supports& supports, const SupportGradients& sums, Index capacity, bool aligns,
               Arena& arena)
      : Tile(supports, capacity, arena,
             aligns && supports.in.dropout_p == 0 &&
                 supports.most_keys(true) * capacity <= kMostScores),
        sums_(sums),
        queries_(Panels::take(arena, words(capacity), d)),
        dqueries_(Panels::take(arena, capacity, d)),
        grad_(Panels::take(arena, words(capacity), c)),
        transposed_grad_(Panels::take(arena, words(c), capacity)),
        dscores_(supports.longest, supports.longest, capacity, arena) {}

  // The `first` tile of a part sets that part's sums, and the others add to them.
  void begin(Range range, Index part, bool first) {
    load_queries(range);
    pack(queries_, rows.size(), d, [&](Index i) { return query(i); });
    part_ = part, first_ = first;
  }

  // Takes the gradient of one class's prototype, whose rows are grad(i). Classes come in order.
  // If `align` has just run on this class, its weights are used where they are still whole.
  template <class Grad>
  void backward(Index way, float* stats, bool aligned, Grad grad) {
    const Index count = rows.size();
    pack(grad_, count, c, grad);  // first, as it reads memory in order
    pack_transposed(transposed_grad_, count, c, grad);
    supports.for_chunks(batch_, way, [&](Chunk chunk) {
      const Scores weights = weights_of(chunk);
      const bool whole = holds_ || (chunk.first && chunk.last && in_.dropout_p == 0);
      const bool weighed = (aligned && whole) || recall(chunk, stats);
      if (!weighed) score(chunk);
      multiply_keys(dscores_, chunk, supports.values.left(chunk), transposed_grad_, c, 0);
      for (Index lane = 0; lane < lanes_; lane += kLanes) {
        if (!weighed) softmax(chunk, lane, {stats, true});
        drop(dscores_, chunk, lane);
        softmax_backward(chunk, lane);
        drop(weights, chunk, lane);
        weights.round_by_key(lane, chunk.keys);
        dscores_.round_by_key(lane, chunk.keys);
        dscores_.round_by_query(lane, chunk.keys);
      }
      multiply(chunk.keys, c, words(count), weights.by_key(), grad_, sums_.values.of(part_, chunk),
               !first_);
      multiply(chunk.keys, d, words(count), dscores_.by_key(), queries_,
               sums_.keys.of(part_, chunk), !first_);
      multiply(count, d, words(chunk.keys), dscores_.by_query(), supports.keys.right(chunk),
               dqueries_, way > supports.classes.begin || !chunk.first);
    });
  }

  void write(Elements dquery) const { write(dqueries_, dquery); }

  // Writes [rows, channels] to its place in [B, P, n, channels], or adds it to earlier classes'.
  void write(Panels sums, Elements to) const {
    const Index width = to.shape[3];
    const bool add = supports.classes.begin > 0;
    for (Index i = 0; i < rows.size(); ++i)
      for (Index j = 0; j < width; j += kLanes) {
        Element* at = to.data + (rows.begin + i) * width + j;
        store(at, add ? load(at) + load(sums.at(i, j)) : load(sums.at(i, j)));
      }
  }

 private:
  const SupportGradients& sums_;
  const Panels queries_, dqueries_, grad_, transposed_grad_;
  const Scores dscores_;
  Index part_ = 0;
  bool first_ = false;

  // dscores = scale · weights ⊙ (dweights − their mean under the weights), in place of dweights.
  void softmax_backward(Chunk chunk, Index lane) const {
    const float scale = in_.scale;
    for (Index first = 0; first < chunk.keys; first += chunk.segment) {
      const Strip weights = weights_of(chunk).strip(lane, chunk.keys).part(first, chunk.segment);
      const Strip grads = dscores_.strip(lane, chunk.keys).part(first, chunk.segment);
      const Vec mean = weights.sum([=](Index key) INLINED {
        return load(weights[key]) * load(grads[key]);
      }) / chunk.weight;
      grads.apply([=](Index key, Vec x)
                      INLINED { return (x - mean) * load(weights[key]) * scale; });
    }
  }
};

// Calls visit(tile, scratch) on each tile, to run `backward` on the classes of tile.supports, and
// writes the gradients. A thread's scratch is prepare(capacity, arena).
template <class Prepare, class Visit>
void for_gradient_tiles(const Supports& supports, const AttentionGradients<Element>& to,
                        bool aligns, int threads, Prepare prepare, Visit visit) {
  constexpr Index kUnit = 32;  // rows; parts are cut between these
  const Index capacity = tile_capacity(supports, threads);
  const Index batch_rows = to.query.shape[1] * to.query.shape[2];
  const Index units = ceil_div(batch_rows, kUnit);
  const Index parts = min(ceil_div(batch_rows, kBlock), ceil_div(threads, supports.batches));
  const SupportGradients sums{{supports, to.key, parts}, {supports, to.value, parts}};
  struct Scratch {
    GradientTile tile;
    decltype(prepare(0, *static_cast<Arena*>(nullptr))) own;
  };
  parallel(
      supports.batches * parts, threads,
      [&](Arena& arena) {
        return Scratch{{supports, sums, capacity, aligns, arena}, prepare(capacity, arena)};
      },
      [&](Index task, Scratch& scratch) {
        [[maybe_unused]] const TileShapes shapes{};
        const Index part = task % parts, base = task / parts * batch_rows;
        const Range owned = part_of(units, parts, part);
        const Index begin = base + owned.begin * kUnit;
        const Index end = base + min(batch_rows, owned.end * kUnit);
        for (Index first = begin; first < end; first += capacity) {
          scratch.tile.begin({first, min(end, first + capacity)}, part, first == begin);
          visit(scratch.tile, scratch.own);
          scratch.tile.write(to.query);
        }
      });
  supports.for_all_chunks(threads,
                          [&](Chunk chunk) { sums.keys.write(chunk), sums.values.write(chunk); });
}

// Does that for all classes. Large supports take a few classes a turn, since their packed copies
// and each thread's sums are several times their size. A turn packs the queries again, which a few
// hundred keys pay for. bfloat16 takes all classes in one turn: adding to the queries' gradient in
// several would round it each time.
template <class Prepare, class Visit>
void for_gradient_tiles(const Attention<Element>& in, const AttentionGradients<Element>& to,
                        bool aligns, int threads, Prepare prepare, Visit visit) {
  constexpr Index kTurnFloats = 1 << 17, kTurnKeys = 384;
  const Index ways = all_classes(in).end, keys = in.key.shape[1] * in.key.shape[2];
  const Index floats = in.key.shape[0] * keys * (in.key.shape[3] + in.value.shape[3]);
  const Index most = min(ways, min(floats / kTurnFloats, keys / kTurnKeys));
  const Index turns = kBfloat16 ? 1 : max(1, most);
  for (Index turn = 0; turn < turns; ++turn) {
    const Supports supports(in, part_of(ways, turns, turn), kBackward, threads, aligns);
    for_gradient_tiles(supports, to, aligns, threads, prepare, visit);
  }
}

}  // namespace
}  // namespace toan
