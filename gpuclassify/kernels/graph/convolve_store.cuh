// From the accumulators of convolve.cu to a map.
// In each patch, lane i of warp w has rows 2 * w and the next, of column i / 4. The filters are so ordered that it has
// a *run* of consecutive channels in each *set* of them, which it stores in one piece.
// Parameters: POOL: also store the maxima of 2 x 2 sites.  MOMENTS: also add up what a norm needs, for each warp.
//   HEAD: store nothing but the scores that a last 1 x 1 convolution makes of the results.
static_assert(!(POOL || MOMENTS || HEAD) || (FORMAT == HALF && UP_Z * UP_Y * UP_X == 1), "only fp16 is fused");

constexpr int RUN = CELLS > 2 ? 8 : 4, SETS = FILTERS / (4 * RUN);

INLINE int accumulator(int set, int row, int channel) { return 4 * (set * RUN / 2 + channel / 2) + 2 * row + channel % 2; }
INLINE int first_filter(const Tile& tile, int set) { return tile.group * FILTERS + (4 * set + threadIdx.x % 4) * RUN; }

INLINE Site site_in(const Tile& tile, int me, int patch, int row) {
  const int y = tile.corner.y + 8 * (me * DOWN + patch / ACROSS) + threadIdx.x / 32 % 4 * 2 + row;
  return {tile.corner.z, y, int(tile.corner.x + 8 * (patch % ACROSS) + threadIdx.x % 32 / 4)};
}

INLINE void start_from_biases(const Job& job, const Tile& tile, float (*sums)[4 * CELLS]) {
#pragma unroll
  for (int i = 0; i < SETS * RUN; i += 4) {
    const float4 four = __ldg((const float4*)(job.bias + first_filter(tile, i / RUN) + i % RUN));
    const float biases[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int j = 0; j < 8 * PATCHES; j++) sums[j / 8][accumulator(i / RUN, j / 4 % 2, i % RUN + j % 4)] = biases[j % 4];
  }
}

INLINE void store_pooled(const Job& job, int item, const Destination& to, Site site, const float (*values)[RUN]) {
  u32 pairs[RUN / 2];
#pragma unroll
  for (int i = 0; i < RUN; i += 2) {
    const u32 pair = pack(fmaxf(values[0][i], values[1][i]), fmaxf(values[0][i + 1], values[1][i + 1]));
    pairs[i / 2] = max2(pair, from_lane(pair, 4));
  }
  const int rows = job.out_shape[1] / 2, cols = job.out_shape[2] / 2, y = site.y / 2, x = site.x / 2;
  const int plane = (item * chunks_of(job.out_channels) + to.channel / 8) * job.out_shape[0] + site.z;
  const bool real = to.real & (site.x % 2 == 0) & (y < rows) & (x < cols);
  store_pairs<RUN>((uint4*)job.pooled + ((plane * rows + y) * cols + x), to.channel, pairs, real);
}

INLINE void store_tile(const Job& job, const Tile& tile, int me, const float (*sums)[4 * CELLS], u32& peak) {
#pragma unroll
  for (int set = 0; set < SETS; set++) {
    const Destination to(job, first_filter(tile, set));
    float moments[2 * RUN] = {};
#pragma unroll
    for (int p = 0; p < PATCHES; p++) {
      float values[2][RUN];
#pragma unroll
      for (int row = 0; row < 2; row++) {
        int index;
        const bool real = to.place(job, site_in(tile, me, p, row), index);
#pragma unroll
        for (int i = 0; i < RUN; i++) {
          const float value = values[row][i] = sums[p][accumulator(set, row, i)];
          if (real) moments[2 * i] += value, moments[2 * i + 1] += value * value;
        }
        store_run<RUN>(job, tile.item, to.channel, index, values[row], real, peak);
      }
      if constexpr (POOL) store_pooled(job, tile.item, to, site_in(tile, me, p, 0), values);
    }
    if constexpr (MOMENTS) {
      add_over_lanes<2 * RUN>(moments);
      const int portion = (tile.item * sites_of(job.counts) + tile.portion) * 8 + threadIdx.x / 32;
      float* out = (float*)(job.moments + (portion * job.groups * FILTERS + first_filter(tile, set)));
#pragma unroll
      for (int i = 0; i < RUN / 4; i++) out[threadIdx.x % 32 / 4 * RUN / 4 + i] = moments[i];
    }
  }
}

// The accumulators of two cells are just the left operand of a warp's product. `head` has the right one for each lane,
// then the biases. A result that overflows fp16 here makes its scores infinite or NaN, and so is caught.
INLINE void store_head(const Job& job, const Tile& tile, int me, const float (*sums)[4 * CELLS]) {
  const int lane = threadIdx.x % 32, first = lane % 4 * 2;
  const float2 bias = __ldg((const float2*)job.head + 16 * CELLS + lane % 4);
  float* out = (float*)job.out + (u64)(tile.item * job.out_channels + first) * sites_of(job.out_shape);
  const Destination to(job, 0);
  float zero = 0;
  uint2 weights[CELLS / 2];
#pragma unroll
  for (int j = 0; j < CELLS / 2; j++) weights[j] = __ldg((const uint2*)job.head + 32 * j + lane);
#pragma unroll
  for (int p = 0; p < PATCHES; p++) {
    float scores[] = {bias.x, bias.y, bias.x, bias.y};
#pragma unroll
    for (int j = 0; j < CELLS; j += 2) {
      const float* s = sums[p] + 4 * j;
      const uint4 a = make_uint4(pack(s[0], s[1]), pack(s[2], s[3]), pack(s[4], s[5]), pack(s[6], s[7]));
      mma_sync(scores, a, weights[j / 2]);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
      int index;
      const bool real = to.place(job, site_in(tile, me, p, i / 2), index) & (first + i % 2 < job.out_channels);
      store_if(real, out + (i % 2 * sites_of(job.out_shape) + index), scores[i]);
      zero += 0 * scores[i];
    }
  }
  if (zero != 0) *job.overflow = 1;
}
