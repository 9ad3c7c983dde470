// A Winograd 3×3 conv that asks a Source for its input, a block of channels at a time, just before
// it needs them. The Source can read a tensor, or make Z in cache.
//
// A Source has:
//   begin(patch)                       before a patch's first block
//   Plane read(map, block)             the patch's positions of that map
//   Plane gradient(map, block)         where to add their gradient
//   backward(map, block)               after that has been added; maps come in order
#pragma once

#include <stdlib.h>
#include "gemm.h"
#include "winograd.h"

namespace toan {
namespace {

constexpr Index kBlock = 64;  // channels; one register tile wide with AVX-512

// The piece of input that one step works on: the same positions of some consecutive maps.
struct Patch {
  Range maps, positions;
};

// Position i of a patch starts at data + i * stride.
struct Plane {
  float* data;
  Index stride;
};

struct Maps {
  Index count, height, width, channels;
  Index blocks() const { return ceil_div(channels, kBlock); }
  Index block_width(Index block) const { return min(kBlock, channels - block * kBlock); }
};

// Cuts a conv into steps of about `budget` tiles: several small maps, or a band of a large one.
// More tiles share each pass over the weights, and fewer stay in the L2 cache.
struct Tiling {
  Maps in;
  Index padding, outputs, out_height, out_width, tile_rows, tile_columns, bands, maps;

  // Steps hold whole groups of `together` maps, or equal parts of one, where that fits.
  Tiling(Maps in, const Conv& conv, Index outputs, Index budget, Index together)
      : in(in), padding(conv.padding), outputs(outputs) {
    const Index multiple = conv.pool ? 2 : 1;  // the pool drops an odd last row and column
    out_height = (in.height + 2 * padding - 2) / multiple * multiple;
    out_width = (in.width + 2 * padding - 2) / multiple * multiple;
    tile_rows = ceil_div(out_height, 4), tile_columns = ceil_div(out_width, 4);
    bands = ceil_div(tile_rows, max(1, budget / tile_columns));
    maps = max(1, budget / (tile_rows * tile_columns));
    maps = maps >= together ? maps / together * together
                            : ceil_div(together, ceil_div(together, maps));
    maps = min(maps, in.count);
  }

  Index band_rows() const { return ceil_div(tile_rows, bands); }
  Index most_positions() const { return min(in.height, 4 * band_rows() + 2) * in.width; }
  Index steps() const { return ceil_div(in.count, maps) * bands; }

  // Floats between the 36 planes [tiles, width]; the odd cache line spreads them over the sets.
  Index plane(Index width) const { return maps * band_rows() * tile_columns * width + 16; }
};

class ConvStep {
 public:
  ConvStep(const Tiling& tiling, const Conv& conv, Arena& arena)
      : t_(tiling),
        conv_(conv),
        in_plane_(tiling.plane(kBlock)),
        out_plane_(tiling.plane(tiling.outputs)),
        inputs_(arena.take(36 * in_plane_)),
        outputs_(arena.take(36 * out_plane_)),
        outside_(arena.take(max(kBlock, tiling.outputs))) {}

  template <class Source>
  void forward(Source& source, Index step, float* out) {
    const Index first = step / t_.bands * t_.maps, o = t_.outputs;
    source.begin(select({first, min(t_.in.count, first + t_.maps)}, step % t_.bands));
    for (Index block = 0; block < t_.in.blocks(); ++block) {
      transform_inputs(source, block);
      for (Index i = 0; i < 36; ++i) {
        const float* weights = conv_.weights.data + (block * 36 + i) * kBlock * o;
        float* sums = outputs_ + i * out_plane_;
        const Left left{inputs_ + i * in_plane_, kBlock, 1};
        const Index depth = t_.in.block_width(block);
        if (block == 0) gemm(tiles_, o, depth, left, {weights, o}, Ahead<Store>{{sums, o}, weights + kBlock * o});
        else gemm(tiles_, o, depth, left, {weights, o}, Ahead<Add>{{sums, o}, weights + kBlock * o});
      }
    }
    for (Index map = maps_.begin; map < maps_.end; ++map) write_outputs(map, out);
  }

  // Adds the gradients of these maps to the source's, and to dweights [blocks, 36, 64, O].
  template <class Source>
  void backward(Source& source, Range maps, const float* grad, float* dweights) {
    for (Index first = maps.begin; first < maps.end; first += t_.maps)
      for (Index band = 0; band < t_.bands; ++band) {
        source.begin(select({first, min(maps.end, first + t_.maps)}, band));
        transform_gradient(grad);
        for (Index block = 0; block < t_.in.blocks(); ++block) backward_block(source, block, dweights);
      }
  }

