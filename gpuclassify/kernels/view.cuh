// What the kernels around the network share. There are no parameters.
#include "ptx.cuh"

struct State {
  u32 overflow;            // Some value did not fit fp16.
  u32 not_finite;          // Some score is infinite or NaN.
  u32 found[2], ranks[2];  // The digits of the two percentiles so far, and their ranks among the values that start so.
  double range[2];         // The measured percentiles.
};

// A box as the network sees it. Along z, y and x it runs from `origin` by `steps` of 1 or -1.
struct View {
  int origin[3], steps[3], swap;

  __device__ __forceinline__ void place(int plane, int row, int col, int* at) const {
    at[0] = origin[0] + steps[0] * plane;
    at[1] = origin[1] + steps[1] * (swap ? col : row);
    at[2] = origin[2] + steps[2] * (swap ? row : col);
  }

  // The inverse of `place`.
  __device__ __forceinline__ void find(const int* at, int& plane, int& row, int& col) const {
    const int y = (at[1] - origin[1]) * steps[1];
    const int x = (at[2] - origin[2]) * steps[2];
    plane = (at[0] - origin[0]) * steps[0];
    row = swap ? x : y;
    col = swap ? y : x;
  }
};

// How a network has left the scores of one pass, for `count` sites from `first` on.
struct ScoreLayout {
  const float* scores;
  int first, count;
  int across, rows;           // The sites of a row, and the rows of a plane.
  int score_step, site_step;  // The floats to a site's next score, and to the next site.
  int thin[2];                // Only every `thin` row and column is a result.
};

INLINE bool lies_in(const int (*box)[3], const int* at) {
  return at[0] >= box[0][0] && at[0] < box[1][0] && at[1] >= box[0][1] && at[1] < box[1][1] && at[2] >= box[0][2] &&
         at[2] < box[1][2];
}
INLINE bool is_finite(float value) { return fabsf(value) < __int_as_float(0x7f800000); }
