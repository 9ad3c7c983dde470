// A conv's weights into the Winograd domain, and their gradient out of it.
#pragma once

#include "conv/winograd.h"

namespace toan {
namespace {

template <class Down, class Across>
void transform_planes(const float* from, float* to, Index n) {
  for (Index first = 0; first < n; first += kLine)
    transform<Down, Across>(
        [=](int i, int j) INLINED { return load(from + i * n + first + j); },
        [=](int i, int j, Vec x) INLINED { store(to + i * n + first + j, x); });
}

// [blocks, 9, n] → [blocks, planes, n].
void winograd_weights(Floats taps, Floats out, int threads) {
  const Index planes = out.shape[1], n = taps.shape[2];
  parallel(taps.shape[0], threads, [=](Index block, int) {
    with_winograd(planes, [=](auto down, auto across) {
      transform_planes<typename decltype(down)::Weight, typename decltype(across)::Weight>(
          taps.data + block * 9 * n, out.data + block * planes * n, n);
    });
  });
}

// [parts, blocks, planes, n] → [blocks, 9, n]. The first part is overwritten with the sum of all.
void winograd_weights_backward(Floats parts, Floats dtaps, int threads) {
  const Index blocks = parts.shape[1], planes = parts.shape[2], n = parts.shape[3];
  parallel(blocks, threads, [=](Index block, int) {
    float *sum = parts.data + block * planes * n, *to = dtaps.data + block * 9 * n;
    for (Index part = 1; part < parts.shape[0]; ++part)
      for (Index j = 0; j < planes * n; j += kLanes)
        add_to(sum + j, load(sum + part * blocks * planes * n + j));
    with_winograd(planes, [=](auto down, auto across) {
      transform_planes<typename decltype(down)::WeightAdjoint,
                       typename decltype(across)::WeightAdjoint>(sum, to, n);
    });
  });
}

}  // namespace
}  // namespace toan
