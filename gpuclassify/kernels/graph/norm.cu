// Instance and group norm: from a map's moments to the affine map that its readers apply. All sums have a fixed order.
// Parameters: THREADS: of a block.  PORTION: the sites that a warp of `measure` adds up.
#include "graph/job.cuh"
static_assert((THREADS & (THREADS - 1)) == 0 && PORTION % 32 == 0 && !PENDING, "sums halve, and are of a complete map");

// The moments of a map that no convolution has measured. Job: `first` is the number of an item's portions.
extern "C" __global__ void __launch_bounds__(THREADS) measure(const Job job) {
  const int warp = (blockIdx.x * THREADS + threadIdx.x) / 32, lane = threadIdx.x % 32;
  const int chunk = warp % job.in_chunks, portion = warp / job.in_chunks, item = portion / job.first;
  if (item >= job.items) return;
  const Source source = source_of(job, item, chunk);
  const int start = portion % job.first * PORTION, end = min(start + PORTION, sites_of(job.in_shape));
  float moments[16] = {}, values[8];
#pragma unroll 4
  for (int index = start + lane; index < end; index += 32) {
    load_vector(source, site_at(index, job.in_shape), values);
#pragma unroll
    for (int i = 0; i < 8; i++) moments[2 * i] += values[i], moments[2 * i + 1] += values[i] * values[i];
  }
  add_over_lanes<16>(moments);
#pragma unroll
  for (int i = 0; i < 4; i++) moments[i % 2] += from_lane(moments[i % 2], 1 + i / 2);
  if (lane % 4 == 0) job.moments[warp * 8 + lane / 4] = make_float2(moments[0], moments[1]);
}

// A *team* of threads takes one group of one item. Neighbouring threads are in neighbouring teams.
// Job: `first` portions, of `stages` channels each; counts[0] is a team's size, a power of 2; `weights` are the scales.
extern "C" __global__ void __launch_bounds__(THREADS, 2) settle(const Job job) {
  const int team = job.counts[0], teams = THREADS / team, member = threadIdx.x / teams;
  const int number = min(blockIdx.x * teams + threadIdx.x % teams, job.items * job.groups - 1);
  const int item = number / job.groups, group = number % job.groups, channels = job.out_channels / job.groups;
  double *sums = (double*)shared_memory(), *squares = sums + THREADS, sum = 0, square = 0;
  for (int channel = group * channels; channel < (group + 1) * channels; channel++)
#pragma unroll 8
    for (int portion = member; portion < job.first; portion += team) {
      const float2 moments = __ldg(job.moments + ((item * job.first + portion) * job.stages + channel));
      sum += moments.x, square += moments.y;
    }
  sums[threadIdx.x] = sum, squares[threadIdx.x] = square;
  for (int half = THREADS / 2; __syncthreads(), half >= teams; half /= 2)
    if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half], squares[threadIdx.x] += squares[threadIdx.x + half];

  const int padded = 8 * chunks_of(job.out_channels), end = group == job.groups - 1 ? padded : (group + 1) * channels;
  for (int channel = group * channels + member; channel < end; channel += team) {
    const double count = (double)channels * sites_of(job.in_shape), mean = sums[threadIdx.x % teams] / count;
    const double variance = fmax(squares[threadIdx.x % teams] / count - mean * mean, 0.0);
    const float scale = ((const float*)job.weights)[channel] / sqrt(variance + job.epsilon);
    float* out = (float*)job.out + 2 * item * padded + channel / 8 * 16 + channel % 8;
    out[0] = scale, out[8] = job.bias[channel] - mean * scale;
  }
}
