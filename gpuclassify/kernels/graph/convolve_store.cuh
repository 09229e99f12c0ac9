// From the accumulators of convolve.cu to a map.
// Lane i of warp w has site i / 4 of the cells 2 * w and 2 * w + 1 of each patch. In a box, these make up columns of
// 2 * DOWN neighbours. The filters are so ordered that the lane has a *run* of consecutive channels in each *set* of
// them, which it stores in one piece.
// Parameters:
//   RESIDUAL: add the map `other`, between the activations `before_sum` and `after`. It is loaded LATE, or EARLY: before
//     the products, which then hide the wait.
//   POOL: also store the maxima of 2 x 2 sites.  MOMENTS: also add up what a norm needs, for each consumer.
//   HEAD: store nothing but the scores that a last 1 x 1 convolution makes of the results.
enum { LATE = 1, EARLY };
static_assert(!(POOL || MOMENTS || HEAD) || FORMAT == HALF, "only fp16 is fused");
static_assert(!(POOL || MOMENTS || HEAD || RESIDUAL) || !TRANSPOSED, "a lane's sites must be the output's");
static_assert(!(POOL && LINEAR), "a pool needs the rows of a box");

constexpr int RUN = CELLS > 2 ? 8 : 4;
constexpr int SETS = FILTERS / (4 * RUN);
constexpr int LANE_ROWS = 2 * DOWN;
constexpr int LANE_SITES = LANE_ROWS * ACROSS;  // They are numbered down, then across.

// The first filter of this lane's run in a set, among those of the group.
INLINE int first_filter(int set) { return (4 * set + threadIdx.x % 4) * RUN; }

INLINE float& sum_of(Sums& sums, int set, int lane_site, int channel) {
  const int patch = lane_site / LANE_ROWS * DOWN + lane_site % DOWN;
  const int second_cell = lane_site % LANE_ROWS / DOWN;
  return sums[patch][4 * (set * RUN / 2 + channel / 2) + 2 * second_cell + channel % 2];
}

INLINE Site site_in(const Job& job, const Tile& tile, int consumer, int lane_site) {
  const int row = threadIdx.x / 32 % 4 * LANE_ROWS + lane_site % LANE_ROWS;
  const int col = consumer * CONSUMER_STEP + lane_site / LANE_ROWS * 8 + threadIdx.x % 32 / 4;
  if (LINEAR) return linear_site(job, tile, 8 * row + col);
  return {tile.corner.item, tile.corner.z, tile.corner.y + row, tile.corner.x + col};
}

INLINE void start_from_biases(int slot, Sums& sums) {
#pragma unroll
  for (int set = 0; set < SETS; set++) {
    float biases[RUN];
#pragma unroll
    for (int i = 0; i < RUN; i += 4) Stored::floats_of(shared_memory()[slot * SLOT + BIASES + (first_filter(set) + i) / 4], biases + i);
#pragma unroll
    for (int i = 0; i < LANE_SITES * RUN; i++) sum_of(sums, set, i / RUN, i % RUN) = biases[i % RUN];
  }
}

// This lane's share of the map that is added to a tile.
struct Residual {
  Stored stored[SETS][LANE_SITES];

  METHOD void load(const Job& job, const Tile& tile, int consumer) {
#pragma unroll
    for (int set = 0; set < SETS; set++) {
      const Source source = from_chunk(job.other, (tile.group * FILTERS + first_filter(set)) / 8);
#pragma unroll
      for (int lane_site = 0; lane_site < LANE_SITES; lane_site++) {
        const Site site = site_in(job, tile, consumer, lane_site);
        const bool real = (source.chunks > 0) & (site.item < job.items) & lies_in(job.out_shape, site);
        stored[set][lane_site].load(source, site, real);
      }
    }
  }

  METHOD void add_to(Sums& sums) const {
    const bool has_second_half = RUN == 4 && threadIdx.x % 2;
#pragma unroll
    for (int set = 0; set < SETS; set++) {
#pragma unroll
      for (int lane_site = 0; lane_site < LANE_SITES; lane_site++) {
        float values[8];
        stored[set][lane_site].unpack(values);
#pragma unroll
        for (int i = 0; i < RUN; i++) {
          float& sum = sum_of(sums, set, lane_site, i);
          sum = before_sum(sum) + (has_second_half ? values[4 + i % 4] : values[i]);
        }
      }
    }
  }
};

