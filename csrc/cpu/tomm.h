// TOMM (Eq. 6). The prototypes and their gradient are [B, P, C, n, c].
#pragma once

#include "tomm/gradient.h"

namespace toan {
namespace {

void tomm_forward(Attention<Element> in, Floats stats, Elements out, int threads) {
  for_tiles(in, threads, [&](Tile& tile, Index way, float*) {
    Element* first = out.data + way * tile.area * tile.c;
    tile.align(way, {stats.data, false},
               [first, places = tile.places, c = tile.c](Index i, Index j, Vec x) INLINED {
                 Element* at = first + places[i] * c + j;
                 if (starts_line(j))
                   __builtin_prefetch(at + (c <= kPanel ? 2 * kTileRows * c : kPanel), 0, 2);
                 store(at, x);
               });
  });
}

void tomm_backward(Attention<Element> in, Floats stats, Elements grad,
                   AttentionGradients<Element> to, int threads) {
  for_gradient_tiles(
      in, to, false, threads, [](Index, Arena&) { return nullptr; },
      [&](GradientTile& tile, auto) {
        const Range classes = tile.supports.classes;
        for (Index way = classes.begin; way < classes.end; ++way)
          tile.backward(way, stats.data, false, [&](Index i) {
            return grad.data + (tile.places[i] + way * tile.area) * tile.c;
          });
      });
}

}  // namespace
}  // namespace toan
