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
  return __ldg((const float2*)job.bias + (UNTIED ? block * positions + position : block) * 32 + threadIdx.x % 128 / 4);
}

// The first activation and maxout, on one cell's sums.
INLINE float2 unit_of(const float* sums, int half) {
  if (PIECES == 1) return make_float2(before(sums[2 * half]), before(sums[2 * half + 1]));
  return make_float2(fmaxf(before(sums[0]), before(sums[2])), fmaxf(before(sums[1]), before(sums[3])));
}

// A warp stores the cell that starts at `at`.
INLINE void store_pairs(const Job& job, int at, u32 pair) { ((u32*)(job.out + at))[threadIdx.x % 32] = transpose(pair); }

INLINE void store_cell(const Job& job, int start, int row, int col, int chunk, float2 unit, u32& peak) {
  float a = after(unit.x), b = after(unit.y);
  if (OUT_SCORES) {
    int channel = chunk * 8 + threadIdx.x % 32 / 4;
    if (channel < OUT_CHANNELS) ((float2*)job.out)[(channel * job.count + start) / 2 + threadIdx.x % 4] = make_float2(a, b);
    return;
  }
  u32 high = pack(a, b);
  peak = peak2(peak, high);
  store_pairs(job, start + out_offset(job, row, col, chunk), high);
  if (SPLIT) store_pairs(job, start + out_offset(job, row, col, OUT_CHUNKS + chunk), low_parts(a, b, high));
}