// `values` are those of a site in an odd row, and of the one above it.
INLINE void store_pooled(const Job& job, const Destination& to, Site site, const float (*values)[RUN]) {
  u32 pairs[RUN / 2];
#pragma unroll
  for (int i = 0; i < RUN; i += 2) {
    const u32 pair = pack(fmaxf(values[0][i], values[1][i]), fmaxf(values[0][i + 1], values[1][i + 1]));
    pairs[i / 2] = max2(pair, from_lane(pair, 4));
  }
  const int shape[] = {job.out_shape[0], job.out_shape[1] / 2, job.out_shape[2] / 2};
  const Site pooled = {site.item, site.z, site.y >> 1, site.x >> 1};
  const int chunk = site.item * chunks_of(job.out_channels) + to.channel / 8;
  const bool real = to.real & (site.x % 2 == 0) & lies_in(shape, pooled);
  store_pairs<RUN>(job.pooled, chunk * sites_of(shape) + index_in(shape, pooled), to.channel, pairs, real);
}

// Each warp leaves its moments in shared memory, after the slots.
INLINE float2* warp_moments(int warp) { return (float2*)(shared_memory() + SLOTS * SLOT) + warp * FILTERS; }

INLINE void share_moments(int set, float* moments) {
  add_over_lanes<2 * RUN, 4>(moments);
  float* shared = (float*)(warp_moments(threadIdx.x / 32) + first_filter(set));
#pragma unroll
  for (int i = 0; i < RUN / 4; i++) shared[threadIdx.x % 32 / 4 * RUN / 4 + i] = moments[i];
}

// Adds up the moments of a consumer's four warps, and stores them as one portion.
INLINE void store_shared_moments(const Job& job, const Tile& tile, int consumer) {
  barrier_wait(consumer_barrier(consumer), 128);
  float2* portion = job.moments + ((2 * tile.portion + consumer) * job.groups.value + tile.group) * FILTERS;
  for (int filter = threadIdx.x % 128; filter < FILTERS; filter += 128) {
    float2 total = {0, 0};
#pragma unroll
    for (int warp = 0; warp < 4; warp++) {
      const float2 moments = warp_moments(4 * consumer + warp)[filter];
      total.x += moments.x;
      total.y += moments.y;
    }
    portion[filter] = total;
  }
}

INLINE void store_tile(const Job& job, const Tile& tile, int consumer, Sums& sums, u32& peak) {
#pragma unroll
  for (int set = 0; set < SETS; set++) {
    const Destination to(job, tile.group * FILTERS + first_filter(set));
    float moments[2 * RUN] = {};
    float last_two[2][RUN];
#pragma unroll
    for (int lane_site = 0; lane_site < LANE_SITES; lane_site++) {
      float* values = last_two[lane_site % 2];
#pragma unroll
      for (int i = 0; i < RUN; i++) values[i] = sum_of(sums, set, lane_site, i);

      Site site = site_in(job, tile, consumer, lane_site);
      const bool real = to.place(job, site);
      store_run<RUN>(job, site, to.channel, values, real, peak);
      if (MOMENTS && real) add_moments<RUN>(moments, values);
      if (POOL && lane_site % 2) store_pooled(job, to, site, last_two);
    }
    if constexpr (MOMENTS) share_moments(set, moments);
  }
  if constexpr (MOMENTS) store_shared_moments(job, tile, consumer);
}

// The accumulators of two cells of filters are just the left operand of a warp's product. `head` has the right one for
// each lane, then the biases. A result that overflows fp16 here makes its scores infinite or NaN, and so is caught.
INLINE void store_head(const Job& job, const Tile& tile, int consumer, const Sums& sums) {
  const int lane = threadIdx.x % 32;
  const float2 bias = __ldg((const float2*)job.head + 16 * CELLS + lane % 4);
  uint2 weights[CELLS / 2];
#pragma unroll
  for (int i = 0; i < CELLS / 2; i++) weights[i] = __ldg((const uint2*)job.head + 32 * i + lane);

  const Destination to(job, 0);
  float zero = 0;  // Unless a score is not finite.
#pragma unroll
  for (int patch = 0; patch < PATCHES; patch++) {
    float scores[] = {bias.x, bias.y, bias.x, bias.y};
#pragma unroll
    for (int i = 0; i < CELLS / 2; i++) mma_sync(scores, pack_vector(sums[patch] + 8 * i), weights[i]);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int score = lane % 4 * 2 + i % 2;
      Site site = site_in(job, tile, consumer, patch / DOWN * LANE_ROWS + i / 2 * DOWN + patch % DOWN);
      const bool real = to.place(job, site) & (score < job.out_channels);
      float* plane = (float*)job.out + (u64)(site.item * job.out_channels + score) * sites_of(job.out_shape);
      store_if(real, plane + index_in(job.out_shape, site), scores[i]);
      zero += 0 * scores[i];
    }
  }
  if (zero != 0) *job.overflow = 1;
}
