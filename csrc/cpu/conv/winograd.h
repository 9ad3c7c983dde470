// The transforms of Winograd's F(m, 3): Aᵀ[(G w) ⊙ (Bᵀ x)] makes m outputs from m + 2 inputs with
// m + 2 multiplications in place of 3m. A tile applies one m down and one across. The backward pass
// applies the adjoint of each transform.
//
// The interpolation points are 0, m/2 pairs ±p, and ∞, in that order. A pair's two rows share
// their even and odd halves, so each transform is those halves, their sum and their difference.
#pragma once

#include "core/tasks.h"

namespace toan {
namespace {

template <int kPairs>
struct Coefficients {
  float power[kPairs][2 * kPairs] = {};  // p^k
  float all[kPairs + 1] = {};            // of t^k in the product of (t − p²) over all pairs
  float others[kPairs][kPairs] = {};     // the same without one pair
  float weight[kPairs] = {};  // 1 / the product of p's differences from the other points

  constexpr Coefficients() {
    // Multiples of 1/8, so exact in binary. They magnify rounding within 1% of the best such set.
    constexpr double kPoints[3][4] = {{0.625, 1.5}, {0.5, 1, 2}, {0.375, 0.875, 1.25, 2.5}};
    const double* p = kPoints[kPairs - 2];
    for (int without = -1; without < kPairs; ++without) {  // the pair left out, or −1 for none
      double product[kPairs + 1] = {1}, distances = 1;
      for (int i = 0; i < kPairs; ++i) {
        if (i == without) continue;
        for (int k = kPairs; k >= 0; --k)
          product[k] = (k ? product[k - 1] : 0) - p[i] * p[i] * product[k];
        if (without >= 0) distances *= p[without] * p[without] - p[i] * p[i];
      }
      if (without < 0) {
        for (int k = 0; k <= kPairs; ++k) all[k] = product[k];
      } else {
        for (int k = 0; k < kPairs; ++k) others[without][k] = product[k];
        weight[without] = 1 / (2 * p[without] * p[without] * distances);
      }
    }
    for (int i = 0; i < kPairs; ++i)
      for (int k = 0; k < 2 * kPairs; ++k) power[i][k] = k ? power[i][k - 1] * p[i] : 1;
  }
};

template <int kSize>
struct Winograd {
  static constexpr int kTile = kSize, kSide = kTile + 2, kLast = kSide - 1, kPairs = kTile / 2;
  static constexpr Coefficients<kPairs> c{};

  static INLINE void butterfly(Vec even, Vec odd, Vec* pair) {
    pair[0] = even + odd, pair[1] = even - odd;
  }

  struct Input {  // Bᵀ
    static constexpr int kIn = kSide, kOut = kSide;
    static INLINE void apply(const Vec* x, Vec* y) {
      y[0] = x[kTile], y[kLast] = x[kLast];
      UNROLL for (int i = 0; i < kPairs; ++i) {
        y[0] += c.all[i] * x[2 * i], y[kLast] += c.all[i] * x[2 * i + 1];
        Vec even = x[kTile], odd = x[kTile - 1];
        UNROLL for (int k = 0; k < kPairs - 1; ++k)
          even += c.others[i][k] * x[2 * k + 2], odd += c.others[i][k] * x[2 * k + 1];
        butterfly(even, c.power[i][1] * odd, y + 1 + 2 * i);
      }
    }
  };

  struct InputAdjoint {  // B
    static constexpr int kIn = kSide, kOut = kSide;
    static INLINE void apply(const Vec* y, Vec* x) {
      UNROLL for (int k = 0; k <= kPairs; ++k)
        x[2 * k] = c.all[k] * y[0], x[2 * k + 1] = c.all[k] * y[kLast];
      UNROLL for (int i = 0; i < kPairs; ++i) {
        const Vec even = y[1 + 2 * i] + y[2 + 2 * i], odd = y[1 + 2 * i] - y[2 + 2 * i];
        UNROLL for (int k = 0; k < kPairs; ++k) {
          x[2 * k + 2] += c.others[i][k] * even;
          x[2 * k + 1] += c.others[i][k] * c.power[i][1] * odd;
        }
      }
    }
  };

