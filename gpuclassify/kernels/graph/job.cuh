// The one argument of every kernel of the `graph` engine, and the maps that they pass on. `JOB` in launch.py is its twin.
//   map      [item][chunk][part][z][y][x] of vectors. An *item* is one tile or window of the batch.
//   scores   [item][channel][z][y][x] of floats
//   affine   [item][chunk][scale, shift][8] of floats
// Parameters:
//   FORMAT: HALF; SPLIT, as a high and a low part; or FLOAT, with 4 channels in each part.
//   PIECES: the sources of the input.  RESAMPLED: some source is subsampled or upsampled.
//   PENDING: some sources still lack an affine map, and after it the activation `on_load`.
//   OUTPUT: the results are a MAP, the SCORES, or the SCALES or SHIFTS of an affine map. Their activation is `after`.
//   ACTIVATIONS: the definitions of the activations.
#include "operands.cuh"
enum { HALF, SPLIT, FLOAT };
enum { MAP, SCORES, SCALES, SHIFTS };
constexpr int PARTS = FORMAT == HALF ? 1 : 2;
constexpr int MAX_SOURCES = 4;
static_assert(FORMAT <= FLOAT && OUTPUT <= SHIFTS && PIECES <= MAX_SOURCES, "see launch.py");

// Results that are rounded to fp16 do not need the last bits of fp32, which take most of these functions' instructions.
namespace activations {
INLINE float expf(float x) { return FORMAT == HALF ? quick_exp(x) : ::expf(x); }
INLINE float __fdividef(float a, float b) { return FORMAT == HALF ? a * quick_reciprocal(b) : ::__fdividef(a, b); }

// The logarithm of the normal distribution's tail is nearly a polynomial. This one gives GELU to 1e-6.
INLINE float gelu(float x) {
  if (FORMAT != HALF) return 0.5f * x * (1 + erff(0.70710678f * x));
  const float size = fabsf(x);
  const float power = -1.0000245f + size * (-1.1508638f + size * (-0.45984858f + size * (-0.051944676f + size * (0.0071269493f - size * 0.00047885258f))));
  return fmaf(-size, quick_exp2(power), fmaxf(x, 0));
}

ACTIVATIONS
}  // namespace activations
using activations::after;
using activations::before_sum;
using activations::on_load;

// Some chunks of the input. Concatenating, cropping and resampling only make more of these, or change their fields.
struct Source {
  const uint4* at;
  const float* affine;  // Or null.
  int chunks;
  int item, part, plane, pitch, col, affine_item;  // The steps along each axis.
  int doublings[3];                                // How often it is upsampled by 2 along z, y and x.
};

struct Tap {
  int index;
  float weight;
};

// A number with the constants that turn a division by it into a multiplication.
struct Divisor {
  u32 value, factor, shift;
};

struct Job {
  Source in[MAX_SOURCES], other;
  void *out, *pooled;
  float2* moments;  // [item][portion][channel]: the sum and the sum of squares of some sites.
  const float2* source_moments;  // Those of each site of the input: see matmul.cu.
  const void *weights, *head;
  const float* bias;
  const Tap* taps[3];
  const int* tables[4];
  u32* overflow;  // Set if a value does not fit fp16.
  int items, in_chunks, in_shape[3], out_channels, out_shape[3];
  int size[3], stride[3], dilation[3], before[3], trim[3];  // A convolution's taps, and where they fall.
  int group_filters, group_channels;                        // Both 0 unless the convolution is grouped.
  Divisor grid[3], counts[3], groups;                       // These and the rest are as each kernel says.
  int tiles, stages, slices, run_items, portions, moment_channels, first;
  float epsilon, scale;
};

INLINE float lowest() { return -__int_as_float(0x7f800000); }
INLINE uint4 pack_vector(const float* v) { return make_uint4(pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7])); }

INLINE int sites_of(const int* shape) { return shape[0] * shape[1] * shape[2]; }
INLINE int chunks_of(int channels) { return (channels + 7) / 8; }
INLINE bool within(int index, int size) { return (u32)index < (u32)size; }

