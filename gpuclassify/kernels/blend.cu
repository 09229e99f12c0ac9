// Blends the scores of passes that overlap, as engines/base/pixels.py does on a CPU.
// pixels.py has the twins of the structs. Parameters: BRICK_ROWS, BRICK_COLS: the pixels that one block takes.
#include "view.cuh"
static_assert(BRICK_ROWS * BRICK_COLS == 256, "a thread takes one pixel");

// Where the scores of one pass go among the pixels.
struct Target {
  View view;
  int kept[2][3];  // The start and stop of the pixels that count.
  int corner[3];   // The start of the weights.
};

struct Blend {
  ScoreLayout layout;
  const Target* targets;  // One for each pass.
  const float* weights[3];
  float* sums;  // [channel][pixel] of the weighted scores, and after them the weights.
  State* state;
  u64 pass_step;  // The floats from one pass's scores to the next one's.
  int passes;     // At most 256.
  int channels;
  int shape[3];  // The shape of the pixels.
  int box[2][3];  // The start and stop of those that this launch takes.
  int is_first;  // The sums hold nothing yet.
};

constexpr int CHANNELS_AT_ONCE = 4;

// The first pixel of this block's brick.
INLINE void brick_start(const Blend& job, int* start) {
  const u32 across = (job.box[1][2] - job.box[0][2] + BRICK_COLS - 1) / BRICK_COLS;
  const u32 down = (job.box[1][1] - job.box[0][1] + BRICK_ROWS - 1) / BRICK_ROWS;
  const u32 line = blockIdx.x / across;
  start[0] = job.box[0][0] + line / down;
  start[1] = job.box[0][1] + line % down * BRICK_ROWS;
  start[2] = job.box[0][2] + blockIdx.x % across * BRICK_COLS;
}

// Sets a bit in shared memory for each pass that touches the brick. Each thread tests one pass.
INLINE const u32* touching_passes(const Blend& job, const int* start) {
  u32* bits = (u32*)shared_memory();
  const int sides[3] = {1, BRICK_ROWS, BRICK_COLS};
  bool touches = threadIdx.x < job.passes;
  if (touches) {
    const Target& target = job.targets[threadIdx.x];
#pragma unroll
    for (int axis = 0; axis < 3; axis++)
      touches &= (target.kept[0][axis] < start[axis] + sides[axis]) & (target.kept[1][axis] > start[axis]);
  }
  if (threadIdx.x < 256 / 32) bits[threadIdx.x] = 0;
  __syncthreads();
  if (touches) atomicAdd(bits + threadIdx.x / 32, 1u << threadIdx.x % 32);
  __syncthreads();
  return bits;
}

// The first score that a pass has for a pixel, or null.
INLINE const float* scores_at(const Blend& job, int pass, const int* at) {
  const Target& target = job.targets[pass];
  const ScoreLayout& layout = job.layout;
  int plane, row, col;
  target.view.find(at, plane, row, col);
  const u32 site = (plane * layout.rows + row * layout.thin[0]) * layout.across + col * layout.thin[1] - layout.first;
  if (!lies_in(target.kept, at) || site >= layout.count) return nullptr;
  return layout.scores + pass * job.pass_step + site * layout.site_step;
}

INLINE float weight_at(const Blend& job, int pass, const int* at) {
  float weight = 1;
#pragma unroll
  for (int axis = 0; axis < 3; axis++)
    if (job.weights[axis]) weight *= job.weights[axis][at[axis] - job.targets[pass].corner[axis]];
  return weight;
}

// Adds passes to the sums. A pixel takes them in their order, so its sums do not depend on the batches.
extern "C" __global__ void __launch_bounds__(256) blend(const Blend job) {
  int at[3];
  brick_start(job, at);
  const u32* touching = touching_passes(job, at);
  at[1] += threadIdx.x / BRICK_COLS;
  at[2] += threadIdx.x % BRICK_COLS;
  if (!lies_in(job.box, at)) return;

  const int pixels = job.shape[0] * job.shape[1] * job.shape[2];
  float* sums = job.sums + (at[0] * job.shape[1] + at[1]) * job.shape[2] + at[2];
  const float earlier_weight = job.is_first ? 0 : sums[job.channels * pixels];
  float total_weight = 0;
  for (int first = 0; first < job.channels; first += CHANNELS_AT_ONCE) {
    const int count = job.channels - first;
    float totals[CHANNELS_AT_ONCE];
#pragma unroll
    for (int c = 0; c < CHANNELS_AT_ONCE; c++) totals[c] = job.is_first || c >= count ? 0 : sums[(first + c) * pixels];
    total_weight = earlier_weight;

    for (int word = 0; 32 * word < job.passes; word++) {
      for (u32 bits = touching[word]; bits; bits &= bits - 1) {
        const int pass = 32 * word + __ffs(bits) - 1;
        const float* scores = scores_at(job, pass, at);
        if (!scores) continue;
        const float weight = weight_at(job, pass, at);
        total_weight += weight;
#pragma unroll
        for (int c = 0; c < CHANNELS_AT_ONCE; c++)
          if (c < count) totals[c] += scores[(u64)(first + c) * job.layout.score_step] * weight;
      }
    }

#pragma unroll
    for (int c = 0; c < CHANNELS_AT_ONCE; c++) {
      if (c < count) sums[(first + c) * pixels] = totals[c];
      if (!is_finite(totals[c])) job.state->not_finite = 1;
    }
  }
  sums[job.channels * pixels] = total_weight;
}

// Turns the weighted sums into means.
extern "C" __global__ void __launch_bounds__(256) divide(const Blend job) {
  const int pixel = blockIdx.x * 256 + threadIdx.x;
  const int pixels = job.shape[0] * job.shape[1] * job.shape[2];
  if (pixel >= pixels) return;
  const float weight = job.sums[job.channels * pixels + pixel];
  for (int first = 0; first < job.channels; first += CHANNELS_AT_ONCE) {
    const int count = job.channels - first;
    float* sums = job.sums + first * pixels + pixel;
    float totals[CHANNELS_AT_ONCE];
#pragma unroll
    for (int c = 0; c < CHANNELS_AT_ONCE; c++) totals[c] = c < count ? sums[c * pixels] : 0;
#pragma unroll
    for (int c = 0; c < CHANNELS_AT_ONCE; c++)
      if (c < count) sums[c * pixels] = totals[c] / weight;
  }
}

struct Copy {
  const float* from;
  float* to;
  const State* state;
  int count;
};

// Copies scores, for a later tile or for the host. After an overflow they may be wrong, and NaN tells their reader so.
extern "C" __global__ void __launch_bounds__(256) keep(const Copy copy) {
  const int i = blockIdx.x * 256 + threadIdx.x;
  if (i < copy.count) copy.to[i] = copy.state->overflow ? __int_as_float(0x7fc00000) : copy.from[i];
}
