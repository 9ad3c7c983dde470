// Moving the channels of maps last, which PyTorch does one element at a time.
#pragma once

#include "core/tasks.h"

namespace toan {
namespace {

// Elements of 16 bits pass through the transposition one to a lane, with their bits unchanged.
typedef std::int16_t Shorts __attribute__((vector_size(2 * kLanes), aligned(2)));

INLINE Vec load(const std::int16_t* from) {
  return Vec(__builtin_convertvector(*reinterpret_cast<const Shorts*>(from), Mask));
}

INLINE void store(std::int16_t* to, Vec x) {
  *reinterpret_cast<Shorts*>(to) = __builtin_convertvector(Mask(x), Shorts);
}

// [N, channels, positions] → [N, positions, channels], with at least kLine of both. The last square
// of each side overlaps the one before it.
template <class T>
void move_channels_last(Array<T> maps, Array<T> out, int threads) {
  const Index count = maps.shape[0], channels = maps.shape[1], positions = maps.shape[2];
  const Index parts = min(count, 4 * threads);
  parallel(parts, threads, [=](Index part, int) {
    const Range owned = part_of(count, parts, part);
    for (Index map = owned.begin; map < owned.end; ++map)
      for (Index line = 0; line < channels; line += kLine)
        for (Index first = 0; first < positions; first += kLanes) {
          const Index i = min(first, positions - kLanes), j = min(line, channels - kLine);
          const T* from = maps.data + (map * channels + j) * positions + i;
          T* to = out.data + (map * positions + i) * channels + j;
          for (Index v = 0; v < kLine; v += kLanes) {
            Vec square[kLanes];
            UNROLL for (int k = 0; k < kLanes; ++k) square[k] = load(from + (v + k) * positions);
            transpose(square);
            UNROLL for (int k = 0; k < kLanes; ++k) store(to + k * channels + v, square[k]);
          }
        }
  });
}

constexpr auto channels_last = move_channels_last<float>;
constexpr auto channels_last_16_bits = move_channels_last<std::int16_t>;

}  // namespace
}  // namespace toan
