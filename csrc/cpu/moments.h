// The first two moments of GPBP's inputs, from which its batch norms follow. Only the diagonal
// blocks of `span` channels are made, which hold every group's covariance.
#pragma once

#include "core/gemm.h"
#include "core/tasks.h"

namespace toan {
namespace {

constexpr Index kMomentRows = 64;  // centred at a time, in the L1 cache

// Calls visit(first row, count) on each slice of the owned rows, once it is in `centred`.
template <class Visit>
void for_centred(Floats rows, Floats centre, Range owned, float* centred, Visit visit) {
  const Index c = rows.shape[1];
  for (Index first = owned.begin; first < owned.end; first += kMomentRows) {
    const Index count = min(kMomentRows, owned.end - first);
    for (Index i = 0; i < count; ++i)
      for (Index j = 0; j < c; j += kLanes)
        store(centred + i * c + j, load(rows.data + (first + i) * c + j) - load(centre.data + j));
    visit(first, count);
  }
}

// With x = rows − centre, adds xᵀx and then Σ x to each part of `out`, [parts, c + 1, c].
void group_moments(Floats rows, Floats centre, Index span, Floats out, int threads) {
  const Index c = rows.shape[1], parts = out.shape[0];
  parallel(
      parts, threads, [&](Arena& arena) { return arena.take(kMomentRows * c); },
      [&](Index part, float* x) {
        float* sums = out.data + part * (c + 1) * c;
        for_centred(rows, centre, part_of(rows.shape[0], parts, part), x, [&](Index, Index count) {
          for (Index j = 0; j < c; j += span)
            gemm(span, span, count, {x + j, 1, c}, {x + j, c}, Add{sums + j * c + j, c});
          add_rows(sums + c * c, count, c, {x, c});
        });
      });
}

// out = grad + (rows − mean) · slope + offset.
void group_moments_backward(Floats rows, Floats mean, Index span, Floats slope, Floats offset,
                            Floats grad, Floats out, int threads) {
  const Index c = rows.shape[1];
  parallel(
      threads, threads, [&](Arena& arena) { return arena.take(kMomentRows * c); },
      [&](Index part, float* x) {
        for_centred(rows, mean, part_of(rows.shape[0], threads, part), x,
                    [&](Index first, Index count) {
                      for (Index j = 0; j < c; j += span)
                        gemm(count, span, span, {x + j, c, 1}, {slope.data + j * c + j, c},
                             [c, from = grad.data + first * c + j, to = out.data + first * c + j,
                              shift = offset.data + j](Index i, Index k, Vec v) INLINED {
                               store(to + i * c + k, v + load(shift + k) + load(from + i * c + k));
                             });
                    });
      });
}

}  // namespace
}  // namespace toan
