// Stores the float image as a map. A thread takes SHARE values of one site: all of them, or one chunk.
// A site may take a whole box of pixels, as `Unfold` in operations.py says.
// Parameters:
//   THREADS: those of a block.  CHANNELS: those of the image.  BOX_Z, BOX_Y, BOX_X: the box.
//   THRICE: store high, low and high parts, so that a convolution need round neither operand.
// Job:
//   other: the image.  first: the number of the first item.  counts: the items along z, y and x of the image.
//   size: the steps from one of those to the next, in floats.  in_shape: an item's pixels.  grid: its sites.
//   stride, before: where a site's box lies.
#include "graph/job.cuh"
static_assert(!THRICE || FORMAT == HALF, "other formats hold the image well enough");

constexpr int BOX = BOX_Z * BOX_Y * BOX_X;
constexpr int VALUES = CHANNELS * BOX;
constexpr int STORED = THRICE ? 3 * SHARE : SHARE;
static_assert(SHARE == VALUES || (SHARE == 8 && VALUES % 8 == 0), "no two threads share a chunk");

extern "C" __global__ void __launch_bounds__(THREADS) layer(const Job job) {
  const int first_value = blockIdx.x % (VALUES / SHARE) * SHARE;
  const Site site = site_at(blockIdx.x / (VALUES / SHARE) * THREADS + threadIdx.x, job.grid);
  if (site.item >= job.items) return;
  const Source& image = job.other;
  const Site origin = site_at(job.first + site.item, job.counts);
  const float* pixels = (const float*)image.at + (origin.z * job.size[0] + origin.y * job.size[1] + origin.x * job.size[2]);

  float values[SHARE];
#pragma unroll
  for (int own = 0; own < SHARE; own++) {
    const int i = first_value + own;
    const Site pixel = {0, site.z * job.stride[0] + i / (BOX_Y * BOX_X) % BOX_Z - job.before[0],
                        site.y * job.stride[1] + i / BOX_X % BOX_Y - job.before[1],
                        site.x * job.stride[2] + i % BOX_X - job.before[2]};
    values[own] = lies_in(job.in_shape, pixel) ? __ldg(pixels + (i / BOX * image.part + offset_of(image, pixel))) : 0;
  }

  u32 peak = 0;
#pragma unroll
  for (int first = 0; first < STORED; first += 8) {
    float chunk[8];
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int channel = first + i;
      chunk[i] = channel < STORED ? values[channel % SHARE] : 0;
      const bool is_low_part = THRICE && channel / SHARE == 1;
      if (is_low_part) chunk[i] -= unpack(pack(chunk[i], 0)).x;
    }
    store_run<8>(job, site, first / SHARE * VALUES + first_value + first % SHARE, chunk, true, peak);
  }
  report_overflow(job.overflow, peak);
}
