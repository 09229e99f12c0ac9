// All that needs no product, and no statistics of a whole map.
// Parameters:
//   THREADS: those of a block.  RUN: the sites of a row that a thread makes.
//   WORK: COPY; REARRANGE, with the floats at `bias` added if CONSTANT;
//     or a gather, which takes the SUM or the LARGEST of TAPS_Z x TAPS_Y x TAPS_X taps. 0 taps means `size`.
//   COMBINE: what is then done with the map `other`: NONE, ADD, MULTIPLY or MAXIMUM.
//   ONE_CHANNEL, ONE_SITE: that map has no more.
//   ACROSS_CHANNELS: in place of all this, a call of the function that does an `AcrossChannels` operation.
//   TEAM: the threads that then share the channels of a site.
// Job: grid: the threads along z, y and x.  groups: the chunks.
#include "graph/job.cuh"
enum { COPY, REARRANGE, SUM, LARGEST };
enum { NONE, ADD, MULTIPLY, MAXIMUM };
static_assert(WORK <= LARGEST && COMBINE <= MAXIMUM, "see sites.py");

// The channels of one site. Each `AcrossChannels` operation is a function of these, and of the fields of its class.
// The site's TEAM threads take its chunks in turn, so that a block's sites stay in the cache from one pass to the next.
struct Channels {
  const Job& job;
  Site site;
  int begin, end;  // The chunks: all of the site's, or a head's.

  METHOD int count() const { return min(8 * end, (int)job.out_channels) - 8 * begin; }
  METHOD int first_chunk() const { return site.item < job.items ? begin + threadIdx.x / (THREADS / TEAM) : end; }

  // Joins function(value) of all the channels into `result`, in a fixed order.
  template <class Function, class Join> METHOD float reduce(Function function, float result, Join join) const {
#pragma unroll 4
    for (int chunk = first_chunk(); chunk < end; chunk += TEAM) {
      float values[8];
      load_values(source_of(job, chunk), site, values);
#pragma unroll
      for (int i = 0; i < 8; i++)
        if (8 * chunk + i < job.out_channels) result = join(result, function(values[i]));
    }
    if (TEAM == 1) return result;

    float* shared = (float*)shared_memory();
    __syncthreads();
    shared[threadIdx.x] = result;
    __syncthreads();
    result = shared[threadIdx.x % (THREADS / TEAM)];
#pragma unroll
    for (int i = 1; i < TEAM; i++) result = join(result, shared[threadIdx.x % (THREADS / TEAM) + i * (THREADS / TEAM)]);
    return result;
  }

  template <class Function> METHOD float sum(Function function) const {
    return reduce(function, 0, [](float a, float b) { return a + b; });
  }
  METHOD float mean() const { return sum([](float value) { return value; }) / count(); }
  METHOD float largest() const {
    return reduce([](float value) { return value; }, lowest(), [](float a, float b) { return fmaxf(a, b); });
  }

  // Stores function(value) for each channel.
  template <class Function> METHOD void store(Function function) const {
    u32 peak = 0;
#pragma unroll 4
    for (int chunk = first_chunk(); chunk < end; chunk += TEAM) {
      float values[8];
      load_values(source_of(job, chunk), site, values);
#pragma unroll
      for (int i = 0; i < 8; i++) values[i] = 8 * chunk + i < job.out_channels ? after(function(values[i])) : 0;
      store_run<8>(job, site, 8 * chunk, values, true, peak);
    }
    report_overflow(job.overflow, peak);
  }
};

INLINE void softmax(const Channels& channels) {
  const float top = channels.largest();
  const float total = channels.sum([&](float value) { return expf(value - top); });
  channels.store([&](float value) { return expf(value - top) / total; });
}

INLINE void layernorm(const Channels& channels, bool centred, float epsilon) {
  const float mean = centred ? channels.mean() : 0;
  const float squares = channels.sum([&](float value) { return (value - mean) * (value - mean); });
  const float scale = 1 / sqrtf(squares / channels.count() + epsilon);
  channels.store([&](float value) { return (value - mean) * scale; });
}

INLINE void headnorm(const Channels& channels, int heads, bool centred, float epsilon) {
  const int chunks = channels.end / heads;
  for (int begin = 0; begin < channels.end; begin += chunks)
    layernorm({channels.job, channels.site, begin, begin + chunks}, centred, epsilon);
}

