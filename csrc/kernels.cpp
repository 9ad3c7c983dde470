// All kernels for one instruction set, which TOAN_ISA names. Everything in the headers has
// internal linkage and uses no standard template, so no code leaks from one set into another.
#include "moments.h"
#include "relation.h"
#include "stem.h"

namespace toan {
namespace {

// Nothing but independent multiply-adds on registers, to measure the peak. Returns the FLOP done.
double multiply_adds(Index steps, int threads) {
  constexpr int kChains = 12;
  parallel(threads, threads, [=](Index task, int) {
    Vec sums[kChains];
    for (int i = 0; i < kChains; ++i) sums[i] = splat(task + i);
    for (Index step = 0; step < steps; ++step)
      UNROLL for (Vec& sum : sums) sum = sum * 0.5f + 0.25f;
    Vec total = {};
    for (Vec sum : sums) total += sum;
    [[maybe_unused]] volatile float kept = total[0] + total[kLanes - 1];
  });
  return 2. * kChains * kLanes * steps * threads;
}

}  // namespace

const Kernels TOAN_ISA = {
    attention_forward, attention_backward,     relation_forward, relation_backward,
    group_moments,     group_moments_backward, winograd_weights, winograd_weights_backward,
    conv_forward,      conv_backward,          stem_moments,     stem_forward,
    stem_backward,     channel_moments,        activate_forward, activate_sums,
    activate_backward, multiply_adds,
};

}  // namespace toan
