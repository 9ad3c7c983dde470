// The launch before the one pass. It writes the weights, keys and values as the very bytes that the
// tensor cores read in shared memory, so that one bulk copy fills a slot of the ring.

#pragma once
#include "hopper.cuh"
#include "layout.cuh"

struct Packing {
  const uint4 *u, *v, *conv;  // [M, 16], [M, 16] and [64, M, 3, 3]
  const float *u_bias, *v_bias;
  char* weights;
  const u16 *key, *value;  // [supports of all episodes, KEYS, 64]
  uint4* supports;
  const int* given_offsets;  // [ways + 1], or null if every class has as many shots
  int* offsets;
  WeightSizes* sizes;
  int ways, episode_supports;
};

// Each tile of 128 keys as the operands [8][128 keys][8 channels] and [16][64 channels][8 keys].
DEVICE void pack_supports(const u16* key, const u16* value, uint4* packed, int thread) {
  int tile = thread / 1024, i = thread % 1024, first = tile % KEY_TILES * KEY_TILE;
  u64 map = (u64)(tile / KEY_TILES) * KEYS * CHANNELS;
  uint4* out = packed + (u64)tile * 2048;
  int row = first + i % KEY_TILE;
  out[i] = row < KEYS ? ((const uint4*)(key + map))[row * 8 + i / KEY_TILE] : uint4{};
  u32 two[4] = {};
#pragma unroll
  for (int k = 0; k < 8; k++) {
    row = first + i / 64 * 8 + k;
    if (row < KEYS) two[k / 2] |= (u32)value[map + row * CHANNELS + i % 64] << k % 2 * 16;
  }
  out[1024 + i] = {two[0], two[1], two[2], two[3]};
}

// Weights 8·index to 8·index + 7 in the half type. Only float32 weights are multiplied by `scale`.
DEVICE uint4 eight_weights(const uint4* weights, int index, float scale) {
  if (!FLOAT32) return weights[index];
  float4 a = ((const float4*)weights)[2 * index], b = ((const float4*)weights)[2 * index + 1];
  return {pack(a.x * scale, a.y * scale), pack(a.z * scale, a.w * scale),
          pack(b.x * scale, b.y * scale), pack(b.z * scale, b.w * scale)};
}

// A thread packs 8 channels of Z for one row of the conv. A warp's row g is output channel 2g, and
// its row g + 8 is channel 2g + 1.
DEVICE void pack_weights(const Packing& x, char* packed, int thread) {
  float u_scale = 1, v_scale = 1, conv_scale = 1;
  if (FLOAT32) {
    float unit = 0;
    for (int i = 0; i < CONV_SHARES; i++) unit = fmaxf(unit, ((const float*)(x.sizes + 1))[i]);
    if (thread == 0) x.sizes->conv = unit;
    u_scale = 1 / x.sizes->u, v_scale = 1 / x.sizes->v, conv_scale = 1 / unit;
  }
  constexpr int CHUNKS = BLOCK / 8;
  int row = thread % 64, chunk = thread / 64, output = row / 16 * 16 + row % 8 * 2 + row / 8 % 2;
  char* block = packed + chunk / CHUNKS * WEIGHT_BYTES;
  union { uint4 wide[9]; u16 single[8][9]; } taps;
#pragma unroll
  for (int i = 0; i < 9; i++)
    taps.wide[i] = eight_weights(x.conv, (output * (M / 8) + chunk) * 9 + i, conv_scale);
#pragma unroll
  for (int tap = 0; tap < 9; tap++) {
    auto two = [&](int k) { return taps.single[k][tap] | (u32)taps.single[k + 1][tap] << 16; };
    ((uint4*)block)[(tap * CHUNKS + chunk % CHUNKS) * 64 + row] = {two(0), two(2), two(4), two(6)};
  }
  if (row >= 16) return;
  int channel = chunk * 8 + row % 8, half = row / 8, local = channel % BLOCK;
  ((uint4*)(block + U_AT))[half * BLOCK + local] = eight_weights(x.u, 2 * channel + half, u_scale);
  ((uint4*)(block + V_AT))[half * BLOCK + local] = eight_weights(x.v, 2 * channel + half, v_scale);
  ((float*)(block + BIAS_AT))[half * BLOCK + local] = (half ? x.v_bias : x.u_bias)[channel];
}

// The one pass trusts its offsets: one that falls would hang it, and one past the supports would
// send it out of bounds. Nothing checks labels in a CUDA graph, so it gets a copy that has neither.
DEVICE void pack_offsets(const Packing& x) {
  int offset = 0, shots = x.episode_supports / x.ways;
  for (int t = 0; t <= x.ways; t++) {
    int given = x.given_offsets ? __ldg(x.given_offsets + t) : t * shots;
    x.offsets[t] = offset = min(max(given, offset), x.episode_supports);
  }
}

// 8·M threads, and then 1,024 for each tile of keys.
extern "C" __global__ void pack_inputs(const __grid_constant__ Packing x) {
  int thread = blockIdx.x * blockDim.x + threadIdx.x;
  if (thread < 8 * M) pack_weights(x, x.weights, thread);
  else pack_supports(x.key, x.value, x.supports, thread - 8 * M);
  if (ATTEND && !ONE_SHOT && thread == 8 * M) pack_offsets(x);
}
