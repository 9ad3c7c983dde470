// Eq. 4 on Hopper: attention, the mean over shots, GPBP, the comparator's conv and its pool.
//
// A program owns one pair of a query and a class at a time. Its three warpgroups attend together.
// Then two of them make Z, a block of channels at a time, in shared memory, and the third multiplies
// each block by the conv's nine taps. A tap is only another start address in Z, so Z is made once.
// Keys, values and weights stream through one ring, in the order that `pack_inputs` gives them.
//
// The kernel uses every register that it may, and a small edit can make it spill or serialise its
// products. tests/cuda_kernel/test_machine_code.py tells.

#include "hopper.cuh"
#include "layout.cuh"
#include "pack_inputs.cuh"

typedef Ring<2, Z_BYTES> Relations;

extern __shared__ __align__(1024) char shared[];

#if FLOAT32
typedef float2 Two;  // channels
#else
typedef u32 Two;
#endif

// P counts the queries of all episodes, and pair p is query p / ways with class p % ways.
struct Arguments {
  const Two* rows;       // the embedded queries [P, H, W, 64], or without ATTEND the prototypes
  const Two* features;   // [P, H, W, 64]
  const char* supports;  // this and the next two are from pack_inputs
  const char* weights;
  const int* offsets;  // each class's first support
  const float* bias;
  Two* out;  // [P, C, height, width, 64]
  // With FLOAT32: the largest magnitude in each pair's prototype and in each query's features.
  const float *largest_rows, *largest_features;
  const WeightSizes* sizes;
  int pairs, ways;
  float rate;         // the scale times log2(e)
  float slope;        // of a leaky ReLU after the pool; 1 for none
  float coarse_rate;  // `rate` rounded up to a power of two
  int episode_pairs, episode_supports;
};

// Under TF32's rules float32 runs in float16, which has as many digits. Each pair gets its own units:
// powers of two, from bounds that keep every value in range.
DEVICE float unit_for(float largest) {  // `largest` is under 2^15 of these
  return __int_as_float((max(__float_as_int(largest) >> 23, 15) - 14) << 23);
}

struct Units {
  float prototype = 1, query = 1, left = 1, right = 1, z = 1, out = 1;

  DEVICE Units(const Arguments& x, int pair) {
    if (!FLOAT32) return;
    float p = x.largest_rows[pair], q = x.largest_features[pair / x.ways];
    WeightSizes s = *x.sizes;
    prototype = unit_for(p), query = unit_for(q), left = prototype * s.u, right = query * s.v;
    z = unit_for((p * s.u_sum + s.u_bias) * (q * s.v_sum + s.v_bias)), out = z * s.conv;
  }
};

DEVICE u32 narrowed(u32 two, float) { return two; }
DEVICE u32 narrowed(float2 two, float factor) { return pack(two.x * factor, two.y * factor); }
DEVICE void write(u32& to, float low, float high) { to = pack(low, high); }
DEVICE void write(float2& to, float low, float high) { to = {low, high}; }

// A pair's inputs come in steps: its class's keys and values for each round of tiles, then the weights.
struct Inputs : Ring<SLOTS, SLOT_BYTES> {
  int pair, step;

  DEVICE void advance() { Ring::advance(), step++; }

  // Starts the copy of a step into this slot. A step past the pair's last is one of a later pair.
  DEVICE void send(const Arguments& x, int at) {
    for (int p = pair; p < x.pairs; p += gridDim.x) {
      int first = p % x.ways, shots = 1;
      if (ATTEND && !ONE_SHOT) shots = x.offsets[first + 1] - x.offsets[first], first = x.offsets[first];
      if (EPISODES) first += p / x.episode_pairs * x.episode_supports;
      int tiles = ATTEND ? shots * KEY_TILES : 0, rounds = TILES / 3;
      if (at < rounds * tiles) {
        u64 tile = first * KEY_TILES + (at < tiles ? at : at - tiles);
        return copy_in(address(), x.supports + tile * (2 * KEY_BYTES), 2 * KEY_BYTES, full());
      }
      at -= rounds * tiles;
      if (at < BLOCKS) return copy_in(address(), x.weights + at * WEIGHT_BYTES, WEIGHT_BYTES, full());
      at -= BLOCKS;
    }
  }

  // The last of the twelve warps to leave a slot refills it.
  DEVICE void leave(const Arguments& x) {
    warp_arrives(empty());
    if (threadIdx.x % 32 == 0 && atomicInc((u32*)(shared + COUNTS_AT) + slot, 11) == 11) {
      await_barrier(empty(), parity);  // it is open by now, and puts their reads before the copy
      send(x, step + SLOTS);
    }
    __syncwarp();
  }
};

