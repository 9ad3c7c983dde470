// The matrix product behind every kernel. It packs nothing: callers keep their operands in cache,
// and do their elementwise work on each vector of the result as it leaves the registers.
#pragma once

#include "core/element.h"
#include "core/tasks.h"

namespace toan {
namespace {

// Read one float at a time, so any strides will do: (i, k) is data[i * row + k * step].
struct Left {
  const float* data;
  Index row, step;
};

// Read in vectors: (k, j) is data[k * step + j].
struct Right {
  const float* data;
  Index step;
};

// `finish` is taken by value so that the compiler knows that its stores don't change its captures.
template <int kRows, int kVectors, class Finish>
INLINE void gemm_tile(Index i, Index j, Index depth, Left a, Right b, Finish finish) {
  Vec sums[kRows][kVectors] = {};
  const float* left = a.data + i * a.row;
  const float* right = b.data + j;
  do {
    Vec columns[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = load(right + v * kLanes);
    UNROLL for (int r = 0; r < kRows; ++r) {
      const float x = left[r * a.row];
      UNROLL for (int v = 0; v < kVectors; ++v) multiply_add(sums[r][v], x, columns[v]);
    }
    left += a.step, right += b.step;
  } while (--depth);
  // Hides i and j from GCC, which would otherwise keep a counter on the stack for each address that
  // `finish` derives from them.
  asm("" : "+r"(i), "+r"(j));
  // j is a multiple of kTileColumns already. Saying so makes `starts_line` a constant in `finish`.
  j &= ~(kTileColumns - 1);
  UNROLL for (int r = 0; r < kRows; ++r)
    UNROLL for (int v = 0; v < kVectors; ++v) finish(i + r, j + v * kLanes, sums[r][v]);
}

// Takes kRows rows across the columns, which are one tile or several whole ones.
template <int kRows, int kVectors, class Finish>
INLINE void gemm_band(Index i, Range columns, Index depth, Left a, Right b, Finish finish) {
  constexpr bool kSeveral = kVectors == kTileVectors && kTileColumns < kBlock;
  Index j = columns.begin;
  do gemm_tile<kRows, kVectors>(i, j, depth, a, b, finish);
  while (kSeveral && (j += kTileColumns) < columns.end);
}

template <int kVectors, class Finish>
__attribute__((noinline)) void gemm_panel(Index rows, Range columns, Index depth, Left a, Right b,
                                          Finish finish) {
  // Hiding the FMA's latency takes 8 accumulators.
  constexpr int kRows = kVectors == 1 ? 8 : kTileRows;
  Index i = 0;
  for (; i + kRows <= rows; i += kRows) gemm_band<kRows, kVectors>(i, columns, depth, a, b, finish);
  if (i + 4 <= rows) {
    gemm_band<4, kVectors>(i, columns, depth, a, b, finish);
    i += 4;
  }
  if (i + 2 <= rows) {
    gemm_band<2, kVectors>(i, columns, depth, a, b, finish);
    i += 2;
  }
  if (i < rows) gemm_band<1, kVectors>(i, columns, depth, a, b, finish);
}

// Calls finish(i, j, vector) for each vector of the product [rows, depth] × [depth, columns].
// `columns` is a multiple of kLanes, and `depth` is a positive number of words.
template <class Finish>
void gemm(Index rows, Index columns, Index depth, Left a, Right b, Finish finish) {
  const Index whole = columns / kTileColumns * kTileColumns, vectors = (columns - whole) / kLanes;
  for (Index j = 0; j < whole; j += kBlock)
    gemm_panel<kTileVectors>(rows, {j, min(whole, j + kBlock)}, depth, a, b, finish);
  if (vectors == 1) gemm_panel<1>(rows, {whole, columns}, depth, a, b, finish);
  if constexpr (kTileVectors == 4) {
    if (vectors == 2) gemm_panel<2>(rows, {whole, columns}, depth, a, b, finish);
    if (vectors == 3) gemm_panel<3>(rows, {whole, columns}, depth, a, b, finish);
  }
}

struct Store {
  float* out;
  Index row;
  INLINE void operator()(Index i, Index j, Vec x) const { store(out + i * row + j, x); }
};

struct Add {
  float* out;
  Index row;
  INLINE void operator()(Index i, Index j, Vec x) const { add_to(out + i * row + j, x); }
};

// An Add to sums that may have left the cache.
struct AddAhead : Add {
  INLINE void operator()(Index i, Index j, Vec x) const {
    prefetch_for_tile(out + (i + 2 * kTileRows) * row + j);
    Add::operator()(i, j, x);
  }
};

// Adds the sum of b's rows to `out`.
inline void add_rows(float* out, Index rows, Index columns, Right b) {
  const float one = 1;
  gemm(1, columns, rows, {&one, 0, 0}, b, Add{out, 0});
}

}  // namespace
}  // namespace toan