 private:
  const Tiling& t_;
  const Conv& conv_;
  const Index in_plane_, out_plane_;
  float *const inputs_, *const outputs_;
  float* const outside_;  // stands for every position beyond a map's edge
  Range maps_{}, tile_rows_{};
  Index top_ = 0, tiles_ = 0;

  // Also prefetches the weights of the next product, which are too many for the L2 cache.
  template <class Finish>
  struct Ahead {
    Finish finish;
    const float* next;
    INLINE void operator()(Index i, Index j, Vec x) const {
      __builtin_prefetch(next + i * finish.row + j, 0, 2);
      finish(i, j, x);
    }
  };

  Patch select(Range maps, Index band) {
    maps_ = maps, tile_rows_ = part_of(t_.tile_rows, t_.bands, band);
    tiles_ = maps.size() * tile_rows_.size() * t_.tile_columns;
    top_ = max(0, 4 * tile_rows_.begin - t_.padding);
    const Index bottom = min(t_.in.height, 4 * tile_rows_.end + 2 - t_.padding);
    return {maps, {top_ * t_.in.width, bottom * t_.in.width}};
  }

  // Calls visit(index in the step, y, x) with the top left output of each of a map's tiles.
  template <class Visit>
  INLINE void for_tiles(Index map, Visit visit) const {
    Index tile = (map - maps_.begin) * tile_rows_.size() * t_.tile_columns;
    for (Index row = tile_rows_.begin; row < tile_rows_.end; ++row)
      for (Index column = 0; column < t_.tile_columns; ++column) visit(tile++, 4 * row, 4 * column);
  }

  // Points at the square of positions from (y, x) in a map whose plane starts at row `top`.
  template <int kSide>
  INLINE void locate(float** at, Plane plane, Index top, Index height, Index width, Index y, Index x) const {
    const Index corner = (y - top) * width + x;
    UNROLL for (int i = 0; i < kSide; ++i)
      UNROLL for (int j = 0; j < kSide; ++j) {
        const bool inside = std::uint64_t(y + i) < std::uint64_t(height) && std::uint64_t(x + j) < std::uint64_t(width);
        at[i * kSide + j] = inside ? plane.data + (corner + i * width + j) * plane.stride : outside_;
      }
  }

  INLINE void locate_inputs(float** at, Plane plane, Index y, Index x) const {
    locate<6>(at, plane, top_, t_.in.height, t_.in.width, y - t_.padding, x - t_.padding);
  }

  template <class Source>
  void transform_inputs(Source& source, Index block) {
    zero(outside_, kBlock);
    for (Index map = maps_.begin; map < maps_.end; ++map)
      transform_map(source.read(map, block), map, t_.in.block_width(block));
  }

  void transform_map(Plane plane, Index map, Index width) {
    const Index stride = in_plane_;
    for_tiles(map, [&](Index tile, Index y, Index x) INLINED {
      float *at[36], *to = inputs_ + tile * kBlock;
      locate_inputs(at, plane, y, x);
      for (Index j = 0; j < width; j += kLanes)
        transform<InputTransform>([&](int i) INLINED { if (i % 6 >= 2) prefetch(at[i] + j + 4 * plane.stride); return load(at[i] + j); },
                                  [&](int i, Vec v) INLINED { prefetch(to + i * stride + j + kBlock); store(to + i * stride + j, v); });
    });
  }

  void write_outputs(Index map, float* out) {
    const Index o = t_.outputs, stride = out_plane_, shrink = conv_.pool ? 2 : 1;
    const Index height = t_.out_height / shrink, width = t_.out_width / shrink;
    const Plane plane{out + map * height * width * o, o};
    const float slope = conv_.slope;
    for_tiles(map, [&](Index tile, Index y, Index x) INLINED {
      const float* from = outputs_ + tile * o;
      float* at[16];
      if (conv_.pool) locate<2>(at, plane, 0, height, width, y / 2, x / 2);
      else locate<4>(at, plane, 0, height, width, y, x);
      for (Index j = 0; j < o; j += kLanes) {
        Vec v[16];
        transform<OutputTransform>([&](int i) INLINED { return load(from + i * stride + j); },
                                   [&](int i, Vec sum) INLINED { v[i] = sum; });
        const Vec bias = load(conv_.bias.data + j);
        if (conv_.pool) {
          UNROLL for (int i = 0; i < 4; ++i) {
            const Vec* w = v + i / 2 * 8 + i % 2 * 2;
            const Vec pooled = pool_max(pool_max(w[0], w[1]), pool_max(w[4], w[5]));
            store(at[i] + j, leaky_relu(pooled + bias, slope));
          }
        } else {
          _Pragma("GCC unroll 16") for (int i = 0; i < 16; ++i) store(at[i] + j, leaky_relu(v[i] + bias, slope));
        }
      }
    });
  }

