// Threads and memory, compiled once for all instruction sets.
#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __linux__
#include <sys/mman.h>
#endif

#include "kernels.h"

namespace toan {

void parallel_for(Index tasks, int threads, void (*task)(void*, Index, int), void* context) {
  std::atomic<Index> next{0};
  auto work = [&](int thread) {
    for (Index i; (i = next++) < tasks;) task(context, i, thread);
  };
  // One thread stays out of OpenMP, whose pool doesn't survive the fork of a DataLoader worker.
  if (threads == 1 || tasks == 1) return work(0);
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
  work(omp_get_thread_num());
#else
  std::vector<std::thread> others;
  for (int thread = 1; thread < std::min<Index>(threads, tasks); ++thread)
    others.emplace_back(work, thread);
  work(0);
  for (auto& other : others) other.join();
#endif
}

struct alignas(64) Locks::Mutex : std::mutex {};

Locks::Locks(Index count) : count_(count), mutexes_(new Mutex[count]) {}
Locks::~Locks() { delete[] mutexes_; }

Locked::Locked(Locks& locks, Index thing) : mutex_(locks.mutexes_[thing % locks.count_]) {
  mutex_.lock();
}
Locked::~Locked() { mutex_.unlock(); }

constexpr std::align_val_t kCacheLine{64};

Buffer::Buffer(Index floats)
    : data(static_cast<float*>(operator new(floats * sizeof(float), kCacheLine))) {
  prefer_huge_pages(data, floats * sizeof(float));
}

Buffer::~Buffer() { operator delete(data, kCacheLine); }

float* workspace(Index floats) {
  thread_local std::unique_ptr<Buffer> buffer;
  thread_local Index capacity = -1;
  if (floats > capacity) {
    buffer = std::make_unique<Buffer>(floats);
    capacity = floats;
  }
  return buffer->data;
}

void prefer_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kHugePage = 2 << 20;
  std::size_t size = bytes;
  if (std::align(kHugePage, kHugePage, start, size))
    madvise(start, size / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

}  // namespace toan
