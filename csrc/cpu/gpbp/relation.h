// GPBP (Eq. 7–11) as a Source of the conv: Z exists one block of channels of one patch at a time,
// in cache. A map is a (query, class) pair, and the pairs of a query share V·query.
#pragma once

#include "conv/tiling.h"
#include "core/gemm.h"

namespace toan {
namespace {

enum Factor { kU, kV };

// The most that a patch holds.
struct Capacity {
  Index maps, positions;
};

Maps relation_shape(const Bilinear& in, Index ways) {
  return {in.query.shape[0] * ways, in.query.shape[1], in.query.shape[2], in.biases.shape[1]};
}

class Relation {
 public:
  Relation(Floats prototypes, const Bilinear& in, Index ways, Capacity capacity, Arena& arena)
      : in_(in),
        ways_(ways),
        area_(in.query.shape[1] * in.query.shape[2]),
        c_(in.query.shape[3]),
        m_(in.biases.shape[1]),
        capacity_(capacity),
        stored_(prototypes.data),
        aligned_(stored_ ? nullptr : arena.take(capacity.maps * capacity.positions * c_)),
        z_(arena.take(capacity.positions * kBlock)),
        v_query_(arena.take(capacity.positions * kBlock)) {}

  void begin(Patch patch) { patch_ = patch, held_ = -1; }

  Plane read(Index map, Index block) {
    write(map, block, z_, kBlock);
    return {z_, kBlock};
  }

  template <class T>
  void write(Index map, Index block, T* z, Index stride) {
    const Index rows = patch_.positions.size();
    const float* other = v_query(map, block);
    // In Z itself, the next block of the same rows is written soon, and is in the same pages.
    const Index ahead = stride > kBlock ? kBlock : kTileRows * stride;
    project(kU, prototype(map), rows, block, [=](Index i, Index j, Vec x) INLINED {
      prefetch_for_tile(other + (i + kTileRows) * kBlock + j);
      prefetch_for_tile(z + i * stride + j + ahead);
      store(z + i * stride + j, x * load(other + i * kBlock + j));
    });
  }

 protected:
  const Bilinear& in_;
  const Index ways_, area_, c_, m_;
  const Capacity capacity_;
  const float* const stored_;
  float *const aligned_, *const z_, *const v_query_;
  Patch patch_{};
  Index held_ = -1;  // the query and block in v_query_

  bool opens_query(Index map) const { return map == patch_.maps.begin || map % ways_ == 0; }
  Index offset(Index map) const { return (map * area_ + patch_.positions.begin) * c_; }
  const float* query(Index map) const { return in_.query.data + offset(map / ways_); }
  float* aligned(Index map) const {
    return aligned_ + (map - patch_.maps.begin) * capacity_.positions * c_;
  }
  const float* prototype(Index map) const { return stored_ ? stored_ + offset(map) : aligned(map); }
  Index block_width(Index block) const { return min(kBlock, m_ - block * kBlock); }

  // Where row k of a block of U or V starts, in the weights or in their gradient.
  Index weight_row(Factor factor, Index block, Index k) const {
    return ((factor * in_.weights.shape[1] + block) * c_ + k) * kBlock;
  }

  // Calls visit(outputs in the block, the inputs that they read) for each run of vectors that
  // read the same groups.
  template <class Visit>
  void for_groups(Index block, Visit visit) const {
    auto inputs = [&](Index j) {
      auto group = [&](Index m) { return min(m / in_.group_outputs, in_.groups - 1); };
      const Index m = block * kBlock + j;
      return Range{group(m) * in_.group_inputs, (group(m + kLanes - 1) + 1) * in_.group_inputs};
    };
    for (Index j = 0, end = 0; j < block_width(block); j = end) {
      const Range read = inputs(j);
      do end += kLanes;
      while (end < block_width(block) && inputs(end).begin == read.begin &&
             inputs(end).end == read.end);
      visit(Range{j, end}, read);
    }
  }

  // Calls finish(position, channel in the block, vector) on relu(weights · maps + bias).
  template <class Finish>
  void project(Factor factor, const float* maps, Index rows, Index block, Finish finish) const {
    for_groups(block, [&](Range out, Range read) {
      const float* bias = in_.biases.data + factor * m_ + block * kBlock + out.begin;
      gemm(rows, out.size(), read.size(), {maps + read.begin, c_, 1},
           {in_.weights.data + weight_row(factor, block, read.begin) + out.begin, kBlock},
           [=, next = maps + read.begin + 2 * kTileRows * c_, c = c_](Index i, Index j, Vec x)
               INLINED {
                 if (j == 0) prefetch(next + i * c);
                 finish(i, out.begin + j, relu(x + load(bias + j)));
               });
    });
  }

