// Hopper's instructions as functions. Shared memory is addressed by 32-bit offsets.
// The host defines HALF ("bf16" or "f16"), and writes the products `multiply` and `multiply_add`.

#pragma once
#include "products.cuh"

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
#define DEVICE __device__ __forceinline__

struct Fragment { u32 r[4]; };  // a thread's share of 64 rows × 16 channels

DEVICE u32 pack(float low, float high) {
  u32 both;
  asm("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}

DEVICE float max_or_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

DEVICE float exp2_fast(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// An unswizzled operand is [depth / 8][rows][8]. `group` is the bytes from 8 rows to the next 8.
DEVICE u64 operand(u32 address, u32 rows, u32 group = 128) {
  return (address >> 4) | (u64)rows << 16 | (u64)(group >> 4) << 32;
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of these sums across the fence or the wait.
template <int COUNT> DEVICE void pin(float (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

DEVICE void store_matrices(u32 address, Fragment f) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(f.r[0]), "r"(f.r[1]), "r"(f.r[2]), "r"(f.r[3]) : "memory");
}

DEVICE void show_to_tensor_cores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int ID, int THREADS> DEVICE void meet() {
  asm volatile("bar.sync %0, %1;" ::"n"(ID), "n"(THREADS) : "memory");
}

DEVICE void init_barrier(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}

DEVICE void await_barrier(u32 barrier, u32 parity) {
  u32 done;
  do {
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
                 "selp.u32 %0, 1, 0, p;}" : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
  } while (!done);
}

// Every lane arrives. One for the warp is no faster, and racecheck can't follow it.
DEVICE void warp_arrives(u32 barrier) {
  __syncwarp();
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void copy_in(u32 to, const char* from, u32 bytes, u32 barrier) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
               "[%0], [%1], %2, [%3];" ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

// Buffers that writers fill and readers empty, in turn. Each thread keeps its own place.
template <int SLOTS, int BYTES> struct Ring {
  u32 start, barriers, slot = 0, parity = 0;

  DEVICE u32 address() { return start + slot * BYTES; }
  DEVICE u32 full() { return barriers + slot * 16; }
  DEVICE u32 empty() { return barriers + slot * 16 + 8; }
  DEVICE void await_full() { await_barrier(full(), parity); }
  DEVICE void await_empty() { await_barrier(empty(), parity ^ 1); }
  DEVICE void advance() {
    if (++slot == SLOTS) slot = 0, parity ^= 1;
  }
  DEVICE void init(u32 writers, u32 readers) {
    for (int i = 0; i < SLOTS; i++) {
      init_barrier(barriers + i * 16, writers);
      init_barrier(barriers + i * 16 + 8, readers);
    }
  }
};