// Divides a number below 2^31 in place, and returns the remainder.
INLINE int take_digit(u32& number, const Divisor& base) {
  const u32 quotient = (__umulhi(number, base.factor) + number) >> base.shift;
  const int digit = number - quotient * base.value;
  number = quotient;
  return digit;
}

struct Site {
  int item, z, y, x;
};

// Sites are numbered along x, y, z and then the items.
INLINE Site site_at(u32 number, const Divisor* grid) {
  const int x = take_digit(number, grid[2]);
  const int y = take_digit(number, grid[1]);
  const int z = take_digit(number, grid[0]);
  return {int(number), z, y, x};
}
INLINE int index_in(const int* shape, Site site) { return (site.z * shape[1] + site.y) * shape[2] + site.x; }
INLINE bool lies_in(const int* shape, Site site) {
  return within(site.z, shape[0]) & within(site.y, shape[1]) & within(site.x, shape[2]);
}

// The rest of a source, from one of its chunks on.
INLINE Source from_chunk(Source source, int chunk) {
  source.at = opaque(source.at + chunk * PARTS * source.part);
  if (source.affine) source.affine += chunk * 16;
  source.chunks -= chunk;
  return source;
}

// The source that starts at a chunk of the input, if each source is padded to a multiple of so many chunks.
template <int MULTIPLE = 1> INLINE Source source_of(const Job& job, int chunk) {
  Source source = job.in[0];
#pragma unroll
  for (int i = 1; i < PIECES; i++) {
    const int padded = (source.chunks + MULTIPLE - 1) / MULTIPLE * MULTIPLE;
    if (chunk < padded) break;
    chunk -= padded;
    source = job.in[i];
  }
  return from_chunk(source, chunk);
}

// Where a site's vector lies in a source.
INLINE int offset_of(const Source& source, Site site) {
  if (RESAMPLED) {
    site.z >>= source.doublings[0];
    site.y >>= source.doublings[1];
    site.x = (site.x >> source.doublings[2]) * source.col;
  }
  return site.item * source.item + site.z * source.plane + site.y * source.pitch + site.x;
}

// One chunk at one site, as it is stored. Loading is apart from unpacking, so that many loads can be under way at once.
struct Stored {
  uint4 parts[PARTS];

  // What is not `real` is 0.
  METHOD void load(const Source& source, Site site, bool real) {
#pragma unroll
    for (int part = 0; part < PARTS; part++) parts[part] = load_if(real, source.at + (offset_of(source, site) + part * source.part));
  }

  METHOD void unpack(float* values) const {
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
      if constexpr (FORMAT == FLOAT) floats_of(parts[part], values + 4 * part);
      else unpack_vector(parts[part], part, values);
    }
  }

  static METHOD void floats_of(uint4 vector, float* values) {
    values[0] = __int_as_float(vector.x);
    values[1] = __int_as_float(vector.y);
    values[2] = __int_as_float(vector.z);
    values[3] = __int_as_float(vector.w);
  }
};

// The affine map of one chunk, and the activation after it.
struct Pending {
  float affine[16];

  METHOD Pending(const uint4* vectors) {
#pragma unroll
    for (int i = 0; i < 4; i++) Stored::floats_of(vectors[i], affine + 4 * i);
  }

  METHOD void apply(float* values) const {
#pragma unroll
    for (int i = 0; i < 8; i++) values[i] = on_load(fmaf(values[i], affine[i], affine[8 + i]));
  }
};

INLINE const uint4* affine_of(const Source& source, int item) { return (const uint4*)(source.affine + item * source.affine_item); }

// The 8 values of a source's first chunk at a site, with nothing lacking.
INLINE void load_values(const Source& source, Site site, float* values) {
  Stored stored;
#pragma unroll
  for (int part = 0; part < PARTS; part++) stored.parts[part] = __ldg(source.at + (offset_of(source, site) + part * source.part));
  stored.unpack(values);
  if (PENDING && source.affine) Pending(affine_of(source, site.item)).apply(values);
}

