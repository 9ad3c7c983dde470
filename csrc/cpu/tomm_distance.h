// The squared distance of each position of TOMM's prototypes from a target [B, P, n, c]. A
// prototype exists one tile at a time. The squares and their gradient are [B, P, C, n].
//
// The backward pass needs each prototype − target. It makes them again, unless the forward pass
// kept them in `differences`, [B, P, C, n, c].
#pragma once

#include "tomm/gradient.h"

namespace toan {
namespace {

// Calls visit(row, channel, vector) on one class's prototype − target.
template <class Visit>
void for_differences(Tile& tile, Index way, Statistics stats, Elements target, Visit visit) {
  const Index c = tile.c;
  const Element* targets = target.data + tile.rows.begin * c;
  tile.align(way, stats, [=](Index i, Index j, Vec x) INLINED {
    visit(i, j, x - load(targets + i * c + j));
  });
}

// The same for differences that the forward pass kept.
template <class Visit>
void for_kept_differences(const Tile& tile, Index way, Elements differences, Visit visit) {
  const Index c = tile.c;
  for (Index i = 0; i < tile.rows.size(); ++i) {
    const Element* row = differences.data + (tile.places[i] + way * tile.area) * c;
    for (Index j = 0; j < c; j += kLanes) visit(i, j, load(row + j));
  }
}

// Calls source(visit) and, if they are wanted, writes the squares of what it visits. `sums` has
// room for a vector a row.
template <class Source, class Visit>
void measure(const Tile& tile, Index way, float* sums, Floats squares, Source source, Visit visit) {
  if (!squares.data) return source(visit);
  zero(sums, tile.rows.size() * kLanes);
  source([=](Index i, Index j, Vec difference) INLINED {
    add_to(sums + i * kLanes, difference * difference);
    visit(i, j, difference);
  });
  for (Index i = 0; i < tile.rows.size(); ++i)
    squares.data[tile.places[i] + way * tile.area] = sum_of_lanes(load(sums + i * kLanes));
}

void tomm_distance_forward(Attention<Element> in, Floats stats, Elements target, Floats squares,
                           Elements differences, int threads) {
  for_tiles(in, threads, [&](Tile& tile, Index way, float* sums) {
    auto source = [&](auto visit) {
      for_differences(tile, way, {stats.data, false}, target, visit);
    };
    if (!differences.data)
      return measure(tile, way, sums, squares, source, [](Index, Index, Vec) {});
    Element* first = differences.data + way * tile.area * tile.c;
    measure(tile, way, sums, squares, source,
            [first, places = tile.places, c = tile.c](Index i, Index j, Vec x) INLINED {
              store(first + places[i] * c + j, x);
            });
  });
}

// `squares` may be absent: only the gradient of the positions' weights needs them again.
void tomm_distance_backward(Attention<Element> in, Floats stats, Elements target, Floats grad,
                            AttentionGradients<Element> to, Elements dtarget, Floats squares,
                            Elements differences, int threads) {
  const bool aligns = !differences.data;
  const Index c = in.value.shape[3];
  const Index row = c + kLine * kPerWord;  // an extra cache line spreads rows over the cache's sets
  struct Scratch {
    float *sums, *factors;
    Element* dprototype;
    Panels dtargets;
  };
  for_gradient_tiles(
      in, to, aligns, threads,
      [&](Index capacity, Arena& arena) {
        return Scratch{arena.take(capacity * kLanes), arena.take(capacity),
                       arena.take<Element>(capacity * row), Panels::take(arena, capacity, c)};
      },
      [&](GradientTile& tile, const Scratch own) {
        zero(own.dtargets.data, ceil_div(c, kPanel) * own.dtargets.panel);
        const Range classes = tile.supports.classes;
        for (Index way = classes.begin; way < classes.end; ++way) {
          for (Index i = 0; i < tile.rows.size(); ++i)
            own.factors[i] = 2 * grad.data[tile.places[i] + way * tile.area];
          auto source = [&](auto visit) {
            if (aligns) return for_differences(tile, way, {stats.data, true}, target, visit);
            for_kept_differences(tile, way, differences, visit);
          };
          measure(tile, way, own.sums, squares, source,
                  [own, row](Index i, Index j, Vec difference) INLINED {
                    const Vec gradient = difference * own.factors[i];
                    store(own.dprototype + i * row + j, gradient);
                    add_to(own.dtargets.at(i, j), -gradient);
                  });
          tile.backward(way, stats.data, aligns, [&](Index i) { return own.dprototype + i * row; });
        }
        tile.write(own.dtargets, dtarget);
      });
}

}  // namespace
}  // namespace toan
