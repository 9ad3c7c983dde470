// `nearest`, backward, where so many of the keys have won that a matrix product is faster than
// taking the matches one by one.
#pragma once

#include "nearest/layout.h"

namespace toan {
namespace {

constexpr Index kTaskOwners = 96, kPanelOthers = 128;

// A band of a gradient: some vectors of channels for each of its owners.
struct Band {
  const float* weights;  // [owners, all others]
  const float* own;      // [owners, d], as is `sums`
  float* sums;
  Index owners, all_others, d;
};

// `panel` is [others, kVectors]. Beyond the last owner, that one is summed again and not stored.
template <bool kEuclidean, int kVectors>
__attribute__((noinline)) void add_panel(Band band, const Vec* panel, Index others) {
  constexpr int kOwners = kEuclidean ? kTileRows / 2 : kTileRows;  // their vectors take registers
  constexpr float kGain = kEuclidean ? 2 : 1;
  for (Index first = 0; first < band.owners; first += kOwners) {
    Vec sums[kOwners][kVectors] = {}, own[kOwners][kVectors];
    const float* weights[kOwners];
    UNROLL for (int r = 0; r < kOwners; ++r) {
      const Index owner = min(first + r, band.owners - 1);
      weights[r] = band.weights + owner * band.all_others;
      UNROLL for (int v = 0; v < kVectors; ++v)
        own[r][v] = load(band.own + owner * band.d + v * kLanes);
    }
    Index i = 0;
    do {
      UNROLL for (int r = 0; r < kOwners; ++r) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          const Vec other = panel[i * kVectors + v];
          sums[r][v] += weights[r][i] * (kEuclidean ? other - own[r][v] : other);
        }
      }
    } while (++i < others);
    UNROLL for (int r = 0; r < kOwners; ++r) {
      if (first + r >= band.owners) break;
      UNROLL for (int v = 0; v < kVectors; ++v)
        add_to(band.sums + (first + r) * band.d + v * kLanes, sums[r][v] * kGain);
    }
  }
}

template <int kVectors>
void add_band(Band band, const float* other, Index others, bool euclidean) {
  Vec panel[kPanelOthers * kVectors];
  for (Index i = 0; i < others; ++i)
    UNROLL for (int v = 0; v < kVectors; ++v)
      panel[i * kVectors + v] = load(other + i * band.d + v * kLanes);
  euclidean ? add_panel<true, kVectors>(band, panel, others)
            : add_panel<false, kVectors>(band, panel, others);
}

// Adds the gradient of the rows or of the keys, `own` [B, owners, d], to `sums` of that shape.
// `other` [B, others, d] is the other of the two, and `weights` [B, owners, others] the gradient of
// every score.
void nearest_dense_gradient(Floats weights, Floats own, Floats other, bool euclidean, Floats sums,
                            int threads) {
  const Index owners = own.shape[1], others = other.shape[1], d = own.shape[2];
  const Index parts = max(ceil_div(owners, kTaskOwners), min(threads, ceil_div(owners, kTileRows)));
  parallel(own.shape[0] * parts, threads, [&](Index task, int) {
    const Index batch = task / parts;
    const Range owned = part_of(owners, parts, task % parts);
    const Index owner = batch * owners + owned.begin;
    for (Index first = 0; first < others; first += kPanelOthers) {
      const Index count = min(kPanelOthers, others - first);
      for (Index j = 0; j < d;) {
        const Band band{weights.data + owner * others + first, own.data + owner * d + j,
                        sums.data + owner * d + j, owned.size(), others, d};
        const float* panel = other.data + (batch * others + first) * d + j;
        const bool whole = j + kTileColumns <= d;
        whole ? add_band<kTileVectors>(band, panel, count, euclidean)
              : add_band<1>(band, panel, count, euclidean);
        j += whole ? kTileColumns : kLanes;
      }
    }
  });
}

}  // namespace
}  // namespace toan