template <int RUN> INLINE void store_pairs(void* map, int vector, int channel, const u32* pairs, bool real) {
  uint4* to = (uint4*)map + vector;
  if constexpr (RUN == 8) store_if(real, to, make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]));
  else store_if(real, (uint2*)to + channel / 4 % 2, make_uint2(pairs[0], pairs[1]));
}

// Stores a *run* of 4 or 8 channels, from `channel` on, at one site of the output, if that is `real`.
template <int RUN> INLINE void store_run(const Job& job, Site site, int channel, const float* values, bool real, u32& peak) {
  const int sites = sites_of(job.out_shape);
  const int index = index_in(job.out_shape, site);
  const int chunk = site.item * chunks_of(job.out_channels) + channel / 8;
  const int vector = chunk * PARTS * sites + index;

  if constexpr (OUTPUT == SCORES) {
    float* scores = (float*)job.out + ((u64)(site.item * job.out_channels + channel) * sites + index);
#pragma unroll
    for (int i = 0; i < RUN; i++) store_if(real & (channel + i < job.out_channels), scores + i * sites, values[i]);
  } else if constexpr (OUTPUT != MAP) {  // Scales come with no shifts, and shifts with the scales at `bias`.
    float* affine = (float*)job.out + 16 * chunk + channel % 8;
#pragma unroll
    for (int i = 0; i < RUN && real; i++) {
      affine[i] = OUTPUT == SCALES ? values[i] : job.bias[channel + i];
      affine[8 + i] = OUTPUT == SCALES ? 0 : values[i];
    }
  } else if constexpr (FORMAT == FLOAT) {
    float4* out = (float4*)job.out + vector;
#pragma unroll
    for (int i = 0; i < RUN; i += 4)
      if (real) out[i / 4 * sites] = make_float4(values[i], values[i + 1], values[i + 2], values[i + 3]);
  } else {
    u32 high[RUN / 2], low[RUN / 2];
#pragma unroll
    for (int i = 0; i < RUN / 2; i++) {
      high[i] = pack(values[2 * i], values[2 * i + 1]);
      low[i] = low_parts(values[2 * i], values[2 * i + 1], high[i]);
      peak = peak2(peak, high[i]);
    }
    store_pairs<RUN>(job.out, vector, channel, high, real);
    if (FORMAT == SPLIT) store_pairs<RUN>(job.out, vector + sites, channel, low, real);
  }
}

// Adds N values to their sums and their sums of squares, which alternate.
template <int N> INLINE void add_moments(float* moments, const float* values) {
#pragma unroll
  for (int i = 0; i < N; i++) {
    moments[2 * i] += values[i];
    moments[2 * i + 1] += values[i] * values[i];
  }
}

// Adds N values over 8 lanes that lie STEP apart. The k-th of them ends with N / 8 of the totals, from k * N / 8 on.
template <int N, int STEP, int MASK = 4 * STEP> INLINE void add_over_lanes(float* values) {
  const bool keeps_upper = threadIdx.x & MASK;
#pragma unroll
  for (int i = 0; i < N / 2; i++) {
    const float lower = values[i];
    const float upper = values[N / 2 + i];
    values[i] = (keeps_upper ? upper : lower) + from_lane(keeps_upper ? lower : upper, MASK);
  }
  if constexpr (MASK > STEP) add_over_lanes<N / 2, STEP, MASK / 2>(values);
}

// Adds one chunk's moments over each 8 or 32 neighbouring lanes, and stores them as a portion.
template <int LANES> INLINE void store_moments(float2* portion, float* moments, bool real) {
  add_over_lanes<16, 1>(moments);
#pragma unroll
  for (int mask = 8; mask < LANES; mask *= 2) {
    moments[0] += from_lane(moments[0], mask);
    moments[1] += from_lane(moments[1], mask);
  }
  if (real && threadIdx.x % LANES < 8) portion[threadIdx.x % 8] = make_float2(moments[0], moments[1]);
}
