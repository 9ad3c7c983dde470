// A call's keys and values: cut into chunks, packed once for all queries, and their gradients.
#pragma once

#include "core/panels.h"

namespace toan {
namespace {

constexpr Index kChunkKeys = 256;  // shots are taken together up to this, for deeper products

// Consecutive shots of one class, whose scores a tile holds at once.
struct Chunk {
  Index support;  // the first one, counted over all of B
  Index slot;     // the same support, counted only over those that are packed
  Index keys;
  Index before;   // keys in the class's earlier chunks, each padded
  Index segment;  // keys under one softmax: a shot's, or with `joint` all
  float weight;   // of a segment's aligned map in the prototype
  bool first, last;
};

enum Pass { kForward, kBackward };

// Cuts the supports of some classes, and gives each chunk its place in a packed copy.
struct Chunks {
  const Attention<Element> in;
  const Range classes;
  const Index batches, ways, per_batch, positions, d, c;
  const Range held{in.offsets.data[classes.begin], in.offsets.data[classes.end]};  // in each batch

  Chunks(const Attention<Element>& in, Range classes)
      : in(in),
        classes(classes),
        batches(in.key.shape[0]),
        ways(in.offsets.shape[0] - 1),
        per_batch(in.key.shape[1]),
        positions(in.key.shape[2]),
        d(in.key.shape[3]),
        c(in.value.shape[3]) {}

  // A wholly masked shot counts as absent.
  Index present_shots(Index batch, Index way) const {
    const Range shots{in.offsets.data[way], in.offsets.data[way + 1]};
    if (!in.key_mask.data) return shots.size();
    Index present = 0;
    for (Index shot = shots.begin; shot < shots.end; ++shot) {
      const bool* mask = in.key_mask.data + (batch * per_batch + shot) * positions;
      if (__builtin_memchr(mask, true, positions)) ++present;
    }
    return present;
  }

  template <class Visit>
  void for_chunks(Index batch, Index way, Visit visit) const {
    const Index first = in.offsets.data[way], shots = in.offsets.data[way + 1] - first;
    const Index count = ceil_div(shots, max(1, in.joint ? shots : kChunkKeys / positions));
    const float weight = in.joint ? 1 : 1.f / max(1, present_shots(batch, way));
    for (Index i = 0, before = 0; i < count; ++i) {
      const Range part = part_of(shots, count, i);
      const Index keys = part.size() * positions, support = first + part.begin;
      visit(Chunk{batch * per_batch + support, batch * held.size() + support - held.begin, keys,
                  before, in.joint ? keys : positions, weight, i == 0, i + 1 == count});
      before += round_up(keys, kPad);
    }
  }

  template <class Visit>
  void for_all_chunks(int threads, Visit visit) const {
    const Index count = classes.size();
    parallel(batches * count, threads,
             [&](Index i, int) { for_chunks(i / count, classes.begin + i % count, visit); });
  }

  // The most padded keys in a chunk, or in a class.
  Index most_keys(bool in_class) const {
    Index most = 0;
    for (Index way = classes.begin; way < classes.end; ++way)
      for_chunks(0, way, [&](Chunk chunk) {
        most = max(most, in_class ? chunk.before + chunk.keys : chunk.keys);
      });
    return round_up(most, kPad);
  }

  bool masked(Chunk chunk, Index key) const {
    return in.key_mask.data && !in.key_mask.data[chunk.support * positions + key];
  }

  Element* row(Elements array, Chunk chunk, Index key) const {
    return array.data + (chunk.support * positions + key) * array.shape[3];
  }

  // The floats of a copy of this many supports, with `per_float` keys in each.
  Index size(Index supports, Index width, Index per_float) const {
    return supports * round_up(positions, kPad) / per_float * round_up(width, kPanel);
  }

  Index size(Index width, Index per_float) const {
    return size(batches * held.size(), width, per_float);
  }

  Panels panels(float* copy, Chunk chunk, Index width, Index per_float) const {
    return {copy + size(chunk.slot, width, per_float),
            round_up(chunk.keys, kPad) / per_float * kPanel};
  }
};

// Keys or values as a left operand [key, channel], as a right operand [key, channel], or as both.
class Operand {
 public:
  Operand(const Chunks& chunks, Elements array, bool left, bool right)
      : chunks_(chunks),
        array_(array),
        width_(array.shape[3]),
        copy_(kAmx && left),  // AMX reads past a chunk's end, and so past the tensor's
        pack_(right),
        rows_(copy_ ? chunks.size(width_, kPerWord) : 0),
        panels_(pack_ ? chunks.size(width_, kPerWord) : 0) {}

  // A masked row is packed as zeros, so that whatever it holds takes no part.
  void prepare(Chunk chunk) const {
    if (copy_)
      __builtin_memcpy(copied(chunk), chunks_.row(array_, chunk, 0),
                       chunk.keys * width_ * sizeof(Element));
    if (pack_)
      pack(right(chunk), chunk.keys, width_, [&](Index key) {
        return chunks_.masked(chunk, key) ? nullptr : chunks_.row(array_, chunk, key);
      });
  }

  Left left(Chunk chunk) const {
    return {copy_ ? copied(chunk) : as_words(chunks_.row(array_, chunk, 0)), words(width_), 1};
  }

  Panels right(Chunk chunk) const { return chunks_.panels(panels_.data, chunk, width_, kPerWord); }

 private:
  const Chunks& chunks_;
  const Elements array_;
  const Index width_;
  const bool copy_, pack_;
  const Buffer rows_, panels_;

  float* copied(Chunk chunk) const {
    return rows_.data + chunks_.size(chunk.slot, width_, kPerWord);
  }
};

inline Range all_classes(const Attention<Element>& in) { return {0, in.offsets.shape[0] - 1}; }

struct Supports : Chunks {
  const Operand keys, values;
  const Index longest = most_keys(false);

  // A backward pass that `aligns` makes the prototypes again, and so packs the values for that too.
  Supports(const Attention<Element>& in, Range classes, Pass pass, int threads, bool aligns = false)
      : Chunks(in, classes),
        keys(*this, in.key, true, pass == kBackward),
        values(*this, in.value, pass == kBackward, pass == kForward || aligns) {
    for_all_chunks(threads, [&](Chunk chunk) { keys.prepare(chunk), values.prepare(chunk); });
  }
};

// The gradient of keys or values, as float32 sums in parts.
class PartialSums {
 public:
  PartialSums(const Chunks& chunks, Elements gradient, Index parts)
      : chunks_(chunks),
        gradient_(gradient),
        width_(gradient.shape[3]),
        parts_(parts),
        part_size_(chunks.size(width_, 1)),
        sums_(parts * part_size_) {}

  Panels of(Index part, Chunk chunk) const {
    return chunks_.panels(sums_.data + part * part_size_, chunk, width_, 1);
  }

  void write(Chunk chunk) const {
    const Panels first = of(0, chunk);
    for (Index key = 0; key < chunk.keys; ++key) {
      const Index parts = chunks_.masked(chunk, key) ? 0 : parts_;
      Element* row = chunks_.row(gradient_, chunk, key);
      for (Index j = 0; j < width_; j += kLanes) {
        Vec sum = {};
        for (Index part = 0; part < parts; ++part)
          sum += load(first.at(key, j) + part * part_size_);
        store(row + j, sum);
      }
    }
  }

 private:
  const Chunks& chunks_;
  const Elements gradient_;
  const Index width_, parts_, part_size_;
  const Buffer sums_;
};

}  // namespace
}  // namespace toan