  void transform_gradient(const float* grad) {
    const Index o = t_.outputs, stride = out_plane_;
    zero(outside_, o);
    for (Index map = maps_.begin; map < maps_.end; ++map) {
      const Plane plane{const_cast<float*>(grad) + map * t_.out_height * t_.out_width * o, o};
      for_tiles(map, [&](Index tile, Index y, Index x) INLINED {
        float *at[16], *to = outputs_ + tile * o;
        locate<4>(at, plane, 0, t_.out_height, t_.out_width, y, x);
        for (Index j = 0; j < o; j += kLanes)
          transform<OutputAdjoint>([&](int i) INLINED { prefetch(at[i] + j + 4 * o); return load(at[i] + j); },
                                   [&](int i, Vec v) INLINED { prefetch(to + i * stride + j + o); store(to + i * stride + j, v); });
      });
    }
  }

  template <class Source>
  void backward_block(Source& source, Index block, float* dweights) {
    const Index o = t_.outputs, width = t_.in.block_width(block);
    transform_inputs(source, block);
    for (Index i = 0; i < 36; ++i) {
      const Index offset = (block * 36 + i) * kBlock * o;
      const float *grad = outputs_ + i * out_plane_, *weights = conv_.weights.data + offset;
      float* inputs = inputs_ + i * in_plane_;  // their gradient takes their place
      gemm(width, o, tiles_, {inputs, 1, kBlock}, {grad, o}, Ahead<Add>{{dweights + offset, o}, weights});
      gemm(tiles_, width, o, {grad, o, 1}, {weights, kBlock}, Ahead<Store>{{inputs, kBlock}, dweights + offset + kBlock * o});
    }
    for (Index map = maps_.begin; map < maps_.end; ++map) {
      scatter_gradient(source.gradient(map, block), map, width);
      source.backward(map, block);
    }
  }

  void scatter_gradient(Plane plane, Index map, Index width) {
    const Index stride = in_plane_;
    for_tiles(map, [&](Index tile, Index y, Index x) INLINED {
      float *at[36], *from = inputs_ + tile * kBlock;
      locate_inputs(at, plane, y, x);
      for (Index j = 0; j < width; j += kLanes)
        transform<InputAdjoint>([&](int i) INLINED { prefetch(from + i * stride + j + kBlock); return load(from + i * stride + j); },
                                [&](int i, Vec v) INLINED { add_to(at[i] + j, v); });
    });
  }
};

// The Source of an ordinary conv: a tensor, and its gradient.
struct StoredMaps {
  Maps shape;
  float *maps, *dmaps;
  Index first = 0;

  void begin(Patch patch) {
    first = patch.positions.begin;
    const Index size = shape.height * shape.width * shape.channels;
    if (dmaps && first == 0) zero(dmaps + patch.maps.begin * size, patch.maps.size() * size);
  }
  Plane read(Index map, Index block) const { return at(maps, map, block); }
  Plane gradient(Index map, Index block) const { return at(dmaps, map, block); }
  void backward(Index, Index) const {}

  Plane at(float* data, Index map, Index block) const {
    const Index position = map * shape.height * shape.width + first;
    return {data + position * shape.channels + block * kBlock, shape.channels};
  }
};

#define TUNE(name, value) (getenv(name) ? atoi(getenv(name)) : value)
#define kConvTiles TUNE("CT", 50)

Maps shape_of(Floats maps) { return {maps.shape[0], maps.shape[1], maps.shape[2], maps.shape[3]}; }

void conv_forward(Floats maps, Conv conv, Floats out, int threads) {
  const Tiling tiling(shape_of(maps), conv, out.shape[3], kConvTiles, 1);
  parallel(
      tiling.steps(), threads, [&](Arena& arena) { return ConvStep(tiling, conv, arena); },
      [&](Index i, ConvStep& step) {
        StoredMaps source{tiling.in, maps.data, nullptr};
        step.forward(source, i, out.data);
      });
}

// dconv is [parts, blocks, 36, 64·O].
void conv_backward(Floats maps, Conv conv, Floats grad, Floats dmaps, Floats dconv, int threads) {
  const Tiling tiling(shape_of(maps), conv, grad.shape[3], kConvTiles, 1);
  const Index parts = dconv.shape[0], size = dconv.shape[1] * 36 * dconv.shape[3];
  parallel(
      parts, threads, [&](Arena& arena) { return ConvStep(tiling, conv, arena); },
      [&](Index part, ConvStep& step) {
        StoredMaps source{tiling.in, maps.data, dmaps.data};
        zero(dconv.data + part * size, size);
        step.backward(source, part_of(tiling.in.count, parts, part), grad.data, dconv.data + part * size);
      });
}

}  // namespace
}  // namespace toan
