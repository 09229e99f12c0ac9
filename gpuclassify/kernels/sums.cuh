// From the tensor cores' sums to a map. resident.cu and streamed.cu share it.
//
// A warpgroup multiplies a block of 64 filters by CELLS cells. For each cell, lane i of warp w gets 4 sums: sites
// 2 * (i % 4) and the next, of filter 16 * w + i / 4, then of the filter 8 further. With PIECES = 2 those two filters
// are the pieces of one maxout unit, and a warp makes one chunk. Otherwise it makes two.
#include "maps.cuh"

constexpr int WARP_CHUNKS = 2 / PIECES;

INLINE int chunk_of(int block, int half) { return (block * 4 + threadIdx.x / 32 % 4) * WARP_CHUNKS + half; }

// The biases of this thread's two filters. They are stored [block][position][filter pair].
INLINE float2 bias_of(const Job& job, int block, int position, int positions) {
  const float2* mine = (const float2*)job.bias + threadIdx.x % 128 / 4;
  return __ldg(mine + (UNTIED ? block * positions + position : block) * 32);
}

// The first activation and maxout, on one cell's sums.
INLINE float2 unit_of(const float* sums, int half) {
  if (PIECES == 1) return make_float2(before(sums[2 * half]), before(sums[2 * half + 1]));
  return make_float2(fmaxf(before(sums[0]), before(sums[2])), fmaxf(before(sums[1]), before(sums[3])));
}

// A warp stores one cell. Cells past the last site are not `real`: a branch around them would cost more than this.
INLINE void store_pairs(const Job& job, int start, int offset, u32 pair, bool real = true) {
  u32* mine = (u32*)(job.out + start) + threadIdx.x % 32;
  pair = transpose(pair);
  if (real) mine[4ll * offset] = pair;
}

INLINE void store_cell(const Job& job, int start, int offset, int chunk, float2 unit, bool real, u32& peak) {
  float a = after(unit.x), b = after(unit.y);
  if (OUT_SCORES) {
    int channel = chunk * 8 + threadIdx.x % 32 / 4;
    float* mine = (float*)job.out + channel * job.count + start + threadIdx.x % 4 * 2;
    if (real && channel < OUT_CHANNELS) *(float2*)(mine + offset) = make_float2(a, b);
    return;
  }
  u32 high = pack(a, b);
  peak = peak2(peak, real ? high : 0);
  start += out_offset(job, 0, 0, chunk);
  store_pairs(job, start, offset, high, real);
  if (SPLIT) store_pairs(job, start + out_offset(job, 0, 0, OUT_CHUNKS), offset, low_parts(a, b, high), real);
}