// Where in the map a row of Z lies. Rows past the last repeat it.
DEVICE int position_of(int row) {
  row = min(row, (OUT_H + 2) * LINE - 1);
  return STRIPS ? row / LINE * W + row % LINE / 10 * 8 + row % 10 : row;
}

// One group's 16 channels, for a tile of Z's rows.
DEVICE Fragment load_fragment(const Two* maps, int image, int tile, int group, float factor = 1) {
  int lane = threadIdx.x % 32, row = tile * 64 + threadIdx.x % 128 / 32 * 16 + lane / 4;
  const Two* map = maps + (u64)image * (H * W * CHANNELS / 2) + group * 8 + lane % 4;
  const Two *upper = map + position_of(row) * 32, *lower = map + position_of(row + 8) * 32;
  return {{narrowed(__ldg(upper), factor), narrowed(__ldg(lower), factor),
           narrowed(__ldg(upper + 4), factor), narrowed(__ldg(lower + 4), factor)}};
}

DEVICE uint4& prototype_fragment(int tile, int group) {
  return ((uint4*)(shared + PROTOTYPES_AT))[(tile * GROUPS + group) * 128 + threadIdx.x % 128];
}

// Eight sums of a product, as the left operand of the next.
DEVICE Fragment as_fragment(const float* x) {
  return {{pack(x[0], x[1]), pack(x[2], x[3]), pack(x[4], x[5]), pack(x[6], x[7])}};
}

// Sum i of a thread lies in its upper or lower row, and in this column.
DEVICE int half_of(int i) { return i / 2 % 2; }
DEVICE int column_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

// A weight is 2^(score · rate − highest), in one instruction, where `highest` is the top score times
// the rate, rounded. From 2^27 that rounding alone could take every weight out of range. So such a
// row takes a rate by which products are exact. Its scores then differ by 0 or by 8 / rate and more.
DEVICE float rate_at(const Arguments& x, float highest) {
  return fabsf(highest) < 0x1p27f ? x.rate : x.coarse_rate;
}

// One support's attention for a tile of rows. `total` is what `aligned` is to be divided by.
DEVICE void attend_to_shot(const Arguments& x, Inputs& inputs, const Fragment (&query)[4],
                           float (&aligned)[32], float (&total)[2]) {
  const float lowest = -__int_as_float(0x7f800000);
  float highest[2] = {lowest, lowest};
  total[0] = total[1] = 0;
#pragma unroll
  for (int start = 0; start < KEYS; start += STEP) {
    if (start % KEY_TILE == 0) inputs.await_full();
    u64 keys = operand(inputs.address(), KEY_TILE) + start % KEY_TILE;
    u64 values = operand(inputs.address() + KEY_BYTES, 64) + start % KEY_TILE * 8;
    float scores[STEP / 2];
    begin_products();
    multiply(scores, query[0].r, keys);
#pragma unroll
    for (int k = 1; k < 4; k++) multiply_add(scores, query[k].r, keys + 2 * k * KEY_TILE);
    commit_products();
    await_products<0>();
    pin(scores);

    float top[2] = {lowest, lowest}, decay[2], rate[2];
#pragma unroll
    for (int i = 0; i < STEP / 2; i++) {
      if (start + i / 4 * 8 + 8 > KEYS && start + column_of(i) >= KEYS) scores[i] = lowest;
      top[half_of(i)] = fmaxf(top[half_of(i)], scores[i]);
    }
#pragma unroll
    for (int h = 0; h < 2; h++) {
      top[h] = fmaxf(top[h], __shfl_xor_sync(~0u, top[h], 1));
      top[h] = fmaxf(top[h], __shfl_xor_sync(~0u, top[h], 2));
      top[h] = fmaxf(highest[h], top[h] * rate_at(x, top[h] * x.rate));
      rate[h] = rate_at(x, top[h]);
      decay[h] = exp2_fast(highest[h] - top[h]);
      highest[h] = top[h];
      total[h] *= decay[h];
    }
#pragma unroll
    for (int i = 0; i < STEP / 2; i++) {
      bool padding = start + i / 4 * 8 >= KEYS;
      scores[i] = padding ? 0 : exp2_fast(fmaf(scores[i], rate[half_of(i)], -highest[half_of(i)]));
      total[half_of(i)] += scores[i];
    }
    Fragment weights[STEP / 16];
#pragma unroll
    for (int k = 0; k < STEP / 16; k++) weights[k] = as_fragment(scores + 8 * k);
#pragma unroll
    for (int i = 0; i < 32; i++) aligned[i] = start ? aligned[i] * decay[half_of(i)] : 0;

    pin(aligned);
    begin_products();
#pragma unroll
    for (int k = 0; k < STEP / 16; k++)
      if (start + 16 * k < KEYS) multiply_add(aligned, weights[k].r, values + 128 * k);
    commit_products();
    await_products<0>();
    pin(aligned);
    if ((start + STEP) % KEY_TILE == 0 || start + STEP >= KEYS) {
      inputs.leave(x);
      inputs.advance();
    }
  }
#pragma unroll
  for (int h = 0; h < 2; h++) {
    total[h] += __shfl_xor_sync(~0u, total[h], 1);
    total[h] += __shfl_xor_sync(~0u, total[h], 2);
  }
}

