// A tile's raw pixels and their stretch, for prepare.cu and tint.cu. There are no parameters.
#include "view.cuh"

struct Input {
  const void* raw;          // [channel][z][y][x] of `type`, or [z][y][x][channel] if `is_interleaved`.
  const double* stretches;  // [channel][offset, scale, least, most], or null for the measured percentiles.
  const View* views;        // One for each pass.
  float* image;             // [pass][channel][count].
  u32* bins;                // [2][65536], zero between launches.
  State* state;
  double shares[2];                        // The share of the values that lies below each percentile.
  int shape[3], inside[2][3];              // Outside this start and stop the image is 0.
  int type, channels, pitch, rows, count;  // A row of the image has `pitch` sites, and a plane `rows` rows.
  int blocks;                              // The blocks of each pass.
  int digit;                               // Which 16 bits of a float are counted.
  int is_interleaved;
};
enum { UINT8, UINT16, INT16, FLOAT32 };

template <class T, int COUNT> INLINE void load_as(const Input& in, int channel, const int (&pixels)[COUNT], float* values) {
  const int channel_step = in.is_interleaved ? 1 : in.shape[0] * in.shape[1] * in.shape[2];
  const int pixel_step = in.is_interleaved ? in.channels : 1;
  const T* raw = (const T*)in.raw + channel * channel_step;
#pragma unroll
  for (int i = 0; i < COUNT; i++) values[i] = raw[pixels[i] * pixel_step];
}

// The stretched values of some pixels of one channel. All are loaded first, so that their waits overlap.
template <int COUNT> INLINE void load_stretched(const Input& in, int channel, const int (&pixels)[COUNT], float* values) {
  const double* stretch = in.stretches + 4 * channel;
  const double* range = in.state->range;
  const double offset = in.stretches ? stretch[0] : range[0];
  const double scale = in.stretches ? stretch[1] : range[1] - range[0];
  const double low = in.stretches ? stretch[2] : 0;
  const double high = in.stretches ? stretch[3] : 1;

  if (in.type == UINT8) load_as<unsigned char>(in, channel, pixels, values);
  else if (in.type == UINT16) load_as<unsigned short>(in, channel, pixels, values);
  else if (in.type == INT16) load_as<short>(in, channel, pixels, values);
  else load_as<float>(in, channel, pixels, values);

#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    const double value = (values[i] - offset) / scale;
    const float clipped = fmin(fmax(value, low), high);
    values[i] = value == value && is_finite(clipped) ? clipped : 0;
  }
}

INLINE float stretched(const Input& in, int channel, int pixel) {
  const int pixels[] = {pixel};
  float value;
  load_stretched(in, channel, pixels, &value);
  return value;
}
