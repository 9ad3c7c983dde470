// A Winograd 3×3 conv that asks a Source for its input, a block of channels at a time, just before
// it needs them. The Source can read a tensor, or make Z in cache.
//
// A Source has these methods, and maps come to each of them in order:
//   begin(patch)                  before a patch's first block
//   Plane read(map, block)        the patch's positions of that map
//   Plane gradient(map, block)    where to add their gradient
//   backward(map, block)          after that has been added
#pragma once

#include "core/gemm.h"
#include "conv/tiling.h"
#include "conv/winograd.h"

namespace toan {
namespace {

// These two take the vector at line + j, and prefetch the line that lies `ahead` floats further on.
INLINE Vec load_ahead(const float* line, Index j, Index ahead) {
  prefetch(line + ahead, j);
  return load(line + j);
}

INLINE void store_ahead(float* line, Index j, Index ahead, Vec x) {
  prefetch(line + ahead, j);
  store(line + j, x);
}

class ConvStep {
 public:
  ConvStep(const Tiling& tiling, const Conv& conv, Arena& arena)
      : t_(tiling),
        conv_(conv),
        in_plane_(tiling.plane_size(kBlock)),
        out_plane_(tiling.plane_size(tiling.outputs)),
        inputs_(arena.take(tiling.planes * in_plane_)),
        outputs_(arena.take(tiling.planes * out_plane_)),
        outside_(arena.take(max(kBlock, tiling.outputs))) {}

  template <class Source>
  void forward(Source& source, Range maps, Index band, float* out) {
    source.begin(select(maps, band));
    for (Index block = 0; block < t_.in.blocks(); ++block) {
      transform_inputs(source, block);
      if (block == 0)
        multiply<Store>(block);
      else
        multiply<Add>(block);
    }
    for (Index map = maps.begin; map < maps.end; ++map)
      with_winograd(t_.planes, [&](auto... f) { write_outputs(f..., map, out); });
  }

  // Adds the gradients of these maps to the source's, and sets dweights [blocks, planes, 64, O].
  template <class Source>
  void backward(Source& source, Range maps, float* grad, float* dweights) {
    zero(dweights, t_.weights_size());
    const Index batches = t_.batches(maps, 1);
    for (Index step = 0; step < batches * t_.bands; ++step) {
      source.begin(select(t_.batch(maps, batches, step / t_.bands), step % t_.bands));
      with_winograd(t_.planes, [&](auto... f) { transform_gradient(f..., grad); });
      for (Index block = 0; block < t_.in.blocks(); ++block) {
        transform_inputs(source, block);
        multiply_backward(block, dweights);
        for (Index map = maps_.begin; map < maps_.end; ++map) {
          const Plane plane = source.gradient(map, block);
          with_winograd(t_.planes, [&](auto... f) { scatter_gradient(f..., plane, map, block); });
          source.backward(map, block);
        }
      }
    }
  }

 private:
  const Tiling& t_;
  const Conv& conv_;
  const Index in_plane_, out_plane_;
  float *const inputs_, *const outputs_;  // in the Winograd domain: [planes, tiles, channels]
  float* const outside_;                  // stands for every position beyond a map's edge
  Range maps_{}, tile_rows_{};
  Index top_ = 0, tiles_ = 0;

  // Also fetches operands of the next product, whose rows are as wide as this one's: neither the
  // weights nor the planes fit in the L2 cache.
  template <class Finish, int kCount = 1>
  struct Ahead {
    Finish finish;
    const float* next[kCount];
    INLINE void operator()(Index i, Index j, Vec x) const {
      UNROLL for (const float* operand : next)
        if (starts_line(j)) __builtin_prefetch(operand + i * finish.row + j, 0, 2);
      prefetch_for_tile(finish.out + (i + kTileRows) * finish.row + j);
      finish(i, j, x);
    }
  };

  Patch select(Range maps, Index band) {
    maps_ = maps, tile_rows_ = part_of(t_.tile_rows, t_.bands, band);
    tiles_ = maps.size() * tile_rows_.size() * t_.tile_columns;
    top_ = max(0, t_.tile_height * tile_rows_.begin - t_.padding);
    const Index bottom = min(t_.in.height, t_.tile_height * tile_rows_.end + 2 - t_.padding);
    return {maps, {top_ * t_.in.width, bottom * t_.in.width}};
  }

  template <class Finish>
  void multiply(Index block) {
    const Index o = t_.outputs;
    for (Index i = 0; i < t_.planes; ++i) {
      const float* weights = conv_.weights.data + (block * t_.planes + i) * kBlock * o;
      gemm(tiles_, o, t_.in.block_width(block), {inputs_ + i * in_plane_, kBlock, 1}, {weights, o},
           Ahead<Finish>{{outputs_ + i * out_plane_, o}, {weights + kBlock * o}});
    }
  }

