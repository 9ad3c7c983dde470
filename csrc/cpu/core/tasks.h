// Running tasks in parallel, each thread with its own scratch memory.
#pragma once

#include "core/simd.h"

namespace toan {
namespace {

// Hands out cache-line-aligned pieces of one allocation. Without memory it only adds up sizes.
struct Arena {
  float* memory = nullptr;
  Index used = 0;

  float* take(Index floats) {
    float* piece = memory ? memory + used : nullptr;
    used += round_up(floats, 16);
    return piece;
  }

  template <class T>
  T* take(Index count) {
    return reinterpret_cast<T*>(take(ceil_div(count * sizeof(T), sizeof(float))));
  }
};

template <class Task>
void parallel(Index tasks, int threads, Task task) {
  auto call = [](void* f, Index i, int thread) { (*static_cast<Task*>(f))(i, thread); };
  parallel_for(tasks, threads, call, &task);
}

// Runs task(i, scratch), where scratch = prepare(arena) holds this thread's buffers. They are
// allocated before the threads start, so that running out of memory is a Python exception.
template <class Prepare, class Task>
void parallel(Index tasks, int threads, Prepare prepare, Task task) {
  Arena sizes;
  prepare(sizes);
  float* memory = workspace(sizes.used * threads);
  parallel(tasks, threads, [&](Index i, int thread) {
    Arena arena{memory + thread * sizes.used};
    auto scratch = prepare(arena);
    task(i, scratch);
  });
}

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

// The i-th of `parts` nearly equal parts of 0..count.
constexpr Range part_of(Index count, Index parts, Index i) {
  return {count * i / parts, count * (i + 1) / parts};
}

}  // namespace
}  // namespace toan