  // The factor that a query's maps share.
  const float* v_query(Index map, Index block) {
    if (const Index wanted = map / ways_ * in_.weights.shape[1] + block; wanted != held_) {
      project(kV, query(map), patch_.positions.size(), block, Store{v_query_, kBlock});
      held_ = wanted;
    }
    return v_query_;
  }
};

// Makes Z's factors again when their gradient arrives, which costs less than keeping them.
class RelationBackward : public Relation {
 public:
  RelationBackward(Floats prototypes, const Bilinear& in, const BilinearGradients& to, Index ways,
                   Capacity capacity, Arena& arena)
      : Relation(prototypes, in, ways, capacity, arena),
        to_(to),
        du_(arena.take(kRows * kBlock)),
        dv_(arena.take(capacity.positions * kBlock)) {}

  // Returns the maps of a part. It owns whole queries, and so their rows of the maps' gradients.
  Range take_part(Index part) {
    dweights_ = to_.weights.data + part * 2 * in_.weights.shape[1] * c_ * kBlock;
    dbiases_ = to_.biases.data + part * 2 * m_;
    const Range queries = part_of(in_.query.shape[0], to_.weights.shape[0], part);
    return {queries.begin * ways_, queries.end * ways_};
  }

  void begin(Patch patch) {
    Relation::begin(patch);
    if (patch.positions.begin > 0) return;
    for (Index map = patch.maps.begin; map < patch.maps.end; ++map) {
      zero(to_.prototypes.data + offset(map), area_ * c_);
      if (map % ways_ == 0) zero(to_.query.data + offset(map / ways_), area_ * c_);
    }
  }

  Plane gradient(Index, Index) {
    zero(z_, patch_.positions.size() * kBlock);
    return {z_, kBlock};
  }

  void backward(Index map, Index block) { backward(map, block, {z_, kBlock}); }

  void backward(Index map, Index block, Plane dz) {
    const Index rows = patch_.positions.size();
    const bool closes_query = map + 1 == patch_.maps.end || opens_query(map + 1);
    if (opens_query(map)) zero(dv_, rows * kBlock);
    const float* other = v_query(map, block);
    for (Index first = 0; first < rows; first += kRows) {
      const Index count = min(kRows, rows - first), at = first * c_;
      float *const du = du_, *const dv = dv_ + first * kBlock;
      const float *v = other + first * kBlock, *grads = dz.data + first * dz.stride;
      project(kU, prototype(map) + at, count, block, [=](Index i, Index j, Vec u) INLINED {
        const Index here = i * kBlock + j, ahead = here + kTileRows * kBlock;
        prefetch_for_tile(grads + (i + kTileRows) * dz.stride + j);
        prefetch_for_tile(v + ahead), prefetch_for_tile(dv + ahead);
        const Vec grad = load(grads + i * dz.stride + j);
        store(du + here, u <= 0 ? Vec{} : grad * load(v + here));
        add_to(dv + here, grad * u);
      });
      project_backward(kU, prototype(map) + at, count, block, du,
                       to_.prototypes.data + offset(map) + at);
      if (!closes_query) continue;
      for (Index i = 0; i < count * kBlock; i += kLanes)
        store(dv + i, load(v + i) <= 0 ? Vec{} : load(dv + i));
      project_backward(kV, query(map) + at, count, block, dv,
                       to_.query.data + offset(map / ways_) + at);
    }
  }

 private:
  static constexpr Index kRows = 48;  // at a time, whose gradient stays in the L1 cache
  const BilinearGradients& to_;
  float *const du_, *const dv_;
  float *dweights_ = nullptr, *dbiases_ = nullptr;

  void project_backward(Factor which, const float* maps, Index rows, Index block, const float* grad,
                        float* dmaps) const {
    const Index m = which * m_ + block * kBlock;
    add_rows(dbiases_ + m, rows, block_width(block), {grad, kBlock});
    for_groups(block, [&](Range out, Range read) {
      gemm(read.size(), out.size(), rows, {maps + read.begin, 1, c_}, {grad + out.begin, kBlock},
           Add{dweights_ + weight_row(which, block, read.begin) + out.begin, kBlock});
      const Index first = read.begin / kLanes * kLanes;
      gemm(rows, round_up(read.end, kLanes) - first, out.size(), {grad + out.begin, kBlock, 1},
           {in_.transposed.data + (m + out.begin) * c_ + first, c_}, AddAhead{{dmaps + first, c_}});
    });
  }
};

}  // namespace
}  // namespace toan
