// Bias, activation, maxout and pool on the maps that im2col.cu describes. A thread computes one value of 4 windows.
// Biases are [row][col][channel], or [channel] if tied. Parameters: THREADS: of a block.
#include "chain/epilogue.cuh"
static_assert(!IN_SHARED && IN_CHANNELS == PIECES * OUT_CHANNELS, "it reads a product of each window");

extern "C" __global__ void __launch_bounds__(THREADS) layer(const Job job) {
  constexpr int LINES = OUT_ROWS * OUT_COLS * OUT_CHANNELS;
  const int line = blockIdx.x % LINES, site = (blockIdx.x / LINES * THREADS + threadIdx.x) * 4;
  if (site >= job.count) return;
  const int position = line / OUT_CHANNELS;
  float results[4];
  epilogue<4>(position / OUT_COLS, position % OUT_COLS, results, [&](int y, int x, int piece, float* values) {
    const int channel = line % OUT_CHANNELS * PIECES + piece, source = (y * IN_COLS + x) * IN_CHANNELS + channel;
    const float bias = __ldg(job.bias + (UNTIED ? source : channel));
    const float4 v = __ldg((const float4*)((const float*)job.in + source * job.count + site));
    values[0] = v.x + bias, values[1] = v.y + bias, values[2] = v.z + bias, values[3] = v.w + bias;
  });
  *(float4*)((float*)job.out + line * job.count + site) = make_float4(results[0], results[1], results[2], results[3]);
}