  // The inputs' gradient takes their place.
  void multiply_backward(Index block, float* dweights) {
    const Index o = t_.outputs, width = t_.in.block_width(block);
    for (Index i = 0; i < t_.planes; ++i) {
      const Index offset = (block * t_.planes + i) * kBlock * o;
      const float *grad = outputs_ + i * out_plane_, *weights = conv_.weights.data + offset;
      float* inputs = inputs_ + i * in_plane_;
      gemm(width, o, tiles_, {inputs, 1, kBlock}, {grad, o},
           Ahead<Add>{{dweights + offset, o}, {weights}});
      const float* next_sums = dweights + offset + kBlock * o;
      gemm(tiles_, width, o, {grad, o, 1}, {weights, kBlock},
           Ahead<Store, 3>{{inputs, kBlock}, {next_sums, inputs + in_plane_, grad + out_plane_}});
    }
  }

  // Calls visit(index in the step, y, x) with the top left output of each of a map's tiles.
  template <class Visit>
  INLINE void for_tiles(Index map, Visit visit) const {
    Index tile = (map - maps_.begin) * tile_rows_.size() * t_.tile_columns;
    for (Index row = tile_rows_.begin; row < tile_rows_.end; ++row)
      for (Index column = 0; column < t_.tile_columns; ++column)
        visit(tile++, t_.tile_height * row, t_.tile_width * column);
  }

  // Points at the rectangle of positions from (y, x) in a map whose plane starts at row `top`.
  template <int kRows, int kColumns>
  INLINE void locate(float** at, Plane plane, Index top, Index height, Index width, Index y,
                     Index x) const {
    for (int i = 0; i < kRows; ++i, at += kColumns) {
      float* row = plane.data + ((y + i - top) * width + x) * plane.stride;
      // Unsigned, so that one comparison also finds the columns left of the map.
      const std::uint64_t columns = y + i >= 0 && y + i < height ? width : 0;
      UNROLL for (int j = 0; j < kColumns; ++j)
        at[j] = std::uint64_t(x + j) < columns ? row + j * plane.stride : outside_;
    }
  }

  // Calls visit(a line of channels in each of the tile's inputs, the same in the first plane).
  template <class Down, class Across, class Visit>
  INLINE void for_inputs(Plane plane, Index map, Index block, Visit visit) const {
    const Index width = t_.in.block_width(block);
    for_tiles(map, [&](Index tile, Index y, Index x) INLINED {
      float* at[Down::kSide * Across::kSide];
      locate<Down::kSide, Across::kSide>(at, plane, top_, t_.in.height, t_.in.width,
                                         y - t_.padding, x - t_.padding);
      for (Index line = 0; line < width; line += kLine)
        visit([&](int i) INLINED { return at[i] + line; }, inputs_ + tile * kBlock + line);
    });
  }

  template <class Source>
  void transform_inputs(Source& source, Index block) {
    zero(outside_, kBlock);
    for (Index map = maps_.begin; map < maps_.end; ++map) {
      const Plane plane = source.read(map, block);
      with_winograd(t_.planes, [&](auto... f) { transform_map(f..., plane, map, block); });
    }
  }

  template <class Down, class Across>
  __attribute__((noinline)) void transform_map(Down, Across, Plane plane, Index map, Index block) {
    const Index size = in_plane_, next = Across::kTile * plane.stride;
    for_inputs<Down, Across>(plane, map, block, [=](auto input, float* to) INLINED {
      transform<typename Down::Input, typename Across::Input>(
          [=](int i, int j) INLINED { return load_ahead(input(i), j, next); },
          [=](int i, int j, Vec v) INLINED { store_ahead(to + i * size, j, kBlock, v); });
    });
  }

  template <class Down, class Across>
  __attribute__((noinline)) void scatter_gradient(Down, Across, Plane plane, Index map,
                                                  Index block) {
    const Index size = in_plane_;
    for_inputs<Down, Across>(plane, map, block, [=](auto input, const float* from) INLINED {
      transform<typename Down::InputAdjoint, typename Across::InputAdjoint>(
          [=](int i, int j) INLINED { return load_ahead(from + i * size, j, kBlock); },
          [=](int i, int j, Vec v) INLINED { add_to(input(i) + j, v); });
    });
  }

