// Every score of a tile of rows, as a matrix product makes them: one row to a lane, and the
// channels in turn. It is for short classes, of whose keys few could be ruled out.
#pragma once

#include "nearest/exact.h"
#include "nearest/layout.h"

namespace toan {
namespace {

class DenseTile {
 public:
  DenseTile(Index d, Arena& arena) : d_(d), panels_(arena.take(d * kTile)) {}

  // Transposes up to kTile rows.
  void load_rows(const Layout& in, Range rows) {
    lanes_ = round_up(rows.size(), kLanes);
    for (Index first = 0; first < lanes_; first += kLanes) {
      for (Index j = 0; j < d_; j += kLanes) {
        Vec square[kLanes];
        UNROLL for (int i = 0; i < kLanes; ++i)
          square[i] = load(in.query_at(min(rows.begin + first + i, rows.end - 1)) + j);
        transpose(square);
        UNROLL for (int i = 0; i < kLanes; ++i) store(channel(j + i, first), square[i]);
      }
    }
  }

  // Writes [count, kTile] scores. `count` is a multiple of kTileRows.
  template <bool kEuclidean>
  void score(const float* const* keys, Index count, float* scores) const {
    Index lane = 0;
    for (; lane + kTileColumns <= lanes_; lane += kTileColumns)
      score_panel<kEuclidean, kTileVectors>(keys, count, lane, scores);
    for (; lane < lanes_; lane += kLanes) score_panel<kEuclidean, 1>(keys, count, lane, scores);
  }

 private:
  const Index d_;
  float* const panels_;  // [channel, row], each as wide as a register tile
  Index lanes_ = 0;

  float* channel(Index j, Index row) const {
    return panels_ + (row / kTileColumns * d_ + j) * kTileColumns + row % kTileColumns;
  }

  template <bool kEuclidean, int kVectors>
  __attribute__((noinline)) void score_panel(const float* const* keys, Index count, Index lane,
                                             float* scores) const {
    const Index d = d_;
    const float* const panel = channel(0, lane);
    for (Index first = 0; first < count; first += kTileRows) {
      Vec sums[kTileRows][kVectors] = {};
      Index j = 0;
      do {
        // A few rows can't hide the time to fetch their keys, which usually follow each other.
        if constexpr (kVectors == 1) prefetch(keys[first] + kTileRows * (2 * d + j));
        Vec rows[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v)
          rows[v] = load(panel + j * kTileColumns + v * kLanes);
        UNROLL for (int r = 0; r < kTileRows; ++r) {
          const Vec key = splat(keys[first + r][j]);
          UNROLL for (int v = 0; v < kVectors; ++v)
            add_to_score<kEuclidean>(sums[r][v], rows[v], key);
        }
      } while (++j < d);
      UNROLL for (int r = 0; r < kTileRows; ++r)
        UNROLL for (int v = 0; v < kVectors; ++v)
          store(scores + (first + r) * kTile + lane + v * kLanes, sums[r][v]);
    }
  }
};

}  // namespace
}  // namespace toan
