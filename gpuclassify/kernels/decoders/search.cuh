// What the decoders share. engines/base/decoders/search.py explains the words, and structs.py has the twins.
#include "ptx.cuh"

struct Outcome {
  u32 is_cut;         // What lies beyond the rim might change a wanted pixel.
  u32 is_unfinished;  // The kernels have given up, and the host must decode the maps.
};

// The start and the stop of a box, along y and x.
struct Bounds {
  int start[2], stop[2];
};

struct Search {
  const float* maps;  // [map][pixel].
  u32* seeds;         // The result: 1 + the index of each pixel's seed, or 0.
  Outcome* outcome;
  Bounds wanted, rim;
  int planes, rows, cols, min_size;
  float threshold;  // Of a logit or of a probability, as the maps are.

  METHOD int pixels() const { return planes * rows * cols; }
  METHOD float map(int number, int pixel) const { return maps[(u64)number * pixels() + pixel]; }

  template <class T> METHOD bool is_wanted(T top, T left, T bottom, T right) const {
    return top < wanted.stop[0] && left < wanted.stop[1] && bottom > wanted.start[0] && right > wanted.start[1];
  }

  template <class T> METHOD bool is_near_rim(T top, T left, T bottom, T right, T distance) const {
    return top < rim.start[0] + distance || left < rim.start[1] + distance || bottom > rim.stop[0] - distance ||
           right > rim.stop[1] - distance;
  }
};

INLINE int thread_number() { return blockIdx.x * THREADS + threadIdx.x; }