// Eq. 6. Each of the three warpgroups leaves two tiles of the pair's prototype in shared memory.
// A class with no shots takes no step of the ring, here or in `send`, and its prototype is 0.
DEVICE void attend(const Arguments& x, Inputs& inputs, int pair, int warpgroup) {
  int shots = ONE_SHOT ? 1 : x.offsets[pair % x.ways + 1] - x.offsets[pair % x.ways];
#pragma unroll 1
  for (int tile = warpgroup; tile < TILES; tile += 3) {
    Fragment query[4];
#pragma unroll
    for (int k = 0; k < 4; k++) query[k] = load_fragment(x.rows, pair / x.ways, tile, k);
    float mean[32] = {};
#pragma unroll 1
    for (int shot = 0; shot < shots; shot++) {
      float aligned[32], total[2];
      attend_to_shot(x, inputs, query, aligned, total);
      float share[2] = {__fdividef(1, total[0] * shots), __fdividef(1, total[1] * shots)};
#pragma unroll
      for (int i = 0; i < 32; i++) mean[i] += aligned[i] * share[half_of(i)];
    }
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
      Fragment f = as_fragment(mean + 8 * group);
      prototype_fragment(tile, group) = make_uint4(f.r[0], f.r[1], f.r[2], f.r[3]);
    }
  }
  meet<1, 384>();
}

// Eq. 7 to 11, for the three tiles from `first`.
DEVICE void relate(const Arguments& x, Inputs& inputs, Relations& relations, int pair, int first) {
  int lane = threadIdx.x % 32, row = first * 64 + threadIdx.x % 128 / 32 * 16 + lane % 16;
  const Units units(x, pair);
  const float to_prototype = 1 / units.prototype, to_query = 1 / units.query, to_z = 1 / units.z;
#pragma unroll 1
  for (int group = 0; group < GROUPS; group++) {
    Fragment prototype[3], query[3];
#pragma unroll
    for (int t = 0; t < 3; t++) {
      query[t] = load_fragment(x.features, pair / x.ways, first + t, group, to_query);
      if (ATTEND) {
        uint4 f = prototype_fragment(first + t, group);
        prototype[t] = {{f.x, f.y, f.z, f.w}};
      } else {
        prototype[t] = load_fragment(x.rows, pair, first + t, group, to_prototype);
      }
    }
#pragma unroll 1
    for (int block = 0; block < BLOCKS / GROUPS; block++) {
      inputs.await_full();
      const float* bias = (const float*)(shared + INPUTS_AT + inputs.slot * SLOT_BYTES + BIAS_AT);
      Fragment z[3][BLOCK / 16];
      float left[3][BLOCK / 2], right[3][BLOCK / 2];
      begin_products();  // all six at once, as each turn on the tensor cores waits behind the conv
#pragma unroll
      for (int t = 0; t < 3; t++) {
        multiply(left[t], prototype[t].r, operand(inputs.address() + U_AT, BLOCK));
        multiply(right[t], query[t].r, operand(inputs.address() + V_AT, BLOCK));
      }
      commit_products();
      await_products<0>();
#pragma unroll
      for (int t = 0; t < 3; t++) {
        pin(left[t]), pin(right[t]);
#pragma unroll
        for (int i = 0; i < BLOCK / 2; i++)
          left[t][i] = max_or_nan(left[t][i] * units.left + bias[column_of(i)], 0) * to_z *
                       max_or_nan(right[t][i] * units.right + bias[BLOCK + column_of(i)], 0);
#pragma unroll
        for (int k = 0; k < BLOCK / 16; k++) z[t][k] = as_fragment(left[t] + 8 * k);
      }
      inputs.leave(x);
      inputs.advance();

      relations.await_empty();
#pragma unroll
      for (int t = 0; t < 3; t++)
#pragma unroll
        for (int k = 0; k < BLOCK / 16; k++) {
          int chunk = 2 * k + lane / 16;
          store_matrices(relations.address() + (chunk * ROWS + row + 64 * t) * 16, z[t][k]);
        }
      show_to_tensor_cores();
      warp_arrives(relations.full());
      relations.advance();
    }
  }
  if (ATTEND) meet<2, 256>();  // before the next pair's prototype takes this one's place
}