  struct Output {  // Aᵀ
    static constexpr int kIn = kSide, kOut = kTile;
    static INLINE void apply(const Vec* x, Vec* y) {
      UNROLL for (int i = 0; i < kPairs; ++i) {
        Vec halves[2];
        butterfly(x[1 + 2 * i], x[2 + 2 * i], halves);
        UNROLL for (int k = 0; k < kTile; ++k)
          y[k] = i ? y[k] + c.power[i][k] * halves[k % 2] : c.power[i][k] * halves[k % 2];
      }
      y[0] += x[0], y[kTile - 1] += x[kLast];
    }
  };

  struct OutputAdjoint {  // A
    static constexpr int kIn = kTile, kOut = kSide;
    static INLINE void apply(const Vec* y, Vec* x) {
      x[0] = y[0], x[kLast] = y[kTile - 1];
      UNROLL for (int i = 0; i < kPairs; ++i) {
        Vec halves[2] = {y[0], c.power[i][1] * y[1]};
        UNROLL for (int k = 2; k < kTile; ++k) halves[k % 2] += c.power[i][k] * y[k];
        butterfly(halves[0], halves[1], x + 1 + 2 * i);
      }
    }
  };

  struct Weight {  // G
    static constexpr int kIn = 3, kOut = kSide;
    static INLINE void apply(const Vec* w, Vec* y) {
      y[0] = 1 / c.all[0] * w[0], y[kLast] = w[2];
      UNROLL for (int i = 0; i < kPairs; ++i)
        butterfly(c.weight[i] * (w[0] + c.power[i][2] * w[2]), c.weight[i] * c.power[i][1] * w[1],
                  y + 1 + 2 * i);
    }
  };

  struct WeightAdjoint {  // Gᵀ
    static constexpr int kIn = kSide, kOut = 3;
    static INLINE void apply(const Vec* y, Vec* w) {
      w[0] = 1 / c.all[0] * y[0], w[1] = Vec{}, w[2] = y[kLast];
      UNROLL for (int i = 0; i < kPairs; ++i) {
        Vec halves[2];
        butterfly(y[1 + 2 * i], y[2 + 2 * i], halves);
        UNROLL for (int k = 0; k < 3; ++k) w[k] += c.weight[i] * c.power[i][k] * halves[k % 2];
      }
    }
  };
};

// Calls visit(down, across) with the Winograd of each side of the tile that has this many planes.
template <class Visit>
INLINE void with_winograd(Index planes, Visit visit) {
  if (planes == 36) visit(Winograd<4>{}, Winograd<4>{});
  if (planes == 60) visit(Winograd<4>{}, Winograd<8>{});
  if (planes == 64) visit(Winograd<6>{}, Winograd<6>{});
}

// Calls write(i, j, vector) on the transform of the vectors read(i, j), for one line of channels.
template <class Transform, class Read, class Write>
INLINE void transform_side(Read read, Write write) {
  UNROLL for (int j = 0; j < kLine; j += kLanes) {
    Vec in[Transform::kIn], out[Transform::kOut];
    UNROLL for (int i = 0; i < Transform::kIn; ++i) in[i] = read(i, j);
    Transform::apply(in, out);
    UNROLL for (int i = 0; i < Transform::kOut; ++i) write(i, j, out[i]);
  }
}

// With 16 registers, a whole tile unrolled is too long for the cache of decoded instructions.
#ifdef __AVX512F__
#define UNROLL_TILE UNROLL
#else
#define UNROLL_TILE _Pragma("GCC unroll 1")
#endif

// The same for the columns and then the rows of a tile, where i counts row by row.
template <class Down, class Across, class Read, class Write>
INLINE void transform(Read read, Write write) {
  Vec half[Down::kOut][Across::kIn][kLine / kLanes];
  UNROLL_TILE for (int x = 0; x < Across::kIn; ++x)
    transform_side<Down>([&](int y, int j) INLINED { return read(y * Across::kIn + x, j); },
                         [&](int y, int j, Vec v) INLINED { half[y][x][j / kLanes] = v; });
  UNROLL_TILE for (int y = 0; y < Down::kOut; ++y)
    transform_side<Across>([&](int x, int j) INLINED { return half[y][x][j / kLanes]; },
                           [&](int x, int j, Vec v) INLINED { write(y * Across::kOut + x, j, v); });
}

}  // namespace
}  // namespace toan
