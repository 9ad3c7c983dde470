// The product of gemm.h on AMX tiles. It works in whole blocks of 32 rows, 32 columns and 16 words
// of depth, so all three matrices have room for that, and both operands are zero past the depth.
#pragma once

#include <type_traits>

#include "core/gemm.h"

namespace toan {
namespace {

// Makes all eight tiles 16 rows of 64 bytes while it lives. PyTorch uses the same threads' tiles.
class TileShapes {
 public:
  TileShapes() {
    static constexpr Shapes kFull{
        1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    asm volatile("sttilecfg %0; ldtilecfg %1" : "=m"(before_) : "m"(kFull));
  }
  TileShapes(const TileShapes&) = delete;
  ~TileShapes() { asm volatile("ldtilecfg %0" : : "m"(before_)); }

 private:
  struct alignas(64) Shapes {
    std::uint8_t palette, reserved[15];
    std::uint16_t bytes[16];
    std::uint8_t rows[16];
  } before_;
};

// `to` is a Store or an Add, and a.step is 1. The whole depth is `runs` times `depth`: they follow
// each other in b, and are `gap` words apart in a.
template <class To>
void gemm_tiles(Index rows, Index columns, Index depth, Left a, Right b, To to, Index runs = 1,
                Index gap = 0) {
  asm volatile("" ::: "memory");  // GCC doesn't know that tile loads read memory
  const Index a_bytes = 4 * a.row, b_bytes = 4 * b.step, bytes = 4 * to.row;
  for (Index i = 0; i < rows; i += 32)
    for (Index j = 0; j < columns; j += 32) {
      float *upper = to.out + i * to.row + j, *lower = upper + 16 * to.row;
      if constexpr (std::is_same_v<To, Add>) {
        _tile_loadd(0, upper, bytes);
        _tile_loadd(1, upper + 16, bytes);
        _tile_loadd(2, lower, bytes);
        _tile_loadd(3, lower + 16, bytes);
      } else {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
      }
      for (Index run = 0; run < runs; ++run)
        for (Index k = 0; k < depth; k += 16) {
          const float* left = a.data + i * a.row + run * gap + k;
          const float* right = b.data + (run * depth + k) * b.step + j;
          _tile_loadd(4, left, a_bytes);
          _tile_loadd(6, right, b_bytes);
          _tile_dpbf16ps(0, 4, 6);
          _tile_loadd(7, right + 16, b_bytes);
          _tile_dpbf16ps(1, 4, 7);
          _tile_loadd(5, left + 16 * a.row, a_bytes);
          _tile_dpbf16ps(2, 5, 6);
          _tile_dpbf16ps(3, 5, 7);
        }
      _tile_stored(0, upper, bytes);
      _tile_stored(1, upper + 16, bytes);
      _tile_stored(2, lower, bytes);
      _tile_stored(3, lower + 16, bytes);
    }
  asm volatile("" ::: "memory");
}

}  // namespace
}  // namespace toan
