// Any convolution in plain fp32 on the ordinary cores: for the probe, after an overflow, and on old cards.
// A thread computes one chunk of filters at RUN sites. Weights are [chunk of filters][tap][channel][8].
// Parameters: THREADS: of a block.  RUN: above.
#include "graph/spread.cuh"
static_assert(FORMAT == FLOAT && !PENDING, "its input is complete");

extern "C" __global__ void __launch_bounds__(THREADS) layer(const Job job) {
  const int sites = sites_of(job.grid), chunk = blockIdx.x % job.groups, taps = sites_of(job.size);
  int items[RUN];
  Site own[RUN];
  float sums[RUN][8];
#pragma unroll
  for (int s = 0; s < RUN; s++) {
    const int index = (blockIdx.x / job.groups * RUN + s) * THREADS + threadIdx.x;
    items[s] = index / sites, own[s] = site_at(index % sites, job.grid);
#pragma unroll
    for (int f = 0; f < 8; f++) sums[s][f] = __ldg(job.bias + 8 * chunk + f);
  }
  const float4* weights = (const float4*)job.weights + chunk * taps * job.in_chunks * 16;
  for (int t = 0; t < taps; t++) {
    const Site tap = site_at(t, job.size);
    for (int c = 0; c < job.in_chunks; c++, weights += 16) {
      const Source source = source_of(job, 0, c);
      float values[RUN][8] = {};
#pragma unroll
      for (int s = 0; s < RUN; s++) {
        const Site at = {own[s].z * job.stride[0] + tap.z * job.dilation[0] - job.before[0],
                         own[s].y * job.stride[1] + tap.y * job.dilation[1] - job.before[1],
                         own[s].x * job.stride[2] + tap.x * job.dilation[2] - job.before[2]};
        const bool real = within(at.z, job.in_shape[0]) & within(at.y, job.in_shape[1]) & within(at.x, job.in_shape[2]);
        if (real && items[s] < job.items) load_vector(advanced(source, items[s], 0), at, values[s]);
      }
#pragma unroll
      for (int i = 0; i < 16; i++) {
        const float4 w = __ldg(weights + i);
#pragma unroll
        for (int s = 0; s < RUN; s++) {
          float *sum = sums[s] + i % 2 * 4, value = values[s][i / 2];
          sum[0] += value * w.x, sum[1] += value * w.y, sum[2] += value * w.z, sum[3] += value * w.w;
        }
      }
    }
  }
  const Destination to(job, 8 * chunk);
  u32 peak = 0;
#pragma unroll
  for (int s = 0; s < RUN; s++) {
    int index;
#pragma unroll
    for (int f = 0; f < 8; f++) sums[s][f] = after(sums[s][f]);
    const bool real = to.place(job, own[s], index) && items[s] < job.items;
    store_run<8>(job, items[s], to.channel, index, sums[s], real, peak);
  }
}
