// GPBP and an unpadded 3×3 conv of Z in bfloat16 on AMX tiles, where the direct conv beats
// Winograd's in float32. U and V are still applied in float32.
//
// A map's positions form one row axis, as wide as Z also for the outputs, so that a tap is a shift
// of the rows. The two outputs that wrap around each line are dropped, and their gradient is zero.
// The taps are right operands of 32 columns, [blocks, panels, 9 · words, 32]: Z's channels by the
// outputs in the forward pass, and the outputs by Z's channels, taps reversed, in the backward
// pass.
#pragma once

#include "core/amx.h"
#include "gpbp/relation.h"

namespace toan {
namespace {

constexpr Index kDirectMaps = 5;  // share V·query and each block of taps, within the L2 cache

struct Direct {
  Maps z;
  Index outputs;
  Index area = z.height * z.width;
  Index reach = 2 * z.width + 2;                         // rows from the first tap to the last
  Index rows = round_up(area - reach, kPad);             // of outputs
  Index room = round_up(area, kPad) + 2 * kPad + reach;  // rows enough for any shifted tile

  // Calls visit(row, offset in [maps, h − 2, w − 2, O]) on each output of a map.
  template <class Visit>
  void for_outputs(Index map, Visit visit) const {
    const Index height = z.height - 2, width = z.width - 2;
    for (Index y = 0; y < height; ++y)
      for (Index x = 0; x < width; ++x)
        visit(y * z.width + x, ((map * height + y) * width + x) * outputs);
  }

  // [count, channels] → [count, columns]. A line's three taps read consecutive rows: one run.
  template <class To>
  void convolve(const Element* from, Index count, Index channels, Elements taps, Index block,
                To to) const {
    const Index row = words(channels), panels = taps.shape[1];
    for (Index panel = 0; panel < panels; ++panel)
      gemm_tiles(count, kPad, 3 * row, {as_words(from), row, 1},
                 {as_words(taps.data) + (block * panels + panel) * 9 * row * kPad, kPad},
                 To{to.out + panel * kPad, to.row}, 3, z.width * row);
  }
};

void gpbp_direct_forward(Floats prototypes, Bilinear in, Elements taps, Floats bias, Elements out,
                         int threads) {
  const Direct conv{relation_shape(in, out.shape[1]), out.shape[4]};
  const Index o = conv.outputs, maps = min(kDirectMaps, ceil_div(conv.z.count, threads));
  struct Scratch {
    Relation relation;
    Element* z;
    float* sums;
  };
  parallel(
      ceil_div(conv.z.count, maps), threads,
      [&](Arena& arena) {
        return Scratch{{prototypes, in, out.shape[1], {maps, conv.area}, arena},
                       arena.take<Element>(conv.room * kBlock),
                       arena.take(maps * conv.rows * o)};
      },
      [&](Index task, Scratch& own) {
        const TileShapes shapes;
        const Range owned{task * maps, min(conv.z.count, (task + 1) * maps)};
        own.relation.begin({owned, {0, conv.area}});
        for (Index block = 0; block < conv.z.blocks(); ++block)
          for (Index map = owned.begin; map < owned.end; ++map) {
            if (conv.z.block_width(block) < kBlock) zero(own.z, conv.area * kBlock);
            own.relation.write(map, block, own.z, kBlock);
            float* sums = own.sums + (map - owned.begin) * conv.rows * o;
            if (block == 0)
              conv.convolve(own.z, conv.rows, kBlock, taps, block, Store{sums, o});
            else
              conv.convolve(own.z, conv.rows, kBlock, taps, block, Add{sums, o});
            if (block + 1 == conv.z.blocks())
              conv.for_outputs(map, [&](Index row, Index at) {
                for (Index j = 0; j < o; j += kLanes)
                  store(out.data + at + j, load(sums + row * o + j) + load(bias.data + j));
              });
          }
      });
}

// The gradient of the outputs of a few maps, in the forms that the two products read.
class DirectGradient {
 public:
  DirectGradient(const Direct& conv, Arena& arena)
      : conv_(conv),
        o_(conv.outputs),
        depth_(round_up(conv.area - conv.reach + 1, kPad)),
        line_(kPerWord * odd_lines(words(depth_))),
        size_(o_ * (conv.room + 2 * line_)),
        forms_(arena.take<Element>(kDirectMaps * size_)),
        z_(arena.take(words(conv.room) * kBlock)),
        dz_(arena.take(conv.room * kBlock)) {}

