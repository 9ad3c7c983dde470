// The sizes, and where things lie in shared memory and in the packed inputs.
//
// The host defines these (toan_kernels/backends/cuda/variant.py):
//   H, W, OUT_H, OUT_W   the maps, and the conv's outputs that are wanted
//   KEYS, STEP           a support's positions, and how many of them attention takes at once
//   M, BLOCK             the channels of Z, and how many of them are made at once
//   PARTS, N             a tap of the conv is PARTS products of N columns
//   SHARED_BYTES         what a launch asks for
//   CONV_SHARES          the programs that measured the conv's float32 weights
//   ATTEND, ONE_SHOT, EPISODES, POOL, FLOAT32   switches; EPISODES is for more than one

#pragma once

constexpr int CHANNELS = 64, GROUPS = 4, TILES = 6, ROWS = 64 * TILES, BLOCKS = M / BLOCK;
// A product's columns come in groups of 8, evenly spaced. If a line of outputs is whole groups, Z has
// a strip of 10 positions for each and no column is wasted. Otherwise Z is the map, line after line.
constexpr int STRIPS = OUT_W % 8 == 0 ? OUT_W / 8 : 0;
constexpr int LINE = STRIPS ? 10 * STRIPS : W, GROUP_ROWS = STRIPS ? 10 : 8;
static_assert((OUT_H + 2) * LINE <= ROWS, "the map doesn't fit");
static_assert(2 * LINE + 2 + (PARTS * N / 8 - 1) * GROUP_ROWS + 8 <= ROWS, "a tap reads past Z");
static_assert(STRIPS || !POOL, "the pool needs strips");
static_assert(M % (GROUPS * BLOCK) == 0, "a block spans two groups");

constexpr int KEY_TILE = 128, KEY_TILES = (KEYS + KEY_TILE - 1) / KEY_TILE;
constexpr int KEY_BYTES = KEY_TILE * CHANNELS * 2;  // as many bytes of values follow
// A block of weights: nine taps, U, V, and U's and V's biases.
constexpr int U_AT = 9 * 64 * BLOCK * 2, V_AT = U_AT + BLOCK * 32, BIAS_AT = V_AT + BLOCK * 32;
constexpr int WEIGHT_BYTES = BIAS_AT + BLOCK * 8;

// Shared memory: two blocks of Z, the prototype, the slots of the inputs' ring, and the barriers.
constexpr int SLOTS = 3, SLOT_BYTES = WEIGHT_BYTES > 2 * KEY_BYTES ? WEIGHT_BYTES : 2 * KEY_BYTES;
constexpr int Z_BYTES = ROWS * BLOCK * 2;
constexpr int PROTOTYPES_AT = 2 * Z_BYTES, INPUTS_AT = PROTOTYPES_AT + ROWS * CHANNELS * 2;
constexpr int BARRIERS_AT = INPUTS_AT + SLOTS * SLOT_BYTES, COUNTS_AT = BARRIERS_AT + 128;
static_assert(COUNTS_AT + 4 * SLOTS <= SHARED_BYTES, "the launch has too little shared memory");

// What float32 weights need in order to run in float16. measure.py fills in all but `conv`, which
// pack_inputs takes as the largest of the CONV_SHARES units that follow this struct.
struct WeightSizes {
  float u, v, conv;      // units
  float u_sum, v_sum;    // the largest sum of a row's magnitudes
  float u_bias, v_bias;  // the largest magnitude
};
