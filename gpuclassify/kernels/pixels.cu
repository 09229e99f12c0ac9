// The steps before and after the network, for every engine. They give what engines/base/pixels.py gives on a CPU.
// pixels.py has the twins of the structs. There are no parameters.
#include "ptx.cuh"

struct State {
  u32 overflow;    // Some value did not fit fp16.
  u32 not_finite;  // Some score is infinite or NaN.
  u32 range[2];    // The measured percentiles.
};

// A box as the network sees it. Along z, y and x it runs from `origin` by `steps` of 1 or -1.
struct View {
  int origin[3], shape[3], steps[3], swap;
};

struct Input {
  const void* raw;          // [channel][z][y][x] of uint8, uint16 or float.
  const double* stretches;  // [channel][offset, scale, least, most], or null for the measured percentiles.
  float* image;             // [channel][count].
  u32* bins;                // Zero between tiles.
  State* state;
  View view;
  int shape[3], ranks[2], bytes, channels, pitch, count;
};

struct Output {
  const float* scores;  // [class][count], for the sites from `first` on, of which a row has `across`.
  float* totals;        // [class][pixel]: the probabilities of the passes so far.
  const int* wanted;
  void *probabilities, *labels;  // [wanted class][pixel], and [pixel] or null.
  State* state;
  View view;
  int shape[3];
  float threshold;  // Negative for the most probable class.
  int classes, bands, bytes, count, first, across, pass, passes;
};

// 8-bit values are counted in shared memory first: on so few bins, atomics in device memory would queue.
extern "C" __global__ void __launch_bounds__(256) histogram(const Input in) {
  u32* near = (u32*)shared_memory();
  near[threadIdx.x] = 0;
  __syncthreads();
  for (int i = blockIdx.x * 256 + threadIdx.x; i < in.channels * in.shape[0] * in.shape[1] * in.shape[2]; i += gridDim.x * 256) {
    if (in.bytes == 1) atomicAdd(near + ((const unsigned char*)in.raw)[i], 1u);
    else atomicAdd(in.bins + ((const unsigned short*)in.raw)[i], 1u);
  }
  __syncthreads();
  if (near[threadIdx.x]) atomicAdd(in.bins + threadIdx.x, near[threadIdx.x]);
}

// One block finds the values at two ranks, and clears the bins. Each thread owns a run of them.
extern "C" __global__ void __launch_bounds__(256) percentiles(const Input in) {
  const int run = in.bytes == 1 ? 1 : 256, first = threadIdx.x * run;
  int* totals = (int*)shared_memory();
  int total = 0, below = 0;
  for (int i = first; i < first + run; i++) total += in.bins[i];
  totals[threadIdx.x] = total;
  __syncthreads();
  for (int i = 0; i < threadIdx.x; i++) below += totals[i];
#pragma unroll
  for (int end = 0; end < 2; end++) {
    if (in.ranks[end] < below || in.ranks[end] >= below + total) continue;
    int value = first;
    for (int seen = below + in.bins[value]; seen <= in.ranks[end];) seen += in.bins[++value];
    in.state->range[end] = value;
  }
  for (int i = first; i < first + run; i++) in.bins[i] = 0;
}

INLINE int mirror(int i, int size) {
  if (i >= 0 && i < size) return i;
  i = (i < 0 ? -1 - i : i) % (2 * size);
  return i < size ? i : 2 * size - 1 - i;
}

// The pixel that a row and a column of the network's lie on, in an array of this shape. Its mirror images go on past
// its border, so that sites which no result needs are harmless.
INLINE int pixel_at(const View& view, const int* shape, int row, int col) {
  const int y = view.origin[1] + view.steps[1] * (view.swap ? col : row);
  const int x = view.origin[2] + view.steps[2] * (view.swap ? row : col);
  return mirror(y, shape[1]) * shape[2] + mirror(x, shape[2]);
}

extern "C" __global__ void __launch_bounds__(256) prepare(const Input in) {
  const int site = blockIdx.x * 256 + threadIdx.x;
  if (site >= in.count) return;
  const int pixel = pixel_at(in.view, in.shape, site / in.pitch, site % in.pitch);
  for (int channel = 0; channel < in.channels; channel++) {
    const int i = channel * in.shape[0] * in.shape[1] * in.shape[2] + pixel;
    const float raw = in.bytes == 1   ? ((const unsigned char*)in.raw)[i]
                      : in.bytes == 2 ? ((const unsigned short*)in.raw)[i]
                                      : ((const float*)in.raw)[i];
    const double* own = in.stretches + 4 * channel;
    const u32* range = in.state->range;
    const double value = in.stretches ? (raw - own[0]) / own[1] : (raw - (double)range[0]) / (range[1] - range[0]);
    in.image[channel * in.count + site] = fmin(fmax(value, in.stretches ? own[2] : 0), in.stretches ? own[3] : 1);
  }
}

// Rounding and labels.
template <class Probability> INLINE void encode(const Output& out, int pixel, int pixels, Probability probability) {
  for (int band = 0; band < out.bands; band++) {
    const float p = probability(out.wanted[band]);
    const int i = band * pixels + pixel;
    if (out.bytes == 1) ((unsigned char*)out.probabilities)[i] = rintf(p * 255);
    else if (out.bytes == 2) ((unsigned short*)out.probabilities)[i] = rintf(p * 65535);
    else ((float*)out.probabilities)[i] = p;
  }
  if (!out.labels) return;
  int label = 0;
  float best = -1;
  if (out.threshold >= 0) label = probability(1) >= out.threshold;
  else for (int c = 0; c < out.classes; c++)
    if (const float p = probability(c); p > best) best = p, label = c;
  if (out.classes <= 256) ((unsigned char*)out.labels)[pixel] = label;
  else ((unsigned short*)out.labels)[pixel] = label;
}

// Softmax. Of several passes, each adds to the totals, and the last encodes their mean.
extern "C" __global__ void __launch_bounds__(256) softmax(const Output out) {
  const int site = blockIdx.x * 256 + threadIdx.x, pixels = out.shape[0] * out.shape[1] * out.shape[2];
  const int row = (out.first + site) / out.across, col = (out.first + site) % out.across;
  if (site >= out.count || (out.view.swap ? col : row) >= out.shape[1] || (out.view.swap ? row : col) >= out.shape[2]) return;
  const int pixel = pixel_at(out.view, out.shape, row, col);
  const float* scores = out.scores + site;
  float top = scores[0], total = 0, *totals = out.totals + pixel;
  for (int c = 1; c < out.classes; c++) top = fmaxf(top, scores[c * out.count]);
  for (int c = 0; c < out.classes; c++) total += expf(scores[c * out.count] - top);
  if (!(total >= 1)) out.state->not_finite = 1;
  auto probability = [&](int c) { return expf(scores[c * out.count] - top) / total; };
  if (out.passes == 1) return encode(out, pixel, pixels, probability);
  for (int c = 0; c < out.classes; c++) totals[c * pixels] = (out.pass ? totals[c * pixels] : 0) + probability(c);
  if (out.pass == out.passes - 1) encode(out, pixel, pixels, [&](int c) { return totals[c * pixels] / out.passes; });
}
