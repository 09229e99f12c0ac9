// The steps before and after the network, for every engine. They give what engines/host.py gives on a CPU.
// pixels.py has the twins of the structs.
#include "ptx.cuh"

struct State {
  u32 overflow;    // Some value did not fit fp16.
  u32 not_finite;  // Some score is infinite or NaN.
  u32 range[2];    // The measured percentiles.
};

struct Input {
  const void* raw;  // [channel][row][col] of uint8, uint16 or float.
  float* image;     // [channel][count].
  u32* bins;        // Zero between tiles.
  State* state;
  double low, high;
  int bytes, channels, rows, cols;
  int mode, ranks[2];
  int top, left, pitch, count;
};

struct Output {
  const float* scores;  // [class][count], for the sites from `first` on, of which a row has `across`.
  const int* wanted;
  void* probabilities;  // [wanted class][row][col].
  void* labels;         // [row][col], or null.
  State* state;
  float threshold;  // Negative for the most probable class.
  int classes, bands, bytes;
  int count, first, across, rows, cols;
};

// 8-bit values are counted in shared memory first: on so few bins, atomics in device memory would queue.
extern "C" __global__ void __launch_bounds__(256) histogram(const Input in) {
  u32* near = (u32*)shared_memory();
  near[threadIdx.x] = 0;
  __syncthreads();
  for (int i = blockIdx.x * 256 + threadIdx.x; i < in.channels * in.rows * in.cols; i += gridDim.x * 256) {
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

// Stretches and mirrors. The mirror goes on past the border, so that sites which no result needs are harmless.
extern "C" __global__ void __launch_bounds__(256) prepare(const Input in) {
  const int site = blockIdx.x * 256 + threadIdx.x;
  if (site >= in.count) return;
  const int pixel = mirror(site / in.pitch - in.top, in.rows) * in.cols + mirror(site % in.pitch - in.left, in.cols);
  const double low = in.mode == MEASURED ? in.state->range[0] : in.low;
  const double high = in.mode == MEASURED ? in.state->range[1] : in.high;
  for (int channel = 0; channel < in.channels; channel++) {
    const int i = channel * in.rows * in.cols + pixel;
    float value = in.bytes == 1   ? ((const unsigned char*)in.raw)[i]
                  : in.bytes == 2 ? ((const unsigned short*)in.raw)[i]
                                  : ((const float*)in.raw)[i];
    if (in.mode != AS_IS) value = value <= low ? 0 : value >= high ? 1 : (value - low) / (high - low);
    in.image[channel * in.count + site] = value;
  }
}

// Softmax, rounding and labels.
extern "C" __global__ void __launch_bounds__(256) softmax(const Output out) {
  const int site = blockIdx.x * 256 + threadIdx.x;
  const int row = (out.first + site) / out.across, col = (out.first + site) % out.across;
  if (site >= out.count || row >= out.rows || col >= out.cols) return;
  const float* scores = out.scores + site;
  float top = scores[0], total = 0;
  for (int c = 1; c < out.classes; c++) top = fmaxf(top, scores[c * out.count]);
  for (int c = 0; c < out.classes; c++) total += expf(scores[c * out.count] - top);
  if (!(total >= 1)) out.state->not_finite = 1;
  auto probability = [&](int c) { return expf(scores[c * out.count] - top) / total; };

  const int pixel = row * out.cols + col;
  for (int band = 0; band < out.bands; band++) {
    const float p = probability(out.wanted[band]);
    const int i = band * out.rows * out.cols + pixel;
    if (out.bytes == 1) ((unsigned char*)out.probabilities)[i] = rintf(p * 255);
    else if (out.bytes == 2) ((unsigned short*)out.probabilities)[i] = rintf(p * 65535);
    else ((float*)out.probabilities)[i] = p;
  }
  if (!out.labels) return;
  int label = 0;
  if (out.threshold >= 0) label = probability(1) >= out.threshold;
  else while (label < out.classes - 1 && probability(label) != 1 / total) label++;
  if (out.classes <= 256) ((unsigned char*)out.labels)[pixel] = label;
  else ((unsigned short*)out.labels)[pixel] = label;
}
