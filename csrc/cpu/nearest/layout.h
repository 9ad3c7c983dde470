// Where the rows, keys and results of a Search lie. A row is one position of one query. Rows and
// keys are counted over all batches of the whole call, of which the Search may hold only a piece.
#pragma once

#include "core/tasks.h"

namespace toan {
namespace {

constexpr Index kTile = 64;  // rows that are searched together: one bit each in a 64-bit mask
constexpr Index kPageBytes = 4096;  // the CPU's own prefetcher stops at the end of a page
constexpr Index kMostEstimatedK = 32;  // beyond it, the filter goes by earlier scores alone

// A mask of 1 to 64 bits.
constexpr std::uint64_t first_bits(Index count) { return ~std::uint64_t(0) >> (64 - count); }

// Calls visit(i) for each bit i that is set, lowest first.
template <class Visit>
INLINE void for_set_bits(std::uint64_t mask, Visit visit) {
  for (; mask != 0; mask &= mask - 1) visit(__builtin_ctzll(mask));
}

INLINE std::uint32_t bits_of(const float* x) {
  std::uint32_t bits;
  __builtin_memcpy(&bits, x, sizeof bits);
  return bits;
}

constexpr Range overlap(Range a, Range b) {
  const Index begin = max(a.begin, b.begin);
  return {begin, max(begin, min(a.end, b.end))};
}

struct Layout : Search {
  const Index d = query.shape[1], ways = offsets.shape[0] - 1;
  const Range all_rows{first_row, first_row + query.shape[0]};
  const Range all_keys{first_key, first_key + (key.data ? key.shape : half_key.shape)[0]};

  // The batches that have both rows and keys here.
  Range batches() const {
    return overlap({all_rows.begin / batch_rows, ceil_div(all_rows.end, batch_rows)},
                   {all_keys.begin / batch_keys, ceil_div(all_keys.end, batch_keys)});
  }

  Range rows_of(Index batch) const {
    return overlap(all_rows, {batch * batch_rows, (batch + 1) * batch_rows});
  }

  Range keys_of(Index batch) const {
    return overlap(all_keys, {batch * batch_keys, (batch + 1) * batch_keys});
  }

  // All of a class's keys, also those outside this piece. A result's index counts from the first.
  Range class_keys(Index batch, Index way) const {
    const Index first = batch * batch_keys;
    return {first + offsets.data[way] * key_area, first + offsets.data[way + 1] * key_area};
  }

  // The classes that may have some of these keys.
  Range ways_of(Index batch, Range keys) const {
    // How many classes pass the test, which the first few do.
    auto count = [&](auto test) {
      Index low = 0, high = ways;
      while (low < high) {
        const Index middle = (low + high) / 2;
        test(class_keys(batch, middle)) ? low = middle + 1 : high = middle;
      }
      return low;
    };
    return {count([&](Range own) { return own.end <= keys.begin; }),
            count([&](Range own) { return own.begin < keys.end; })};
  }

  const float* query_at(Index row) const { return query.data + (row - first_row) * d; }
  const float* key_at(Index index) const { return key.data + (index - first_key) * d; }
  bool present(Index index) const { return !key_mask.data || key_mask.data[index]; }

  // Sets where each row's results for class 0 start in [B, P, C, n, k].
  void find_places(Range rows, Index* places) const {
    Index image = rows.begin / query_area, position = rows.begin % query_area;
    for (Index i = 0; i < rows.size(); ++i) {
      places[i] = (image * ways * query_area + position) * k;
      if (++position == query_area) {
        position = 0;
        ++image;
      }
    }
  }

  // Tasks with other blocks of the same class update the same results, under this lock.
  Index lock_of(Range tile, Index way) const { return tile.begin / kTile * ways + way; }

  // What to add to those places for another class.
  Index class_shift(Index way) const { return way * query_area * k; }
};

}  // namespace
}  // namespace toan
