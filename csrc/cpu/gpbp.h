// GPBP, alone or after TOMM, and with or without the Winograd conv of Z.
#pragma once

#include "conv/conv.h"
#include "gpbp/relation.h"
#include "tomm/tile.h"

namespace toan {
namespace {

// Makes a patch's prototypes first, in cache.
class AlignedRelation : public Relation {
 public:
  AlignedRelation(const Supports& supports, const Bilinear& in, Capacity capacity, Arena& arena)
      : Relation({}, in, supports.ways, capacity, arena), tile_(supports, kBlock, arena) {}

  void begin(Patch patch) {
    Relation::begin(patch);
    const Index rows = patch.positions.size(), vectors = ceil_div(rows, kLanes);
    const Index tiles = ceil_div(rows, kBlock);
    for (Index tile = 0; tile < tiles; ++tile) {
      const Range part = part_of(vectors, tiles, tile);
      const Index first = part.begin * kLanes, count = min(rows, part.end * kLanes) - first;
      for (Index map = patch.maps.begin; map < patch.maps.end; ++map) {
        const Index row = map / ways_ * area_ + patch.positions.begin + first;
        if (opens_query(map)) tile_.load_queries({row, row + count});
        tile_.align(map % ways_, {}, Store{aligned(map) + first * c_, c_});
      }
    }
  }

 private:
  Tile tile_;
};

// Tiles a step. More of them share each pass over the conv's weights (16 MB at M = 1024),
// until the step's own planes crowd those out of the L3 cache.
constexpr Index kForwardTiles = 160, kBackwardTiles = 125;

// Positions of a patch without a conv, which needs no halo. Few rows of Z are best written at once.
constexpr Index kForwardPositions = 32, kBackwardPositions = 48;

// Where a block of a patch of one map lies in Z, or in its gradient.
Plane plane_of(float* z, Maps shape, Patch patch, Index map, Index block) {
  return StoredMaps{shape, z, nullptr, patch.positions.begin}.read(map, block);
}

// `out` is [Q, C, ·, ·, O], or Z with no conv weights; make(capacity, arena) gives a Relation.
template <class Make>
void relate(const Bilinear& in, const Conv& conv, Floats out, int threads, Make make) {
  const Index ways = out.shape[1];
  const Maps z = relation_shape(in, ways);
  if (conv.weights.data) {
    const Index budget = z.blocks() > 1 ? kForwardTiles : kForwardTiles / 2;
    const Tiling tiling(z, conv, out.shape[4], budget, ways);
    const Capacity capacity{tiling.maps, tiling.most_positions()};
    return convolve(tiling, conv, out.data, threads,
                    [&](Arena& arena) { return make(capacity, arena); });
  }
  const Index area = z.height * z.width, spans = ceil_div(area, kForwardPositions);
  const Index maps = min(ways, kClassGroup);
  parallel(
      ceil_div(z.count, maps) * spans, threads,
      [&](Arena& arena) { return make({maps, kForwardPositions}, arena); },
      [&](Index task, auto& relation) {
        const Index first = task / spans * maps, top = task % spans * kForwardPositions;
        const Patch patch{{first, min(z.count, first + maps)},
                          {top, min(area, top + kForwardPositions)}};
        relation.begin(patch);
        for (Index block = 0; block < z.blocks(); ++block)
          for (Index map = first; map < patch.maps.end; ++map) {
            const Plane plane = plane_of(out.data, z, patch, map, block);
            relation.write(map, block, plane.data, plane.stride);
          }
      });
}

void gpbp_forward(Floats prototypes, Bilinear in, Conv conv, Floats out, int threads) {
  relate(in, conv, out, threads, [&](Capacity capacity, Arena& arena) {
    return Relation(prototypes, in, out.shape[1], capacity, arena);
  });
}

void tomm_gpbp_forward(Attention<float> attention, Bilinear in, Conv conv, Floats out,
                       int threads) {
  const Supports supports(attention, all_classes(attention), kForward, threads);
  relate(in, conv, out, threads, [&](Capacity capacity, Arena& arena) {
    return AlignedRelation(supports, in, capacity, arena);
  });
}

void gpbp_backward(Floats prototypes, Bilinear in, Conv conv, Floats grad, BilinearGradients to,
                   int threads) {
  const Index ways = grad.shape[1], parts = to.weights.shape[0];
  const Maps z = relation_shape(in, ways);
  if (conv.weights.data) {
    const Tiling tiling(z, conv, grad.shape[4], kBackwardTiles, ways);
    const Capacity capacity{tiling.maps, tiling.most_positions()};
    struct Scratch {
      RelationBackward relation;
      ConvStep step;
    };
    return parallel(
        parts, threads,
        [&](Arena& arena) {
          return Scratch{{prototypes, in, to, ways, capacity, arena}, {tiling, conv, arena}};
        },
        [&](Index part, Scratch& scratch) {
          scratch.step.backward(scratch.relation, scratch.relation.take_part(part), grad.data,
                                to.conv.data + part * tiling.weights_size());
        });
  }
  const Index area = z.height * z.width, maps = min(ways, kClassGroup);
  parallel(
      parts, threads,
      [&](Arena& arena) {
        return RelationBackward(prototypes, in, to, ways, {maps, kBackwardPositions}, arena);
      },
      [&](Index part, RelationBackward& relation) {
        const Range owned = relation.take_part(part);
        for (Index first = owned.begin; first < owned.end; first += maps)
          for (Index top = 0; top < area; top += kBackwardPositions) {
            const Patch patch{{first, min(owned.end, first + maps)},
                              {top, min(area, top + kBackwardPositions)}};
            relation.begin(patch);
            for (Index block = 0; block < z.blocks(); ++block)
              for (Index map = first; map < patch.maps.end; ++map)
                relation.backward(map, block, plane_of(grad.data, z, patch, map, block));
          }
      });
}

}  // namespace
}  // namespace toan
