// Products of wide matrices. Their right operands and sums are cut into panels of kPanel columns,
// each contiguous: rows of 512 or 640 channels would all fall into a few sets of the L1 cache.
#pragma once

#include "core/gemm.h"

#ifdef TOAN_AMX
#include "core/amx.h"
#endif

namespace toan {
namespace {

#ifdef TOAN_AMX
constexpr bool kAmx = true;
#else
constexpr bool kAmx = false;
struct TileShapes {};
#endif

constexpr Index kPanel = max(kLine, kTileColumns);  // so that a register tile reads memory in order

struct Panels {
  float* data;
  Index panel, row = kPanel;  // floats from one to the next

  INLINE float* at(Index i, Index j) const {
    return data + std::uint64_t(j) / kPanel * panel + i * row + std::uint64_t(j) % kPanel;
  }

  static Panels take(Arena& arena, Index rows, Index columns) {
    const Index panel = (rows + 1) * kPanel;  // an extra row spreads panels over the cache's sets
    return {arena.take(ceil_div(columns, kPanel) * panel), panel};
  }
};

// Makes a right operand [rows, columns]. row(i) points to elements, or is null for zeros.
template <class Row>
void pack(Panels to, Index rows, Index columns, Row row) {
  for (Index i = 0; i < round_up(rows, kPad); i += kPerWord) {
    const Element* from[kPerWord];
    for (int k = 0; k < kPerWord; ++k) from[k] = i + k < rows ? row(i + k) : nullptr;
    for (Index j = 0; j < columns; j += kLanes) {
      Vec x[kPerWord];
      UNROLL for (int k = 0; k < kPerWord; ++k) x[k] = from[k] ? load(from[k] + j) : Vec{};
      store(to.at(i / kPerWord, j), words_of(x));
    }
  }
}

// The same rows as a right operand [columns, rows], with these bits of each word flipped.
template <class Row>
void pack_transposed(Panels to, Index rows, Index columns, Row row, std::uint32_t flip = 0) {
  for (Index i = 0; i < round_up(rows, kPad); i += kLanes) {
    const float* from[kLanes];
    for (int k = 0; k < kLanes; ++k) from[k] = i + k < rows ? as_words(row(i + k)) : nullptr;
    for (Index j = 0; j < words(columns); j += kLanes) {
      Vec square[kLanes];
      UNROLL for (int k = 0; k < kLanes; ++k) square[k] = from[k] ? load(from[k] + j) : Vec{};
      transpose(square);
      float* first = to.at(j, i);
      UNROLL for (int k = 0; k < kLanes; ++k)
          store(first + k * kPanel, Vec(Bits(square[k]) ^ flip));
    }
  }
}

// A long depth is cut into slices that keep the right operand in the L1 cache. A left operand that
// is read down its columns needs a line there for each step too.
constexpr Index kSlice = 128;
inline Index slice_of(Index depth, Left a) {
  const Index most = a.step == 1 ? kSlice * kBlock / kPanel : kSlice;
  return ceil_div(depth, ceil_div(depth, most));
}

// Sets `sums` to the product [rows, depth] × [depth, columns], or adds it to them.
void multiply(Index rows, Index columns, Index depth, Left a, Panels b, Panels sums, bool add) {
  for (Index j = 0; j < columns; j += kPanel) {
    const Index width = min(kPanel, columns - j);
    const Store to{sums.at(0, j), sums.row};
#ifdef TOAN_AMX
    if (add)
      gemm_tiles(rows, width, depth, a, {b.at(0, j), b.row}, Add{to.out, to.row});
    else
      gemm_tiles(rows, width, depth, a, {b.at(0, j), b.row}, to);
#else
    for (Index k = 0, slice = slice_of(depth, a); k < depth; k += slice) {
      const Left left{a.data + k * a.step, a.row, a.step};
      const Right right{b.at(k, j), b.row};
      if (add || k > 0)
        gemm(rows, width, min(slice, depth - k), left, right, AddAhead{{to.out, to.row}});
      else
        gemm(rows, width, min(slice, depth - k), left, right, to);
    }
#endif
  }
}

// As above, but each vector of the result goes to finish(i, j, vector), and `sums` is only scratch.
template <class Finish>
void multiply(Index rows, Index columns, Index depth, Left a, Panels b, Panels sums, bool add,
              Finish finish) {
  for (Index first = 0; first < columns; first += kPanel) {
    const Index width = min(kPanel, columns - first);
    const Panels panel{sums.at(0, add ? first : 0), 0, sums.row};
    // The last slice is finished from the registers. AMX's tiles have to pass through memory.
    const bool whole = !add && depth <= 2 * kSlice;
    Index before = whole ? 0 : depth - slice_of(depth, a);  // the depth that is summed in memory
    if (kAmx) before = depth;
    if (before) multiply(rows, width, before, a, {b.at(0, first), 0, b.row}, panel, add);
    const Left left{a.data + before * a.step, a.row, a.step};
    const Right right{b.at(before, first), b.row};
    if constexpr (kAmx) {
      for (Index i = 0; i < rows; ++i)
        for (Index j = 0; j < width; j += kLanes)
          finish(i, first + j, load(panel.data + i * panel.row + j));
    } else if (whole) {
      gemm(rows, width, depth, left, right,
           [=](Index i, Index j, Vec x) INLINED { finish(i, first + j, x); });
    } else {
      gemm(rows, width, depth - before, left, right, [=](Index i, Index j, Vec x) INLINED {
        finish(i, first + j, x + load(panel.data + i * panel.row + j));
      });
    }
  }
}

}  // namespace
}  // namespace toan