// The conv as [64 output channels] × [positions], which keeps the products as wide as they can be.
DEVICE void convolve(const Arguments& x, Inputs& inputs, Relations& relations, float (&sums)[PARTS][N / 2]) {
  Inputs last_input = inputs;
  u32 last_relation = 0;
#pragma unroll
  for (int part = 0; part < PARTS; part++) pin(sums[part]);
#pragma unroll 1
  for (int block = 0; block < BLOCKS; block++) {
    inputs.await_full();
    relations.await_full();
    begin_products();
#pragma unroll
    for (int tap = 0; tap < 9; tap++) {
#pragma unroll
      for (int k = 0; k < BLOCK / 16; k++)
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
          int row = tap / 3 * LINE + tap % 3 + part * (N / 8) * GROUP_ROWS;
          u64 taps = operand(inputs.address(), 64) + (tap * BLOCK + 16 * k) * 8;
          u64 z = operand(relations.address(), ROWS, GROUP_ROWS * 16) + 2 * k * ROWS + row;
          multiply_add(sums[part], taps, z);
        }
      if (tap == 0) {  // the tensor cores now have work, so free the last block's buffers
        commit_products();
        await_products<1>();
        if (block > 0) warp_arrives(last_relation), last_input.leave(x);
        begin_products();
      }
    }
    commit_products();
    last_input = inputs, last_relation = relations.empty();
    inputs.advance(), relations.advance();
  }
  await_products<0>();
  warp_arrives(last_relation), last_input.leave(x);
#pragma unroll
  for (int part = 0; part < PARTS; part++) pin(sums[part]);
}

// The conv's rows are packed so that a thread's upper and lower row are adjacent channels.
DEVICE void write_result(const Arguments& x, int pair, float (&sums)[PARTS][N / 2]) {
  u32 thread = threadIdx.x;
  asm volatile("" : "+r"(thread));  // or every address is made before the conv, and spills
  int channel = thread / 4 * 2;
  float bias[2] = {x.bias[channel], x.bias[channel + 1]};
  float unit = Units(x, pair).out;
  auto finish = [&](float sum, int h) {
    sum = sum * unit + bias[h];
    return POOL && sum < 0 ? sum * x.slope : sum;
  };
  Two* out = x.out + (u64)pair * (OUT_H * OUT_W / (POOL ? 4 : 1) * 32) + channel / 2;
#pragma unroll
  for (int group = 0; group < PARTS * N / 8; group++) {
    const float* s = &sums[0][0] + 4 * group;
    if constexpr (POOL) {  // a thread holds all four corners of a cell
      int y = group / (OUT_W / 8), cell = y / 2 * (OUT_W / 2) + group % (OUT_W / 8) * 4 + thread % 4;
      if (y % 2 || y >= OUT_H) continue;
      const float* below = s + 4 * STRIPS;
      float best[2];
#pragma unroll
      for (int h = 0; h < 2; h++)
        best[h] = max_or_nan(max_or_nan(s[2 * h], s[2 * h + 1]),
                             max_or_nan(below[2 * h], below[2 * h + 1]));
      write(out[cell * 32], finish(best[0], 0), finish(best[1], 1));
    } else {
#pragma unroll
      for (int i = 0; i < 2; i++) {
        u32 column = 8 * group + thread % 4 * 2 + i, pitch = STRIPS ? OUT_W : W;
        int y = column / pitch, along = column % pitch;
        if (y < OUT_H && along < OUT_W)
          write(out[(y * OUT_W + along) * 32], finish(s[i], 0), finish(s[i + 2], 1));
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(384, 1) one_pass(const __grid_constant__ Arguments x) {
  u32 base = (u32)__cvta_generic_to_shared(shared);
  Inputs inputs{{base + INPUTS_AT, base + BARRIERS_AT}, (int)blockIdx.x, 0};
  Relations relations{base, base + BARRIERS_AT + 64};
  if (threadIdx.x == 0) {
    inputs.init(1, 384), relations.init(256, 128);
    show_to_tensor_cores();
    for (Inputs first = inputs; first.step < SLOTS; first.advance()) {
      ((u32*)(shared + COUNTS_AT))[first.slot] = 0;
      first.send(x, first.step);
    }
  }
  __syncthreads();

  int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);
  if (warpgroup == 0) {
    if (PARTS > 1) asm volatile("setmaxnreg.inc.sync.aligned.u32 200;");
    for (; inputs.pair < x.pairs; inputs.pair += gridDim.x, inputs.step = 0) {
      if (ATTEND) attend(x, inputs, inputs.pair, 0);
      float sums[PARTS][N / 2] = {};  // left undefined, they would serialise the products
      convolve(x, inputs, relations, sums);
      write_result(x, inputs.pair, sums);
    }
  } else {
    if (PARTS > 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 152;");
    for (; inputs.pair < x.pairs; inputs.pair += gridDim.x, inputs.step = 0) {
      if (ATTEND) attend(x, inputs, inputs.pair, warpgroup);
      relate(x, inputs, relations, inputs.pair, 3 * (warpgroup - 1));
    }
  }
}
