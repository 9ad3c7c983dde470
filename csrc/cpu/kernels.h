// What the binding and the kernels share. kernels.cpp is compiled once for each instruction set,
// so this header holds no inline code: the linker could pick a copy that the CPU can't run.
#pragma once

#include <cstdint>

namespace toan {

using Index = std::int64_t;
enum class BFloat16 : std::uint16_t {};

// A contiguous array with channels last; `data` is null for one that is absent. The caller pads
// channels to a multiple of 64 bytes, the widest vector, and toan_kernels/backends/cpu gives the shapes.
template <class T>
struct Array {
  T* data;
  Index shape[6];
};
using Floats = Array<float>;

template <class T>
struct Attention {
  Array<T> query;               // [B, P, n, d]
  Array<T> key, value;          // [B, S, m, d], [B, S, m, c], sorted by class
  Array<std::int32_t> offsets;  // [C + 1]
  Array<bool> key_mask;         // [B, S, m]
  Array<std::int64_t> seed;     // [2], with dropout
  bool joint;
  float scale;
  double dropout_p;
  bool keep;  // the statistics are the weights themselves; never with dropout
};

template <class T>
struct AttentionGradients {
  Array<T> query, key, value;
};

// A piece of a call of `nearest`. The call's rows [B, P, n] and keys [B, S, m] are each counted
// along one axis, and `query` and `key` hold those from `first_row` and `first_key` on.
struct Search {
  Floats query, key;             // [rows, d], [keys, d]. In the search, the keys need no padding
  Array<std::int16_t> half_key;  // in the search, in place of `key`: float16 or
  bool bfloat16;
  Index first_row, first_key;
  Array<std::int32_t> offsets;   // [C + 1]
  Array<bool> key_mask;          // [B, S, m], of the whole call
  Index batch_rows, batch_keys;  // P·n and S·m
  Index query_area, key_area;    // n and m
  Index k;
  bool euclidean;
};

// U and V as block-diagonal matrices, so that a vector of outputs may straddle groups.
struct Bilinear {
  Floats query;       // [Q, h, w, c]
  Floats weights;     // [2, blocks, c, 64]
  Floats transposed;  // the same as [2, M, c]
  Floats biases;      // [2, M]
  Index group_inputs, group_outputs, groups;
};

struct BilinearGradients {
  Floats prototypes, query;
  Floats weights, biases, conv;  // with a leading axis of parts; the first two start as zeros
};

// A 3×3 conv in the Winograd domain, followed by LeakyReLU and an optional 2×2 max-pool.
struct Conv {
  Floats weights;  // [blocks, planes, 64·O]: a plane is [64, O], or [O, 64] in the backward pass
  Floats bias;     // [O]
  Index padding;
  float slope;
  bool pool;
};

// The only lists of the kernels: the tables' fields, their values and the Python methods all come
// from them. Each kernel also takes a last argument, `int threads`.
#define TOAN_TYPED_KERNELS(KERNEL)                                                             \
  KERNEL(tomm_forward, Attention<T>, Floats stats, Array<T> out)                               \
  KERNEL(tomm_backward, Attention<T>, Floats stats, Array<T> grad, AttentionGradients<T>)      \
  KERNEL(tomm_distance_forward, Attention<T>, Floats stats, Array<T> target, Floats squares,   \
         Array<T> differences)                                                                 \
  KERNEL(tomm_distance_backward, Attention<T>, Floats stats, Array<T> target, Floats grad,     \
         AttentionGradients<T>, Array<T> dtarget, Floats squares, Array<T> differences)        \
  KERNEL(channel_moments, Array<T> maps, Floats out)                                           \
  KERNEL(activate_forward, Array<T> maps, Floats norm, float slope, bool pool, Array<T> out)   \
  KERNEL(activate_sums, Array<T> maps, Floats norm, float slope, bool pool, Array<T> grad,     \
         Floats out)                                                                           \
  KERNEL(activate_backward, Array<T> maps, Floats norm, float slope, bool pool, Array<T> grad, \
         Floats means, Array<T> dmaps)

#define TOAN_FLOAT_KERNELS(KERNEL)                                                            \
  KERNEL(gpbp_forward, Floats prototypes, Bilinear, Conv, Floats out)                         \
  KERNEL(tomm_gpbp_forward, Attention<float>, Bilinear, Conv, Floats out)                     \
  KERNEL(gpbp_backward, Floats prototypes, Bilinear, Conv, Floats grad, BilinearGradients)    \
  KERNEL(group_moments, Floats rows, Floats centre, Index span, Floats out)                   \
  KERNEL(group_moments_backward, Floats rows, Floats mean, Index span, Floats slope,          \
         Floats offset, Floats grad, Floats out)                                              \
  KERNEL(winograd_weights, Floats taps, Floats out)                                           \
  KERNEL(winograd_weights_backward, Floats parts, Floats dtaps)                               \
  KERNEL(conv_forward, Floats maps, Conv, Floats out)                                         \
  KERNEL(conv_backward, Floats maps, Conv, Floats grad, Floats dmaps, Floats dconv)           \
  KERNEL(stem_moments, Floats images, Floats centre, Floats out)                              \
  KERNEL(stem_forward, Floats images, Floats weights, float slope, Floats out)                \
  KERNEL(stem_backward, Floats images, Floats weights, float slope, Floats grad, Floats sums) \
  KERNEL(channels_last, Floats maps, Floats out)                                              \
  KERNEL(channels_last_16_bits, Array<std::int16_t> maps, Array<std::int16_t> out)            \
  KERNEL(multiply_adds, Index steps, Floats flop)

#define TOAN_AMX_KERNELS(KERNEL)                                                              \
  KERNEL(gpbp_direct_forward, Floats prototypes, Bilinear, Array<BFloat16> taps, Floats bias, \
         Array<BFloat16> out)                                                                 \
  KERNEL(gpbp_direct_backward, Floats prototypes, Bilinear, Array<BFloat16> taps,             \
         Array<BFloat16> grad, BilinearGradients)

#define TOAN_NEAREST_KERNELS(KERNEL)                                                       \
  KERNEL(nearest_search, Search, Array<std::int64_t> ranks)                                \
  KERNEL(nearest_results, Array<std::int64_t> ranks, Floats values)                        \
  KERNEL(nearest_query_gradient, Search, Array<std::int64_t> indices, Floats grad, Floats) \
  KERNEL(nearest_key_gradient, Search, Array<std::int64_t> indices, Floats grad, Floats)   \
  KERNEL(nearest_dense_gradient, Floats weights, Floats own, Floats other, bool euclidean, Floats)

#define TOAN_FIELD(name, ...) void (*name)(__VA_ARGS__, int threads);

template <class T>
struct TypedKernels {
  TOAN_TYPED_KERNELS(TOAN_FIELD)
};

// Gradients that many tasks add to are summed in parts, each owned by one task, and the parts in
// order. So the same inputs and thread count give the same bits.
struct Kernels : TypedKernels<float> {
  TOAN_FLOAT_KERNELS(TOAN_FIELD)
};

struct AmxKernels : TypedKernels<BFloat16> {
  TOAN_AMX_KERNELS(TOAN_FIELD)
};

extern const Kernels baseline, avx2, avx512;
extern const TypedKernels<BFloat16> avx512_bf16;
extern const AmxKernels amx;

struct NearestKernels {
  TOAN_NEAREST_KERNELS(TOAN_FIELD)
};

namespace nearest {
extern const NearestKernels baseline, avx2, avx512, avx512_vnni;
}

// Runs task(context, i, thread) for each i below `tasks`, on at most `threads` threads.
void parallel_for(Index tasks, int threads, void (*task)(void*, Index, int), void* context);

// Mutexes for any number of things, which share them by their numbers modulo `count`.
class Locks {
 public:
  explicit Locks(Index count);
  Locks(const Locks&) = delete;
  ~Locks();

 private:
  friend class Locked;
  struct Mutex;
  const Index count_;
  Mutex* const mutexes_;
};

// Holds the mutex of one thing while it lives.
class Locked {
 public:
  Locked(Locks& locks, Index thing);
  Locked(const Locked&) = delete;
  ~Locked();

 private:
  Locks::Mutex& mutex_;
};

// Cache-line-aligned memory. Running out of it is a Python exception, so threads allocate none.
class Buffer {
 public:
  explicit Buffer(Index floats);
  Buffer(const Buffer&) = delete;
  ~Buffer();
  float* const data;
};

// Memory that this thread keeps from call to call. It is valid until the thread next asks for it.
float* workspace(Index floats);

// Asks for huge pages: faulting in a fresh output 4 KiB at a time can cost more than filling it.
void prefer_huge_pages(void* start, Index bytes);

}  // namespace toan
