// The transforms of Winograd's F(4×4, 3×3): Y = Aᵀ[(G w Gᵀ) ⊙ (Bᵀ x B)]A makes a 4×4 tile of
// outputs from 6×6 inputs with 36 multiplications in place of 144. The backward pass applies
// the adjoint of each transform.
#pragma once

#include "tasks.h"

namespace toan {
namespace {

// The interpolation points are 0, ±a, ±b and ∞. These two are exact in binary and round less
// than the textbook's 1 and 2.
constexpr float kA = 0.625f, kA2 = kA * kA, kA3 = kA2 * kA;
constexpr float kB = 1.5f, kB2 = kB * kB, kB3 = kB2 * kB;

struct InputTransform {  // Bᵀ
  static constexpr int kIn = 6, kOut = 6;
  static INLINE void apply(const Vec* x, Vec* y) {
    const Vec even_a = x[4] - kB2 * x[2], odd_a = x[3] - kB2 * x[1];
    const Vec even_b = x[4] - kA2 * x[2], odd_b = x[3] - kA2 * x[1];
    y[0] = x[4] - (kA2 + kB2) * x[2] + kA2 * kB2 * x[0];
    y[1] = even_a + kA * odd_a, y[2] = even_a - kA * odd_a;
    y[3] = even_b + kB * odd_b, y[4] = even_b - kB * odd_b;
    y[5] = x[5] - (kA2 + kB2) * x[3] + kA2 * kB2 * x[1];
  }
};

struct InputAdjoint {  // B
  static constexpr int kIn = 6, kOut = 6;
  static INLINE void apply(const Vec* y, Vec* x) {
    const Vec even_a = y[1] + y[2], odd_a = y[1] - y[2], even_b = y[3] + y[4], odd_b = y[3] - y[4];
    x[0] = kA2 * kB2 * y[0];
    x[1] = kA2 * kB2 * y[5] - kA * kB2 * odd_a - kB * kA2 * odd_b;
    x[2] = -(kA2 + kB2) * y[0] - kB2 * even_a - kA2 * even_b;
    x[3] = -(kA2 + kB2) * y[5] + kA * odd_a + kB * odd_b;
    x[4] = y[0] + even_a + even_b;
    x[5] = y[5];
  }
};

struct OutputTransform {  // Aᵀ
  static constexpr int kIn = 6, kOut = 4;
  static INLINE void apply(const Vec* x, Vec* y) {
    const Vec even_a = x[1] + x[2], odd_a = x[1] - x[2], even_b = x[3] + x[4], odd_b = x[3] - x[4];
    y[0] = x[0] + even_a + even_b;
    y[1] = kA * odd_a + kB * odd_b;
    y[2] = kA2 * even_a + kB2 * even_b;
    y[3] = x[5] + kA3 * odd_a + kB3 * odd_b;
  }
};

struct OutputAdjoint {  // A
  static constexpr int kIn = 4, kOut = 6;
  static INLINE void apply(const Vec* y, Vec* x) {
    const Vec even_a = y[0] + kA2 * y[2], odd_a = kA * y[1] + kA3 * y[3];
    const Vec even_b = y[0] + kB2 * y[2], odd_b = kB * y[1] + kB3 * y[3];
    x[0] = y[0], x[5] = y[3];
    x[1] = even_a + odd_a, x[2] = even_a - odd_a;
    x[3] = even_b + odd_b, x[4] = even_b - odd_b;
  }
};

// One over the product of a point's distances to the other finite points.
constexpr float kG0 = 1 / (kA2 * kB2);
constexpr float kGA = 1 / (2 * kA2 * (kA2 - kB2)), kGB = 1 / (2 * kB2 * (kB2 - kA2));

struct WeightTransform {  // G
  static constexpr int kIn = 3, kOut = 6;
  static INLINE void apply(const Vec* w, Vec* y) {
    const Vec even_a = w[0] + kA2 * w[2], even_b = w[0] + kB2 * w[2];
    y[0] = kG0 * w[0], y[5] = w[2];
    y[1] = kGA * (even_a + kA * w[1]), y[2] = kGA * (even_a - kA * w[1]);
    y[3] = kGB * (even_b + kB * w[1]), y[4] = kGB * (even_b - kB * w[1]);
  }
};

struct WeightAdjoint {  // Gᵀ
  static constexpr int kIn = 6, kOut = 3;
  static INLINE void apply(const Vec* y, Vec* w) {
    const Vec even_a = kGA * (y[1] + y[2]), even_b = kGB * (y[3] + y[4]);
    w[0] = kG0 * y[0] + even_a + even_b;
    w[1] = kGA * kA * (y[1] - y[2]) + kGB * kB * (y[3] - y[4]);
    w[2] = y[5] + kA2 * even_a + kB2 * even_b;
  }
};

// Transforms the columns, then the rows, of the square read(i), and calls write(i, vector); both
// count row by row.
template <class Transform, class Read, class Write>
INLINE void transform(Read read, Write write) {
  constexpr int kIn = Transform::kIn, kOut = Transform::kOut;
  Vec half[kOut][kIn], in[kIn], out[kOut];
  UNROLL for (int x = 0; x < kIn; ++x) {
    UNROLL for (int y = 0; y < kIn; ++y) in[y] = read(y * kIn + x);
    Transform::apply(in, out);
    UNROLL for (int y = 0; y < kOut; ++y) half[y][x] = out[y];
  }
  UNROLL for (int y = 0; y < kOut; ++y) {
    Transform::apply(half[y], out);
    UNROLL for (int x = 0; x < kOut; ++x) write(y * kOut + x, out[x]);
  }
}

// [blocks, 9, n] → [blocks, 36, n].
void winograd_weights(Floats taps, Floats out, int threads) {
  const Index n = taps.shape[2];
  parallel(taps.shape[0], threads, [=](Index block, int) {
    const float* from = taps.data + block * 9 * n;
    float* to = out.data + block * 36 * n;
    for (Index j = 0; j < n; j += kLanes)
      transform<WeightTransform>([=](int i) INLINED { return load(from + i * n + j); },
                                 [=](int i, Vec x) INLINED { store(to + i * n + j, x); });
  });
}

// [parts, blocks, 36, n] → [blocks, 9, n]. The first part is overwritten with the sum of all.
void winograd_weights_backward(Floats parts, Floats dtaps, int threads) {
  const Index blocks = dtaps.shape[0], n = dtaps.shape[2];
  parallel(blocks, threads, [=](Index block, int) {
    float* sum = parts.data + block * 36 * n;
    float* to = dtaps.data + block * 9 * n;
    for (Index part = 1; part < parts.shape[0]; ++part)
      for (Index j = 0; j < 36 * n; j += kLanes)
        add_to(sum + j, load(sum + part * blocks * 36 * n + j));
    for (Index j = 0; j < n; j += kLanes)
      transform<WeightAdjoint>([=](int i) INLINED { return load(sum + i * n + j); },
                               [=](int i, Vec x) INLINED { store(to + i * n + j, x); });
  });
}

}  // namespace
}  // namespace toan
