// How a Winograd conv is cut into steps that stay in cache.
#pragma once

#include "conv/winograd.h"

namespace toan {
namespace {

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

// A step has at most about `budget` tiles: several small maps, or a band of a large one.
struct Tiling {
  Maps in;
  Index planes, padding, outputs, out_height, out_width;
  Index tile_height = 0, tile_width = 0, tile_rows, tile_columns, bands;
  Index together;  // maps that share work, and so stay in one step if they fit
  Index maps;      // the most in a step

  Tiling(Maps in, const Conv& conv, Index outputs, Index budget, Index together)
      : in(in),
        planes(conv.weights.shape[1]),
        padding(conv.padding),
        outputs(outputs),
        together(together) {
    const Index multiple = conv.pool ? 2 : 1;  // the pool drops an odd last row and column
    out_height = (in.height + 2 * padding - 2) / multiple * multiple;
    out_width = (in.width + 2 * padding - 2) / multiple * multiple;
    with_winograd(planes, [&](auto down, auto across) {
      tile_height = down.kTile, tile_width = across.kTile;
    });
    tile_rows = ceil_div(out_height, tile_height), tile_columns = ceil_div(out_width, tile_width);
    bands = ceil_div(tile_rows, max(1, budget / tile_columns));
    maps = min(in.count, max(1, budget / (tile_rows * tile_columns)));
    if (maps < together) this->together = 1;
    maps -= maps % this->together;
  }

  Index band_rows() const { return ceil_div(tile_rows, bands); }
  Index most_positions() const { return min(in.height, tile_height * band_rows() + 2) * in.width; }
  Index weights_size() const { return in.blocks() * planes * kBlock * outputs; }

  // Floats between the planes [tiles, width]. An extra line spreads them over the cache's sets.
  Index plane_size(Index width) const { return maps * band_rows() * tile_columns * width + kLine; }

  // Into how many nearly equal batches these maps are cut, so that no thread runs out early.
  Index batches(Range range, int threads) const {
    return min(range.size() / together, round_up(ceil_div(range.size(), maps), threads));
  }

  Range batch(Range range, Index batches, Index i) const {
    const Range part = part_of(range.size() / together, batches, i);
    return {range.begin + part.begin * together, range.begin + part.end * together};
  }
};

}  // namespace
}  // namespace toan
