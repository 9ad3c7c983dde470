// What the binding and the kernels share. kernels.cpp is compiled once for each instruction set,
// so this header holds no inline code: the linker could pick a copy that the CPU can't run.
#pragma once

#include <cstdint>

namespace toan {

using Index = std::int64_t;

// A contiguous array with channels last; `data` is null for one that is absent. The caller pads
// channel counts to a multiple of 16, the widest vector, and toan_kernels/cpu gives the shapes.
template <class T>
struct Array {
  T* data;
  Index shape[6];
};
using Floats = Array<float>;

struct Attention {
  Floats query;                 // [B, P, hw, d]
  Floats key, value;            // [B, S, n, d], [B, S, n, c], sorted by class
  Array<std::int32_t> offsets;  // [C + 1]
  bool joint;
  float scale;
};

// U and V as block-diagonal matrices, so that a vector of outputs may straddle groups.
struct Bilinear {
  Floats query;    // [Q, h, w, c]
  Floats weights;  // [2, blocks, c, 64]
  Floats biases;   // [2, M]
  Index group_inputs, group_outputs, groups;
};

// A 3×3 conv in the Winograd domain, followed by LeakyReLU and an optional 2×2 max-pool.
struct Conv {
  Floats
      weights;  // [blocks, planes, 64·O]: each plane is [64, O], or [O, 64] for the backward pass
  Floats bias;  // [O]
  Index padding;
  float slope;
  bool pool;
};

// Gradients that many tasks add to have a leading axis of `parts`: each task owns one part, and
// the caller sums them. So the same inputs and thread count give the same bits.
struct Kernels {
  void (*attention_forward)(Attention, Floats out, Floats stats, int threads);
  void (*attention_backward)(Attention, Floats grad, Floats stats, Floats dquery, Floats dkey,
                             Floats dvalue, int threads);
  // With no `prototypes`, they come from the attention. With no conv weights, `out` is Z.
  void (*relation_forward)(Attention, Floats prototypes, Bilinear, Conv, Floats out, int threads);
  void (*relation_backward)(Floats prototypes, Bilinear, Floats transposed, Conv, Floats grad,
                            Floats dprototypes, Floats dquery, Floats dweights, Floats dbiases,
                            Floats dconv, int threads);
  void (*group_moments)(Floats rows, Floats centre, Index span, Floats out, int threads);
  void (*group_moments_backward)(Floats rows, Floats mean, Index span, Floats slope, Floats offset,
                                 Floats grad, Floats out, int threads);
  void (*winograd_weights)(Floats taps, Floats out, int threads);
  void (*winograd_weights_backward)(Floats parts, Floats dtaps, int threads);
  void (*conv_forward)(Floats maps, Conv, Floats out, int threads);
  void (*conv_backward)(Floats maps, Conv, Floats grad, Floats dmaps, Floats dconv, int threads);
  void (*stem_moments)(Floats images, Floats centre, Floats out, int threads);
  void (*stem_forward)(Floats images, Floats weights, float slope, Floats out, int threads);
  void (*stem_backward)(Floats images, Floats weights, float slope, Floats grad, Floats dweights,
                        int threads);
  void (*channel_moments)(Floats maps, Floats out, int threads);
  void (*activate_forward)(Floats maps, Floats norm, float slope, bool pool, Floats out,
                           int threads);
  void (*activate_sums)(Floats maps, Floats norm, float slope, bool pool, Floats grad, Floats out,
                        int threads);
  void (*activate_backward)(Floats maps, Floats norm, float slope, bool pool, Floats grad,
                            Floats means, Floats dmaps, int threads);
  double (*multiply_adds)(Index steps, int threads);
};

extern const Kernels baseline, avx2, avx512;

// Runs task(context, i, thread) for each i below `tasks`, on at most `threads` threads.
void parallel_for(Index tasks, int threads, void (*task)(void*, Index, int), void* context);

// This thread's reusable, cache-line-aligned memory, valid until its next call.
float* workspace(Index floats);

// Asks for huge pages: faulting in a fresh output 4 KiB at a time can cost more than filling it.
void prefer_huge_pages(void* start, Index bytes);

}  // namespace toan