INLINE void dividebymean(const Channels& channels, float epsilon) {
  const float scale = 1 / (channels.mean() + epsilon);
  channels.store([&](float value) { return value * scale; });
}

// Pools, resizing and padding. A tap that falls outside the map has no weight, and the index of the nearest site.
INLINE void gather(const Job& job, const Source& source, Site site, float* results) {
  const int counts[] = {TAPS_Z ? TAPS_Z : job.size[0], TAPS_Y ? TAPS_Y : job.size[1], TAPS_X ? TAPS_X : job.size[2]};
#pragma unroll
  for (int i = 0; i < 8; i++) results[i] = WORK == SUM ? 0 : lowest();
#pragma unroll
  for (int tap_z = 0; tap_z < counts[0]; tap_z++) {
    const Tap z = job.taps[0][site.z * counts[0] + tap_z];
#pragma unroll
    for (int tap_y = 0; tap_y < counts[1]; tap_y++) {
      const Tap y = job.taps[1][site.y * counts[1] + tap_y];
#pragma unroll
      for (int tap_x = 0; tap_x < counts[2]; tap_x++) {
        const Tap x = job.taps[2][site.x * counts[2] + tap_x];
        const float weight = z.weight * y.weight * x.weight;
        float values[8];
        load_values(source, {site.item, z.index, y.index, x.index}, values);
#pragma unroll
        for (int i = 0; i < 8; i++) results[i] = WORK == SUM ? fmaf(values[i], weight, results[i]) : fmaxf(results[i], values[i]);
      }
    }
  }
}

// Job: tables[0]: the source's site for each of the output's, or -1.  bias: [chunk][site][8].
INLINE void rearrange(const Job& job, int chunk, Site site, float* values) {
  const int index = index_in(job.out_shape, site);
  const int number = __ldg(job.tables[0] + index);
  const int row = max(number, 0) / job.in_shape[2];
  load_values(source_of(job, chunk), {site.item, row / job.in_shape[1], row % job.in_shape[1], max(number, 0) % job.in_shape[2]}, values);
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const float constant = CONSTANT ? __ldg(job.bias + 8 * (chunk * sites_of(job.out_shape) + index) + i) : 0;
    values[i] = (number < 0 ? 0 : values[i]) + constant;
  }
}

INLINE float combined(float value, float other) {
  return COMBINE == ADD ? value + other : COMBINE == MULTIPLY ? value * other : fmaxf(value, other);
}

INLINE void make(const Job& job, int chunk, Site site, float* values) {
  if (WORK == COPY) load_values(source_of(job, chunk), site, values);
  else if (WORK == REARRANGE) rearrange(job, chunk, site, values);
  else gather(job, source_of(job, chunk), site, values);

  if (COMBINE) {
    float others[8];
    load_values(from_chunk(job.other, ONE_CHANNEL ? 0 : chunk), ONE_SITE ? Site{site.item, 0, 0, 0} : site, others);
#pragma unroll
    for (int i = 0; i < 8; i++) values[i] = combined(values[i], others[ONE_CHANNEL ? 0 : i]);
  }
#pragma unroll
  for (int i = 0; i < 8; i++) values[i] = after(values[i]);
}

extern "C" __global__ void __launch_bounds__(THREADS) layer(const Job job) {
#ifdef ACROSS_CHANNELS
  const Site site = site_at(blockIdx.x * (THREADS / TEAM) + threadIdx.x % (THREADS / TEAM), job.grid);
  const Channels channels = {job, site, 0, (int)job.in_chunks};
  ACROSS_CHANNELS;
#else
  const Site first = site_at(blockIdx.x * THREADS + threadIdx.x, job.grid);
  u32 item = first.item;
  const int chunk = take_digit(item, job.groups);
  if (item >= job.items) return;

  // A thread's sites lie apart, so that neighbouring threads have neighbouring sites.
  const int cols = job.out_shape[2];
  auto col = [&](int i) { return first.x + i * (int)job.grid[2].value; };
  float values[RUN][8];
#pragma unroll
  for (int i = 0; i < RUN; i++) make(job, chunk, {int(item), first.z, first.y, min(col(i), cols - 1)}, values[i]);

  u32 peak = 0;
#pragma unroll
  for (int i = 0; i < RUN; i++) store_run<8>(job, {int(item), first.z, first.y, col(i)}, 8 * chunk, values[i], col(i) < cols, peak);
  report_overflow(job.overflow, peak);
#endif
}
