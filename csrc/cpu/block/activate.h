// What follows a conv in training: batch norm, LeakyReLU and an optional 2×2 max-pool, as one pass
// that saves nothing. `norm` is [3, C]: y = (x − norm[0]) · norm[1] + norm[2].
#pragma once

#include "core/element.h"
#include "core/tasks.h"

namespace toan {
namespace {

template <int kCount>
INLINE Vec window_max(const Vec* y) {
  if constexpr (kCount == 1)
    return y[0];
  else
    return pool_max(pool_max(y[0], y[1]), pool_max(y[2], y[3]));
}

// The gradient of leaky_relu(max(y)). As in PyTorch, the first of equal maxima takes all of it.
template <int kCount>
INLINE void window_gradient(const Vec* y, Vec grad, float slope, Vec* dy) {
  const Vec top = window_max<kCount>(y);
  grad = top <= 0 ? grad * slope : grad;
  UNROLL for (int i = 0; i < kCount - 1; ++i) {
    dy[i] = y[i] == top ? grad : Vec{};
    grad = y[i] == top ? Vec{} : grad;
  }
  dy[kCount - 1] = grad;
}

// One vector of channels of a pooling window, or of one position where there is no pool.
template <int kSide>
struct Window {
  static constexpr int kCount = kSide * kSide;
  Index channel, in[kCount], out;  // offsets into the maps and into the result
  Vec centred[kCount], y[kCount];
};

template <int kSide, class Visit>
INLINE void for_windows(const Elements maps, const float* norm, Index map, Index row, Visit visit) {
  const Index height = maps.shape[1], width = maps.shape[2], c = maps.shape[3];
  for (Index x = 0; x < width / kSide; ++x)
    for (Index j = 0; j < c; j += kLanes) {
      Window<kSide> w;
      w.channel = j;
      w.out = ((map * (height / kSide) + row) * (width / kSide) + x) * c + j;
      UNROLL for (int i = 0; i < w.kCount; ++i) {
        w.in[i] =
            ((map * height + row * kSide + i / kSide) * width + x * kSide + i % kSide) * c + j;
        w.centred[i] = load(maps.data + w.in[i]) - load(norm + j);
        w.y[i] = w.centred[i] * load(norm + c + j) + load(norm + 2 * c + j);
      }
      visit(w);
    }
}

template <class Visit>
INLINE void for_windows(Elements maps, Floats norm, bool pool, Index map, Visit visit) {
  for (Index row = 0; row < maps.shape[1] / (pool ? 2 : 1); ++row)
    if (pool)
      for_windows<2>(maps, norm.data, map, row, visit);
    else
      for_windows<1>(maps, norm.data, map, row, visit);
}

// Each map's mean and its sum of squares about that mean: [N, H, W, C] → [N, 2, C].
void channel_moments(Elements maps, Floats out, int threads) {
  const Index height = maps.shape[1], width = maps.shape[2], c = maps.shape[3];
  parallel(maps.shape[0], threads, [=](Index map, int) {
    float *mean = out.data + map * 2 * c, *squares = mean + c;
    auto sum_to = [=](float* total, auto term) {
      zero(total, c);
      for (Index row = map * height; row < (map + 1) * height; ++row)
        for (Index j = 0; j < c; j += kLanes) {
          Vec sum = {};
          for (Index x = 0; x < width; ++x)
            sum += term(load(maps.data + (row * width + x) * c + j), j);
          add_to(total + j, sum);
        }
    };
    const float share = 1.f / (height * width);
    sum_to(mean, [=](Vec x, Index) { return x * share; });
    sum_to(squares, [=](Vec x, Index j) { return (x - load(mean + j)) * (x - load(mean + j)); });
  });
}

void activate_forward(Elements maps, Floats norm, float slope, bool pool, Elements out,
                      int threads) {
  parallel(maps.shape[0], threads, [=](Index map, int) {
    for_windows(maps, norm, pool, map, [=](auto w) INLINED {
      store(out.data + w.out, leaky_relu(window_max<decltype(w)::kCount>(w.y), slope));
    });
  });
}

// Each map's Σ dy and Σ dy · (x − mean): [N, 2, C].
void activate_sums(Elements maps, Floats norm, float slope, bool pool, Elements grad,
                   Floats out, int threads) {
  const Index c = maps.shape[3];
  parallel(maps.shape[0], threads, [=](Index map, int) {
    float* sums = out.data + map * 2 * c;
    zero(sums, 2 * c);
    for_windows(maps, norm, pool, map, [=](auto w) INLINED {
      Vec dy[decltype(w)::kCount], plain = {}, weighted = {};
      window_gradient<decltype(w)::kCount>(w.y, load(grad.data + w.out), slope, dy);
      UNROLL for (int i = 0; i < w.kCount; ++i) plain += dy[i], weighted += dy[i] * w.centred[i];
      add_to(sums + w.channel, plain), add_to(sums + c + w.channel, weighted);
    });
  });
}

// dx = norm[1] · (dy − means[0] − (x − mean) · means[1]), also where the pool dropped x.
void activate_backward(Elements maps, Floats norm, float slope, bool pool, Elements grad,
                       Floats means, Elements dmaps, int threads) {
  const Index height = maps.shape[1], width = maps.shape[2], c = maps.shape[3];
  auto write = [=](Index at, Index j, Vec centred, Vec dy) INLINED {
    const Vec through_statistics = load(means.data + j) + centred * load(means.data + c + j);
    store(dmaps.data + at, load(norm.data + c + j) * (dy - through_statistics));
  };
  parallel(maps.shape[0], threads, [=](Index map, int) {
    for_windows(maps, norm, pool, map, [=](auto w) INLINED {
      Vec dy[decltype(w)::kCount];
      window_gradient<decltype(w)::kCount>(w.y, load(grad.data + w.out), slope, dy);
      UNROLL for (int i = 0; i < w.kCount; ++i) write(w.in[i], w.channel, w.centred[i], dy[i]);
    });
    if (!pool) return;
    const Index pooled_height = height / 2 * 2, pooled_width = width / 2 * 2;
    for (Index y = 0; y < height; ++y)  // an odd last row and column
      for (Index x = y < pooled_height ? pooled_width : 0; x < width; ++x)
        for (Index j = 0; j < c; j += kLanes) {
          const Index at = ((map * height + y) * width + x) * c + j;
          write(at, j, load(maps.data + at) - load(norm.data + j), Vec{});
        }
  });
}

}  // namespace
}  // namespace toan
