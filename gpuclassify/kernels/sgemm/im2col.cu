// The `sgemm` engine's maps are fp32 [row][col][channel][window]. This kernel gathers each position's taps into the
// matrix [tap][channel][window], so that a convolution is one cuBLAS call, batched over positions.
// A thread copies one row of taps for 4 windows. The first layer reads the image, which is [channel][pixel].
// Parameters: KH, KW: taps.  THREADS: of a block.
#include "chain/job.cuh"
static_assert(!OUT_SHARED && OUT_CHANNELS == KH * KW * IN_CHANNELS, "the output is each window's matrix");

extern "C" __global__ void __launch_bounds__(THREADS) layer(const Job job) {
  constexpr int LINES = OUT_ROWS * OUT_COLS * KH;
  const int line = blockIdx.x % LINES, site = (blockIdx.x / LINES * THREADS + threadIdx.x) * 4;
  if (site >= job.count) return;
  const int y = line / (KH * OUT_COLS) * SY - PAD_TOP + line % KH, left = line / KH % OUT_COLS * SX - PAD_LEFT;
  const float* in = (const float*)job.in + (IN_SHARED ? pixel_of(job, site) : site);
  float* out = (float*)job.out + line * KW * IN_CHANNELS * job.count + site;
#pragma unroll 8
  for (int i = 0; i < KW * IN_CHANNELS; i++) {
    const int x = left + i / IN_CHANNELS, channel = i % IN_CHANNELS;
    float4 values = make_float4(0, 0, 0, 0);
    if (!PADDED || inside_input(y, x)) {
      if (IN_SHARED) {
        const float* pixel = in + channel * job.in_count + pixel_offset(job, y, x);
        values = make_float4(__ldg(pixel), __ldg(pixel + 1), __ldg(pixel + 2), __ldg(pixel + 3));
      } else {
        values = __ldg((const float4*)(in + ((y * IN_COLS + x) * IN_CHANNELS + channel) * job.count));
      }
    }
    *(float4*)(out + i * job.count) = values;
  }
}
