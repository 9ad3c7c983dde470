// The CPU's peak, which the benchmarks compare the kernels with.
#pragma once

#include "core/tasks.h"

namespace toan {
namespace {

// Nothing but independent multiply-adds on registers. `flop` receives how much that was.
void multiply_adds(Index steps, Floats flop, int threads) {
  constexpr int kChains = 12;
  parallel(threads, threads, [=](Index task, int) {
    Vec sums[kChains];
    for (int i = 0; i < kChains; ++i) sums[i] = splat(task + i);
    for (Index step = 0; step < steps; ++step)
      UNROLL for (Vec& sum : sums) sum = sum * 0.5f + 0.25f;
    Vec total = {};
    for (Vec sum : sums) total += sum;
    [[maybe_unused]] volatile float kept = sum_of_lanes(total);
  });
  *flop.data = 2. * kChains * kLanes * steps * threads;
}

}  // namespace
}  // namespace toan