  // Zeros the margins, which nothing writes later.
  void clear() const { zero(forms_, kDirectMaps * size_), zero(z_, words(conv_.room) * kBlock); }

  void take(Index slot, Elements grad, Index map) const {
    Element *rows = forms_ + slot * size_ + conv_.reach * o_, *even = columns(slot, 0);
    Element* odd = columns(slot, 1) + 1;
    conv_.for_outputs(map, [=, o = o_, line = line_](Index row, Index at) {
      __builtin_memcpy(rows + row * o, grad.data + at, o * sizeof(Element));
      for (Index j = 0; j < o; ++j) even[j * line + row] = odd[j * line + row] = grad.data[at + j];
    });
  }

  // Adds to one block's dtaps [9, O, 64], and returns the gradient of that block of Z.
  Plane backward(Index slot, Plane z, Elements taps, Index block, float* dtaps) const {
    const Index width = conv_.z.block_width(block), panel = words(conv_.room) * kPad;
    for (Index i = 0; i < conv_.area; i += 2)
      for (Index j = 0; j < width; j += kLanes) {
        const float* at = z.data + i * z.stride + j;
        store(z_ + j / kPad * panel + i / 2 * kPad + j % kPad,
              words_of({load(at), i + 1 < conv_.area ? load(at + z.stride) : Vec{}}));
      }
    // In this order, both operands stay in the L1 cache from one tap to the next.
    for (Index j = 0; j < width; j += kPad)
      for (Index i = 0; i < o_; i += kPad)
        for (Index parity = 0; parity < 2; ++parity)
          for (Index tap = 0; tap < 9; ++tap)
            if (const Index shift = tap / 3 * conv_.z.width + tap % 3; shift % 2 == parity)
              gemm_tiles(kPad, kPad, words(depth_),
                         {as_words(columns(slot, parity) + i * line_), words(line_), 1},
                         {z_ + j / kPad * panel + shift / 2 * kPad, kPad},
                         Add{dtaps + (tap * o_ + i) * kBlock + j, kBlock});
    conv_.convolve(forms_ + slot * size_, conv_.area, o_, taps, block, Store{dz_, kBlock});
    return {dz_, kBlock};
  }

 private:
  const Direct& conv_;
  const Index o_, depth_, line_, size_;
  Element* const forms_;  // of each map: [row, O] after a margin of `reach`, then two `columns`
  float *const z_, *const dz_;

  // [O, row]. Z's words pair its rows, so a tap with an odd shift reads a copy moved on by one.
  Element* columns(Index slot, Index parity) const {
    return forms_ + slot * size_ + o_ * (conv_.room + parity * line_);
  }
};

// to.conv is [parts, blocks, 9, O, 64].
void gpbp_direct_backward(Floats prototypes, Bilinear in, Elements taps, Elements grad,
                          BilinearGradients to, int threads) {
  const Direct conv{relation_shape(in, grad.shape[1]), grad.shape[4]};
  const Index block_size = 9 * conv.outputs * kBlock, blocks = conv.z.blocks();
  struct Scratch {
    RelationBackward relation;
    DirectGradient gradient;
  };
  parallel(
      to.conv.shape[0], threads,
      [&](Arena& arena) {
        return Scratch{{prototypes, in, to, grad.shape[1], {kDirectMaps, conv.area}, arena},
                       {conv, arena}};
      },
      [&](Index part, Scratch& own) {
        const TileShapes shapes;
        const Range owned = own.relation.take_part(part);
        float* dtaps = to.conv.data + part * blocks * block_size;
        zero(dtaps, blocks * block_size), own.gradient.clear();
        for (Index first = owned.begin; first < owned.end; first += kDirectMaps) {
          const Range maps{first, min(owned.end, first + kDirectMaps)};
          own.relation.begin({maps, {0, conv.area}});
          for (Index block = 0; block < blocks; ++block)
            for (Index map = first; map < maps.end; ++map) {
              if (block == 0) own.gradient.take(map - first, grad, map);
              const Plane dz = own.gradient.backward(map - first, own.relation.read(map, block),
                                                     taps, block, dtaps + block * block_size);
              own.relation.backward(map, block, dz);
            }
        }
      });
}

}  // namespace
}  // namespace toan
