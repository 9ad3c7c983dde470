// The squared distance of each position of TOMM's prototypes from a target [B, P, n, c]. A
// prototype exists one tile at a time. The squares and their gradient are [B, P, C, n].
#pragma once

#include "tomm/gradient.h"

namespace toan {
namespace {

// Calls visit(row, channel, vector) on one class's prototype − target, and writes the squares if
// they are wanted. `sums` has room for a vector a row.
template <class Visit>
void measure(Tile& tile, Index way, Statistics stats, Elements target, float* sums, Floats squares,
             Visit visit) {
  const Index c = tile.c;
  const Element* targets = target.data + tile.rows.begin * c;
  if (!squares.data)
    return tile.align(way, stats, [=](Index i, Index j, Vec x) INLINED {
      visit(i, j, x - load(targets + i * c + j));
    });
  zero(sums, tile.rows.size() * kLanes);
  tile.align(way, stats, [=](Index i, Index j, Vec x) INLINED {
    const Vec difference = x - load(targets + i * c + j);
    add_to(sums + i * kLanes, difference * difference);
    visit(i, j, difference);
  });
  for (Index i = 0; i < tile.rows.size(); ++i)
    squares.data[tile.places[i] + way * tile.area] = sum_of_lanes(load(sums + i * kLanes));
}

void tomm_distance_forward(Attention<Element> in, Floats stats, Elements target, Floats squares,
                           int threads) {
  for_tiles(in, threads, [&](Tile& tile, Index way, float* sums) {
    measure(tile, way, {stats.data, false}, target, sums, squares, [](Index, Index, Vec) {});
  });
}

// Only the gradient of the positions' weights needs the squares again.
void tomm_distance_backward(Attention<Element> in, Floats stats, Elements target, Floats grad,
                            AttentionGradients<Element> to, Elements dtarget, Floats squares,
                            int threads) {
  const Index c = in.value.shape[3];
  const Index row = c + kLine * kPerWord;  // the odd cache line, as in the scores
  struct Scratch {
    float *sums, *factors;
    Element* dprototype;
    Panels dtargets;
  };
  for_gradient_tiles(
      in, to, true, threads,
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
          measure(tile, way, {stats.data, true}, target, own.sums, squares,
                  [own, row](Index i, Index j, Vec difference) INLINED {
                    const Vec gradient = difference * own.factors[i];
                    store(own.dprototype + i * row + j, gradient);
                    add_to(own.dtargets.at(i, j), -gradient);
                  });
          tile.backward(way, stats.data, true, [&](Index i) { return own.dprototype + i * row; });
        }
        tile.write(own.dtargets, dtarget);
      });
}

}  // namespace
}  // namespace toan
