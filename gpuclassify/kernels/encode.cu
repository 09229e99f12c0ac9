// The steps after the network, for every engine. They give what engines/base/pixels.py gives on a CPU.
// pixels.py has the twin of the struct. There are no parameters.
#include "view.cuh"
enum { SOFTMAX, SIGMOID, NO_ACTIVATION };      // Activations.
enum { LIKELIEST, THRESHOLD, EACH, REGIONS };  // Labels.

struct Output {
  ScoreLayout layout;
  float* totals;  // [class][pixel] of the pass groups so far, and at last their mean. One group may have none.
  const int *wanted, *regions;
  const u64* keys;                                                           // For each plane's random numbers.
  void *probabilities, *labels, *top_classes, *top_probabilities, *sampled;  // [band][pixel], or null.
  State* state;
  View view;
  int shape[3];     // The shape of the pixels.
  int kept[2][3];   // The start and stop of those that count.
  int drawn_at[3];  // Top, left and step.
  int channels, activation, classes, pass_group, pass_groups;
  int bands, bytes, labelling, label_bytes, region_count, ranks;
  float threshold;
};

INLINE int pixels_of(const Output& out) { return out.shape[0] * out.shape[1] * out.shape[2]; }

// This thread's site of the scores.
struct SiteScores {
  const Output& out;
  const float* scores;
  int at[3], pixel;
  bool is_result;
  float top, total;

  __device__ __forceinline__ SiteScores(const Output& out) : out(out) {
    const ScoreLayout& layout = out.layout;
    const u32 site = blockIdx.x * 256 + threadIdx.x;
    const u32 line = (layout.first + site) / layout.across;
    const u32 plane = line / layout.rows;
    u32 row = line - plane * layout.rows;
    u32 col = layout.first + site - line * layout.across;
    is_result = site < layout.count;
    if (layout.thin[1] > 1) {
      is_result &= row % layout.thin[0] == 0 && col % layout.thin[1] == 0;
      row /= layout.thin[0];
      col /= layout.thin[1];
    }
    out.view.place(plane, row, col, at);
    is_result &= lies_in(out.kept, at);
    pixel = (at[0] * out.shape[1] + at[1]) * out.shape[2] + at[2];
    scores = layout.scores + site * layout.site_step;
    if (!is_result) return;

    top = score(0);
    for (int c = 0; c < out.channels; c++) {
      top = fmaxf(top, score(c));
      if (!is_finite(score(c))) out.state->not_finite = 1;
    }
    total = 0;
    if (out.activation == SOFTMAX)
      for (int c = 0; c < out.channels; c++) total += expf(score(c) - top);
  }

  __device__ __forceinline__ float score(int c) const { return scores[(u64)c * out.layout.score_step]; }

  // A class's score after the activation. One sigmoid gives two classes.
  __device__ __forceinline__ float operator()(int c) const {
    if (out.activation == SOFTMAX) return expf(score(c) - top) / total;
    if (out.activation == NO_ACTIVATION) return score(c);
    return 1 / (1 + expf(out.channels > 1 ? -score(c) : c ? -top : top));
  }
};

INLINE void store_number(void* array, int bytes, int i, int number) {
  if (bytes == 1)
    ((unsigned char*)array)[i] = number;
  else
    ((unsigned short*)array)[i] = number;
}

INLINE void store_probability(void* array, int bytes, int i, float p) {
  if (bytes == 4)
    ((float*)array)[i] = p;
  else
    store_number(array, bytes, i, rintf(p * (bytes == 1 ? 255 : 65535)));
}

// Each rank is the best of the classes that come after the one before. Of equals, the lower class is first.
template <class Probability>
INLINE void store_ranks(const Output& out, int pixel, Probability probability) {
  float above = 2;
  for (int rank = 0, before = -1; rank < out.ranks; rank++) {
    float best = -1;
    int best_class = 0;
    for (int c = 0; c < out.classes; c++)
      if (const float p = probability(c); p > best && (p < above || (p == above && c > before)))
        best = p, best_class = c;
    store_number(out.top_classes, 1 + (out.classes > 256), rank * pixels_of(out) + pixel, best_class);
    store_probability(out.top_probabilities, out.bytes, rank * pixels_of(out) + pixel, best);
    above = best, before = best_class;
  }
}

// SplitMix64, as in engines/base/ranks.py.
INLINE u64 scramble(u64 key, u64 position) {
  key += position * 0x9E3779B97F4A7C15;
  key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9;
  key = (key ^ key >> 27) * 0x94D049BB133111EB;
  return key ^ key >> 31;
}

template <class Probability>
INLINE void store_sample(const Output& out, int pixel, const int* at, Probability probability) {
  const u64 step = out.drawn_at[2],
            row = scramble(out.keys[at[0]], out.drawn_at[0] + at[1] * step);
  double total = 0,
         below = 0;
  for (int c = 0; c < out.classes; c++) total += probability(c);
  const double target = (scramble(row, out.drawn_at[1] + at[2] * step) >> 11) * 0x1p-53 * total;
  int drawn = 0;
  for (int c = 0; c < out.classes - 1; c++) drawn += (below += probability(c)) <= target;
  store_number(out.sampled, 1 + (out.classes > 256), pixel, drawn);
}

template <class Probability>
INLINE void store_labels(const Output& out, int pixel, Probability probability) {
  int label = out.labelling == THRESHOLD && probability(1) >= out.threshold;
  float best = -1;
  for (int c = 0; c < out.classes && out.labelling != THRESHOLD; c++) {
    const float p = probability(c);
    const int region = c - (out.classes - out.region_count);
    if (out.labelling == LIKELIEST && p > best) best = p, label = c;
    if (out.labelling == EACH) ((unsigned char*)out.labels)[c * pixels_of(out) + pixel] = p >= out.threshold;
    if (out.labelling == REGIONS && region >= 0 && p > out.threshold) label = out.regions[region];
  }
  if (out.labelling != EACH) store_number(out.labels, out.label_bytes, pixel, label);
}

template <class Probability>
INLINE void store(const Output& out, int pixel, const int* at, Probability probability) {
  for (int band = 0; band < out.bands; band++)
    store_probability(out.probabilities, out.bytes, band * pixels_of(out) + pixel, probability(out.wanted[band]));
  if (out.labels) store_labels(out, pixel, probability);
  if (out.ranks) store_ranks(out, pixel, probability);
  if (out.sampled) store_sample(out, pixel, at, probability);
}

// The activation, rounding, labels, ranks and samples.
// If there are totals, each pass group adds to them, and the last stores their mean.
extern "C" __global__ void __launch_bounds__(256) encode(const Output out) {
  const SiteScores site_scores(out);
  if (!site_scores.is_result) return;
  if (!out.totals) return store(out, site_scores.pixel, site_scores.at, site_scores);
  const int pixels = pixels_of(out);
  float* totals = out.totals + site_scores.pixel;
  for (int c = 0; c < out.classes; c++) totals[c * pixels] = (out.pass_group ? totals[c * pixels] : 0) + site_scores(c);
  if (out.pass_group < out.pass_groups - 1) return;
  for (int c = 0; c < out.classes; c++) totals[c * pixels] /= out.pass_groups;
  store(out, site_scores.pixel, site_scores.at, [&](int c) { return totals[c * pixels]; });
}
