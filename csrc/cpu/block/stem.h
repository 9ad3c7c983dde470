// The encoder's first block: an unpadded 3×3 conv of RGB images, LeakyReLU and a 2×2 max-pool.
// The conv's output is 21 times the image and costs little to make, so it is never written: batch
// norm comes from the moments of the 3×3 neighbourhoods, and the backward pass runs the conv
// again. The forward pass is in stem_forward.h.
#pragma once

#include "block/activate.h"
#include "core/gemm.h"

namespace toan {
namespace {

constexpr Index kTaps = 28;          // 3×3×3 inputs, and a 1 for the bias
constexpr Index kTapRow = 32;        // kTaps in whole vectors
constexpr Index kStripWindows = 12;  // pooling windows a strip, whose conv stays in the L1 cache

INLINE void gather_taps(float* to, const Floats& images, Index image, Index y, Index x) {
  const Index row = images.shape[2] * 3;
  const float* from = images.data + (image * images.shape[1] + y) * row + x * 3;
  UNROLL for (int i = 0; i < 3; ++i)
    __builtin_memcpy(to + 9 * i, from + i * row, 9 * sizeof(float));
}

// Rows of taps, whose constant ends are written once.
struct TapRows {
  float* data;

  void reset(Index rows) const {
    zero(data, rows * kTapRow);
    for (Index i = 0; i < rows; ++i) data[i * kTapRow + kTaps - 1] = 1;
  }
};

// Each image's Σ t tᵀ over its neighbourhoods t = (taps − centre, 1): [N, 28, 32].
void stem_moments(Floats images, Floats centre, Floats out, int threads) {
  const Index height = images.shape[1] - 2, width = images.shape[2] - 2;
  parallel(
      images.shape[0], threads,
      [&](Arena& arena) { return TapRows{arena.take(2 * width * kTapRow)}; },
      [=](Index image, TapRows taps) {
        float *sums = out.data + image * kTaps * kTapRow, *centred = taps.data + width * kTapRow;
        zero(sums, kTaps * kTapRow);
        taps.reset(width);
        for (Index y = 0; y < height; ++y) {
          for (Index x = 0; x < width; ++x)
            gather_taps(taps.data + x * kTapRow, images, image, y, x);
          for (Index i = 0; i < width * kTapRow; i += kLanes)
            store(centred + i, load(taps.data + i) - load(centre.data + i % kTapRow));
          gemm(kTaps, kTapRow, width, {centred, 1, kTapRow}, {centred, kTapRow},
               Add{sums, kTapRow});
        }
      });
}

// A strip of pooling windows: the taps and the conv's output at each window's four positions.
struct WindowStrip {
  TapRows taps;
  float* conv;
  Index outputs;

  WindowStrip(Index outputs, Arena& arena)
      : taps{arena.take(4 * kStripWindows * kTapRow)},
        conv(arena.take(4 * kStripWindows * outputs)),
        outputs(outputs) {}

  // Calls visit(windows, offset of the first in the pooled maps) on each strip of an image.
  template <class Visit>
  INLINE void for_each(const Floats images, const float* weights, Index image, Visit visit) const {
    const Index height = (images.shape[1] - 2) / 2, width = (images.shape[2] - 2) / 2;
    taps.reset(4 * kStripWindows);
    for (Index first = 0, y = 0, x = 0; first < height * width; first += kStripWindows) {
      const Index windows = min(kStripWindows, height * width - first);
      for (Index w = 0; w < windows; ++w) {
        UNROLL for (int i = 0; i < 4; ++i)
          gather_taps(taps.data + (4 * w + i) * kTapRow, images, image, 2 * y + i / 2,
                      2 * x + i % 2);
        if (++x == width) {
          x = 0;
          ++y;
        }
      }
      gemm(4 * windows, outputs, kTaps, {taps.data, kTapRow, 1}, {weights, outputs},
           Store{conv, outputs});
      visit(windows, (image * height * width + first) * outputs);
    }
  }

  // Calls visit(offset in the strip's pooled maps, its first position in `conv`, the four values).
  template <class Visit>
  INLINE void for_windows(Index windows, Visit visit) const {
    for (Index w = 0; w < windows; ++w)
      for (Index j = 0; j < outputs; j += kLanes) {
        float* at = conv + 4 * w * outputs + j;
        Vec y[4];
        UNROLL for (int i = 0; i < 4; ++i) y[i] = load(at + i * outputs);
        visit(w * outputs + j, at, y);
      }
  }
};

// `weights` is [28, O], and `dweights` is [N, 28, O], each image's own.
void stem_backward(Floats images, Floats weights, float slope, Floats grad, Floats dweights,
                   int threads) {
  const Index o = weights.shape[1];
  parallel(
      images.shape[0], threads, [&](Arena& arena) { return WindowStrip(o, arena); },
      [=](Index image, const WindowStrip strip) {
        float* sums = dweights.data + image * kTaps * o;
        zero(sums, kTaps * o);
        strip.for_each(images, weights.data, image, [=](Index windows, Index first) INLINED {
          strip.for_windows(windows, [=](Index i, float* at, const Vec* y) INLINED {
            Vec dy[4];
            window_gradient<4>(y, load(grad.data + first + i), slope, dy);
            UNROLL for (int k = 0; k < 4; ++k) store(at + k * o, dy[k]);
          });
          gemm(kTaps, o, 4 * windows, {strip.taps.data, 1, kTapRow}, {strip.conv, o},
               Add{sums, o});
        });
      });
}

}  // namespace
}  // namespace toan
