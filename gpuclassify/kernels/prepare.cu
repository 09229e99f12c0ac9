// The steps before the network, for every engine. They give what engines/base/pixels.py gives on a CPU.
// pixels.py has the twins of the structs. Parameters: RUN: see `prepare`.
#include "input.cuh"
static_assert(RUN > 0, "a thread has work");

// Percentiles are found by counting digits of 16 bits: one for integers, and two for floats, of which the second is
// counted for each percentile separately. 8-bit values are counted in shared memory first, as atomics on so few bins
// would queue in device memory.
extern "C" __global__ void __launch_bounds__(256) histogram(const Input in) {
  u32* block_bins = (u32*)shared_memory();
  block_bins[threadIdx.x] = 0;
  __syncthreads();
  for (int i = blockIdx.x * 256 + threadIdx.x; i < in.channels * in.shape[0] * in.shape[1] * in.shape[2];
       i += gridDim.x * 256) {
    if (in.type == UINT8)
      atomicAdd(block_bins + ((const unsigned char*)in.raw)[i], 1u);
    else if (in.type != FLOAT32)
      atomicAdd(in.bins + (((const unsigned short*)in.raw)[i] ^ (in.type == INT16) << 15), 1u);
    else if (const u32 bits = ((const u32*)in.raw)[i]; is_finite(__int_as_float(bits))) {
      const u32 key = bits >> 31 ? ~bits : bits | 1u << 31;  // Keys rise as the values do.
      if (!in.digit) atomicAdd(in.bins + (key >> 16), 1u);
      for (int end = 0; end < 2 * in.digit; end++)
        if (key >> 16 == in.state->found[end]) atomicAdd(in.bins + (end << 16 | key & 0xffff), 1u);
    }
  }
  __syncthreads();
  if (block_bins[threadIdx.x]) atomicAdd(in.bins + threadIdx.x, block_bins[threadIdx.x]);
}

// One block finds the digits at two ranks, and clears the bins. Each thread owns a run of them.
extern "C" __global__ void __launch_bounds__(256) percentiles(const Input in) {
  const int run = in.type == UINT8 ? 1 : 256;
  u32* totals = (u32*)shared_memory();
  State& state = *in.state;
  for (int table = 0; table <= in.digit; table++) {
    u32 *bins = in.bins + (table << 16) + threadIdx.x * run,
        total = 0,
        below = 0,
        all = 0;
    const u32 ranks[] = {state.ranks[0], state.ranks[1]};
#pragma unroll 16
    for (int i = 0; i < run; i++) total += bins[i];
    __syncthreads();
    totals[threadIdx.x] = total;
    __syncthreads();
    for (int i = 0; i < 256; i++) below += i < threadIdx.x ? totals[i] : 0, all += totals[i];
#pragma unroll
    for (int end = 0; end < 2; end++) {
      u32 rank = (in.digit ? ranks[end] : u32(in.shares[end] * all)) - below,
          key = 0;
      if (rank >= total || (in.digit && end != table)) continue;
      while (rank >= bins[key]) rank -= bins[key++];
      key += threadIdx.x * run + (in.digit ? state.found[end] << 16 : 0);
      state.found[end] = key, state.ranks[end] = rank;
      if (in.type != FLOAT32)
        state.range[end] = int(key) - (in.type == INT16 ? 32768 : 0);
      else if (in.digit)
        state.range[end] = __int_as_float(key >> 31 ? key ^ 1u << 31 : ~key);
    }
    for (int i = 0; i < run; i++) bins[i] = 0;
  }
}

// An index reflected into 0 to `size` - 1, as NumPy's `symmetric` does it.
INLINE int mirror(int i, int size) {
  if (i >= 0 && i < size) return i;
  i = (i < 0 ? -1 - i : i) % (2 * size);
  return i < size ? i : 2 * size - 1 - i;
}

// Stretches, mirrors and turns. The mirror goes on past the border, so that sites which no result needs are harmless.
// A thread takes RUN sites of a row.
extern "C" __global__ void __launch_bounds__(256) prepare(const Input in) {
  const u32 row_threads = (in.pitch + RUN - 1) / RUN;
  const u32 pass = blockIdx.x / in.blocks;
  const u32 thread = (blockIdx.x - pass * in.blocks) * 256 + threadIdx.x;
  const u32 line = thread / row_threads;
  const u32 plane = line / in.rows;
  const u32 first_col = thread - line * row_threads;
  const View view = in.views[pass];

  int pixels[RUN];
  bool is_inside[RUN];
#pragma unroll
  for (int i = 0; i < RUN; i++) {
    int at[3];
    view.place(plane, line - plane * in.rows, first_col + i * row_threads, at);
    const int row = mirror(at[0], in.shape[0]) * in.shape[1] + mirror(at[1], in.shape[1]);
    pixels[i] = row * in.shape[2] + mirror(at[2], in.shape[2]);
    is_inside[i] = lies_in(in.inside, at);
  }

  for (int channel = 0; channel < in.channels; channel++) {
    float values[RUN];
    load_stretched(in, channel, pixels, values);
    float* image = in.image + (pass * in.channels + channel) * in.count;
#pragma unroll
    for (int i = 0; i < RUN; i++) {
      const u32 col = first_col + i * row_threads;
      const u32 site = line * in.pitch + col;
      if (col < in.pitch && site < in.count) image[site] = is_inside[i] ? values[i] : 0;
    }
  }
}

// One axis of [outer][size][inner] floats, resampled to `outputs`.
struct Axis {
  const float* in;
  float* out;
  const int* indices;  // [output][tap], as are the weights.
  const float* weights;
  const float* limits;  // [channel][slices][least, most], or null. Each run of `limited` results lies in one slice.
  int size, outputs, taps, inner, volume, slices, limited, count;
};

extern "C" __global__ void __launch_bounds__(256) resample(const Axis axis) {
  const int i = blockIdx.x * 256 + threadIdx.x,
            line = i / axis.inner,
            first = line % axis.outputs * axis.taps;
  if (i >= axis.count) return;
  const float* in = axis.in + (line / axis.outputs * axis.size * axis.inner + i % axis.inner);
  float total = 0;
  for (int tap = first; tap < first + axis.taps; tap++) total += in[axis.indices[tap] * axis.inner] * axis.weights[tap];
  if (axis.limits) {
    const float* ends = axis.limits + (i / axis.volume * axis.slices + i / axis.limited % axis.slices) * 2;
    total = fminf(fmaxf(total, ends[0]), ends[1]);
  }
  axis.out[i] = total;
}
