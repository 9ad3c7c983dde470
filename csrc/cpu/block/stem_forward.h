// The forward pass of stem.h's block. A pooling window's conv stays in the registers.
//
// A window's two rows of outputs come from four lines of the image, d0 to d3, and three rows of
// weights, g0 to g2. Winograd's F(2, 3) makes them with four products of a line and a row, not six:
//     upper = m0 + m1 + m2      m0 = (d0 − d2) g0      m1 = (d1 + d2) (g0 + g1 + g2) / 2
//     lower = m3 + m1 − m2      m3 = (d3 − d1) g2      m2 = (d2 − d1) (g0 − g1 + g2) / 2
#pragma once

#include "block/activate.h"

namespace toan {
namespace {

constexpr Index kColours = 3, kRowTaps = 3 * kColours;

// One factor of each of m0 to m3, `step` floats apart.
struct Factors {
  float* data;
  Index step;
  INLINE float* operator[](int product) const { return data + product * step; }
};

inline void transform_lines(const float* d0, Index size, Factors to) {
  const float *d1 = d0 + size, *d2 = d1 + size, *d3 = d2 + size;
  for (Index i = 0; i < size; i += kLanes) {
    const Index count = min(kLanes, size - i);
    const Vec second = load_first(d1 + i, count), third = load_first(d2 + i, count);
    store(to[0] + i, load_first(d0 + i, count) - third);
    store(to[1] + i, second + third);
    store(to[2] + i, third - second);
    store(to[3] + i, load_first(d3 + i, count) - second);
  }
}

inline void transform_rows(const float* g, Factors to) {
  for (Index i = 0; i < to.step; i += kLanes) {
    const Vec g0 = load(g + i), g1 = load(g + to.step + i), g2 = load(g + 2 * to.step + i);
    store(to[0] + i, g0);
    store(to[1] + i, (g0 + g1 + g2) * 0.5f);
    store(to[2] + i, (g0 - g1 + g2) * 0.5f);
    store(to[3] + i, g2);
  }
}

// Adds one tap's products to the sums of a window's two columns.
template <int kVectors>
INLINE void add_tap(Vec (&sums)[2][kVectors], const float* line, const float* weights) {
  UNROLL for (int v = 0; v < kVectors; ++v) {
    Vec weight = load(weights + v * kLanes);
#ifdef __AVX2__
    asm("" : "+v"(weight));  // or GCC loads it again for each column
#endif
    sums[0][v] += line[0] * weight;
    sums[1][v] += line[kColours] * weight;
  }
}

// Writes kVectors vectors of channels for a line of windows. `rows`, `bias` and `out` start at the
// first of these channels.
template <int kVectors>
__attribute__((noinline)) void stem_line(Factors lines, Index windows, Factors rows, Index outputs,
                                         const float* bias, float slope, float* out) {
  for (Index window = 0; window < windows; ++window, out += outputs) {
    const Index first = 2 * kColours * window;
    Vec upper[2][kVectors] = {}, lower[2][kVectors] = {};  // the window's two columns
    auto add_products = [&](int to_upper, int to_lower) INLINED {
      const float *above = rows[to_upper], *below = rows[to_lower];
      UNROLL for (int tap = 0; tap < kRowTaps; ++tap, above += outputs, below += outputs) {
        asm volatile("" : "+r"(above), "+r"(below));  // or GCC copies all weights to the stack
        add_tap(upper, lines[to_upper] + first + tap, above);
        add_tap(lower, lines[to_lower] + first + tap, below);
      }
    };
    add_products(1, 2);
    UNROLL for (int x = 0; x < 2; ++x)
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const Vec m1 = upper[x][v], m2 = lower[x][v];
        upper[x][v] = m1 + m2, lower[x][v] = m1 - m2;
      }
    add_products(0, 3);
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Vec y[4] = {upper[0][v], upper[1][v], lower[0][v], lower[1][v]};
      store(out + v * kLanes, leaky_relu(window_max<4>(y) + load(bias + v * kLanes), slope));
    }
  }
}

// `weights` is [28, O]: three rows of taps, and the bias.
void stem_forward(Floats images, Floats weights, float slope, Floats out, int threads) {
  const Index line = images.shape[2] * kColours, outputs = weights.shape[1];
  const Index height = out.shape[1], width = out.shape[2];
  const Buffer transformed(4 * kRowTaps * outputs);
  const Factors rows{transformed.data, kRowTaps * outputs};
  transform_rows(weights.data, rows);
  const float* bias = weights.data + 3 * kRowTaps * outputs;
  parallel(
      images.shape[0], threads,
      [&](Arena& arena) { return Factors{arena.take(4 * odd_lines(line)), odd_lines(line)}; },
      [=](Index image, Factors lines) {
        for (Index y = 0; y < height; ++y) {
          transform_lines(images.data + (image * images.shape[1] + 2 * y) * line, line, lines);
          float* to = out.data + (image * height + y) * width * outputs;
          for (Index j = 0; j < outputs;) {
            const bool whole = j + kTileColumns <= outputs;
            const auto write = whole ? stem_line<kTileVectors> : stem_line<1>;
            write(lines, width, {rows.data + j, rows.step}, outputs, bias + j, slope, to + j);
            j += whole ? kTileColumns : kLanes;
          }
        }
      });
}

}  // namespace
}  // namespace toan