  template <class Down, class Across>
  __attribute__((noinline)) void write_outputs(Down, Across, Index map, float* out) {
    constexpr int kRows = Down::kTile, kColumns = Across::kTile, kHalf = kColumns / 2;
    const Index o = t_.outputs, size = out_plane_, shrink = conv_.pool ? 2 : 1;
    const Index height = t_.out_height / shrink, width = t_.out_width / shrink;
    const Plane plane{out + map * height * width * o, o};
    const float slope = conv_.slope;
    for_tiles(map, [&](Index tile, Index y, Index x) INLINED {
      float* at[kRows * kColumns];
      if (conv_.pool)
        locate<kRows / 2, kHalf>(at, plane, 0, height, width, y / 2, x / 2);
      else
        locate<kRows, kColumns>(at, plane, 0, height, width, y, x);
      for (Index line = 0; line < o; line += kLine) {
        const float* from = outputs_ + tile * o + line;
        Vec sums[kLine / kLanes][kRows * kColumns];
        transform<typename Down::Output, typename Across::Output>(
            [=](int i, int j) INLINED { return load_ahead(from + i * size, j, o); },
            [&](int i, int j, Vec sum) INLINED { sums[j / kLanes][i] = sum; });
        for (int j = 0; j < kLine; j += kLanes) {
          const Vec bias = load(conv_.bias.data + line + j), *v = sums[j / kLanes];
          auto write = [&](int i, Vec sum)
                           INLINED { store(at[i] + line + j, leaky_relu(sum + bias, slope)); };
          if (conv_.pool) {
            UNROLL for (int i = 0; i < kRows / 2 * kHalf; ++i) {
              const Vec* w = v + i / kHalf * 2 * kColumns + i % kHalf * 2;
              write(i, pool_max(pool_max(w[0], w[1]), pool_max(w[kColumns], w[kColumns + 1])));
            }
          } else {
            UNROLL for (int i = 0; i < kRows * kColumns; ++i) write(i, v[i]);
          }
        }
      }
    });
  }

  template <class Down, class Across>
  __attribute__((noinline)) void transform_gradient(Down, Across, float* grad) {
    const Index o = t_.outputs, size = out_plane_;
    zero(outside_, o);
    for (Index map = maps_.begin; map < maps_.end; ++map) {
      const Plane plane{grad + map * t_.out_height * t_.out_width * o, o};
      for_tiles(map, [&](Index tile, Index y, Index x) INLINED {
        float* at[Down::kTile * Across::kTile];
        locate<Down::kTile, Across::kTile>(at, plane, 0, t_.out_height, t_.out_width, y, x);
        for (Index line = 0; line < o; line += kLine)
          transform<typename Down::OutputAdjoint, typename Across::OutputAdjoint>(
              [&](int i, int j) INLINED { return load_ahead(at[i] + line, j, Across::kTile * o); },
              [=, to = outputs_ + tile * o + line](int i, int j, Vec v)
                  INLINED { store_ahead(to + i * size, j, o, v); });
      });
    }
  }
};

// Runs a conv's forward steps in parallel; make_source(arena) gives a thread its Source.
template <class MakeSource>
void convolve(const Tiling& tiling, const Conv& conv, float* out, int threads,
              MakeSource make_source) {
  struct Scratch {
    decltype(make_source(*static_cast<Arena*>(nullptr))) source;
    ConvStep step;
  };
  const Range all{0, tiling.in.count};
  const Index batches = tiling.batches(all, threads);
  parallel(
      batches * tiling.bands, threads,
      [&](Arena& arena) { return Scratch{make_source(arena), {tiling, conv, arena}}; },
      [&](Index i, Scratch& scratch) {
        scratch.step.forward(scratch.source, tiling.batch(all, batches, i / tiling.bands),
                             i % tiling.bands, out);
      });
}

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

// One block of weights stays in the L2 cache, with small steps. More blocks need larger ones.
Tiling tiling_of(Floats maps, const Conv& conv, Index outputs) {
  const Maps in{maps.shape[0], maps.shape[1], maps.shape[2], maps.shape[3]};
  return {in, conv, outputs, in.blocks() > 1 ? 100 : 50, 1};
}

void conv_forward(Floats maps, Conv conv, Floats out, int threads) {
  const Tiling tiling = tiling_of(maps, conv, out.shape[3]);
  convolve(tiling, conv, out.data, threads,
           [&](Arena&) { return StoredMaps{tiling.in, maps.data, nullptr}; });
}

// dconv is [parts, blocks, planes, 64·O].
void conv_backward(Floats maps, Conv conv, Floats grad, Floats dmaps, Floats dconv, int threads) {
  const Tiling tiling = tiling_of(maps, conv, grad.shape[3]);
  const Index parts = dconv.shape[0];
  parallel(
      parts, threads, [&](Arena& arena) { return ConvStep(tiling, conv, arena); },
      [&](Index part, ConvStep& step) {
        StoredMaps source{tiling.in, maps.data, dmaps.data};
        step.backward(source, part_of(tiling.in.count, parts, part), grad.data,
                      dconv.data + part * tiling.weights_size());
      });
}

}  // namespace
}  // namespace toan
