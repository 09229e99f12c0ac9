// Attention, without storing the scores: the keys come in *stages*, and the softmax is corrected as its maximum grows.
// A *sequence* is the tokens of one window, or of a whole map. Tables give their sites, so any windows cost nothing.
// In fp16 a warp takes 16 queries on the tensor cores. In the other formats a thread takes one, in plain fp32.
// Parameters:
//   THREADS: those of a block.  BLOCKS: how many a multiprocessor is to hold.  CHUNKS: those of a head.
//   KEYS: those of a stage.  LAST_KEYS: those of the last one, rounded up to 16.  SLOTS: the stages that shared memory holds.
//   CELLS: a head's chunks, rounded up to pairs.  IN_ORDER: the tables of sites only count up, and need not be read.
//   IN_BULK: defined if Hopper's copy engine brings the keys and the values, which then lie in order.
//   BIAS: a matrix of floats [query][key] is added to the scores.
//   TERMS: the relative terms that are looked up for each score. Each is one of the head's VECTORS channels in a fourth map.
//   TERM_PAIRS: in place of that, the pairs of chunks by which the terms lengthen a query. A key is lengthened by its
//     *marks*, which are 1 for its own terms and else 0. The product then adds the terms.
//   SCALES_FIRST: the scores are scaled before their maximum is taken, as something is added or the factor is not positive.
// Job:
//   in: the queries, the keys and the values, each a whole map.  size: the queries and the keys of a sequence.
//   tables: the sites of the queries and of the keys, as [sequence][token]; the number of each [sequence][head]'s bias;
//     and the channel of each [term][query][key] or, with TERM_PAIRS, of each [query][term].  weights: the marks, as [chunk][key].
//   counts: the sequences, the heads, and the blocks of queries.  scale: the factor of the products.
#include "graph/job.cuh"
static_assert(KEYS % 16 == 0 && !PENDING && !RESAMPLED && OUTPUT == MAP, "see attention.py");

constexpr float LOWEST_SCORE = -1e35f;  // Below any bias, and yet finite: so no difference of two maxima is NaN.

// One channel of a source, at a site with this offset.
INLINE float one_value(const Source& source, int offset, u32 channel) {
  const uint4* vector = source.at + (offset + (int)(channel / 8) * PARTS * source.part);
  if (FORMAT == FLOAT) return __ldg((const float*)(vector + channel / 4 % 2 * source.part) + channel % 4);
  auto part = [&](int i) { return unpack(__ldg((const unsigned short*)(vector + i * source.part) + channel % 8)).x; };
  return FORMAT == SPLIT ? part(0) + part(1) / LOW_SCALE : part(0);
}

// One head of one sequence of one item.
struct Head {
  const uint4* maps[3];  // The first chunk of the queries, the keys and the values.
  const float* bias;
  int item, sequence, number, first_chunk, query_block;

  METHOD Head(const Job& job) {
    const Site place = site_at(blockIdx.x, job.counts);
    sequence = place.z;
    item = place.item;
    number = place.y;
    first_chunk = place.y * CHUNKS;
    query_block = place.x;
#pragma unroll
    for (int i = 0; i < 3; i++) maps[i] = from_chunk(job.in[i], first_chunk).at + item * job.in[i].item;
    bias = BIAS ? job.bias + (u64)job.tables[2][sequence * job.counts[1].value + place.y] * job.size[0] * job.size[1] : nullptr;
  }

  METHOD int site_of(const Job& job, int table, int token) const {
    const int place = sequence * job.size[table] + token;
    return IN_ORDER ? place : __ldg(job.tables[table] + place);
  }
  METHOD int query_site(const Job& job, int query) const { return site_of(job, 0, query); }
  METHOD int key_site(const Job& job, int key) const { return site_of(job, 1, key); }

  // The relative term at a place in the last table, for the query at this site.
  METHOD float term(const Job& job, int site, int place) const {
    return one_value(job.in[3], item * job.in[3].item + site, number * VECTORS + __ldg(job.tables[3] + place));
  }

  // What is added to the score of a query for a key.
  METHOD float added(const Job& job, int query, int key) const {
    const int place = query * job.size[1] + key;
    float sum = BIAS ? __ldg(bias + place) : 0;
#pragma unroll
    for (int i = 0; i < TERMS; i++) sum += term(job, query_site(job, query), i * job.size[0] * job.size[1] + place);
    return sum;
  }
};

// On the tensor cores. Each slot in shared memory holds a stage's keys, their marks and their values, each as [chunk][key].
constexpr int PAIRS = (CHUNKS + 1) / 2;  // A product takes two chunks. A query's missing one is 0.
constexpr int KEY_PAIRS = PAIRS + TERM_PAIRS;
constexpr int MARKS = 2 * PAIRS * KEYS;
constexpr int VALUES = 2 * KEY_PAIRS * KEYS;
constexpr int SLOT = VALUES + MARKS;
constexpr float LOG2_E = 1.44269504f;

INLINE int slot_of(u32 stage) { return stage % SLOTS * SLOT; }

#ifdef IN_BULK
INLINE int signal_of(u32 stage) { return SLOTS * SLOT + stage % SLOTS; }

INLINE void prepare_slots() {
  if (threadIdx.x < SLOTS) make_signal(signal_of(threadIdx.x), 1);
  __syncthreads();
}

// Each warp copies some chunks. The last stage is filled up with the first keys, for its values must be finite.
INLINE void fetch_stage(const Job& job, const Head& head, int stage) {
  constexpr int RUNS = SLOT / KEYS;
  const int keys = job.size[1];
  const int count = min(keys - stage * KEYS, KEYS);
  const int warp = warp_number();
  if (count > 0 && is_elected()) {
    const int filling = -count & 15;
    if (warp == 0) expect_vectors(signal_of(stage), RUNS * (count + filling));
#pragma unroll 1
    for (int run = warp; run < RUNS; run += THREADS / 32) {
      const bool is_value = run >= 2 * KEY_PAIRS;
      const int chunk = min(is_value ? run - 2 * KEY_PAIRS : run, CHUNKS - 1);
      const uint4* from = (is_value ? head.maps[2] : head.maps[1]) + (chunk * job.in[1].part + head.key_site(job, 0));
      if (!is_value && run >= 2 * PAIRS) from = (const uint4*)job.weights + (run - 2 * PAIRS) * keys;
      copy_in_bulk(slot_of(stage) + run * KEYS, from + stage * KEYS, count, signal_of(stage));
      if (filling) copy_in_bulk(slot_of(stage) + run * KEYS + count, from, filling, signal_of(stage));
    }
  }
  sync_warp();
}

INLINE void await_stage(const Job& job, int stage) {
  if (stage > 0 && (stage + SLOTS - 1) * KEYS < job.size[1]) __syncthreads();  // All have finished with the slot to refill.
  wait_for_signal(signal_of(stage), stage / SLOTS);
}
#else
INLINE void prepare_slots() {}

// Calls fetch(vector, chunk, key) for this thread's share of so many chunks of a stage.
template <int COUNT, class Fetch> INLINE void each_vector(int stage, Fetch fetch) {
#pragma unroll
  for (int first = 0; first < COUNT * KEYS; first += THREADS) {
    const u32 i = first + threadIdx.x;
    if (first + THREADS <= COUNT * KEYS || i < COUNT * KEYS) fetch(slot_of(stage) + i, i / KEYS, stage * KEYS + i % KEYS);
  }
}

// Past the last stage, it commits an empty group of copies.
INLINE void fetch_stage(const Job& job, const Head& head, int stage) {
  const int keys = job.size[1];
  if (stage * KEYS < keys) {
    each_vector<2 * PAIRS>(stage, [&](int vector, int chunk, int key) {
      const bool real = (key < keys) & (chunk < CHUNKS);
      const int offset = real ? chunk * job.in[1].part + head.key_site(job, key) : 0;
      copy_async_cached(vector, head.maps[1] + offset, real);
      copy_async_cached(vector + VALUES, head.maps[2] + offset, real);
    });
    each_vector<2 * TERM_PAIRS>(stage, [&](int vector, int chunk, int key) {
      copy_async(vector + MARKS, (const uint4*)job.weights + (chunk * keys + min(key, keys - 1)));
    });
  }
  commit_copies();
}

INLINE void await_stage(const Job&, int) {
  wait_copies<SLOTS - 2>();
  publish_to_products();
  __syncthreads();  // This stage is there, and all have finished with the one before.
}
#endif

// A lane has two queries, 8 apart. In each cell of scores it has two neighbouring keys, and in each of results two channels.
// These are the products of the queries and a stage's keys, and of the weights of COUNT keys and their values.
#ifdef WGMMA
static_assert(CELLS == 2 * PAIRS && KEYS % (8 * CELLS) == 0, "both products have one shape");

INLINE void multiply_keys(float* scores, const uint4* queries, int slot) {
#pragma unroll
  for (int cell = 0; cell < KEYS / 8; cell += CELLS) pin(scores + 4 * cell);
  begin_products();
#pragma unroll
  for (int cell = 0; cell < KEYS / 8; cell += CELLS) {
#pragma unroll
    for (int pair = 0; pair < KEY_PAIRS; pair++) wgmma(scores + 4 * cell, queries[pair], describe(slot + 2 * pair * KEYS + 8 * cell, KEYS, 8));
  }
  commit_products();
  wait_products<0>();
#pragma unroll
  for (int cell = 0; cell < KEYS / 8; cell += CELLS) pin(scores + 4 * cell);
}

template <int COUNT> INLINE void multiply_values(float* results, const uint4* weights, int slot) {
  pin(results);
  begin_products();
#pragma unroll
  for (int key = 0; key < COUNT; key += 16) wgmma_transposed(results, weights[key / 16], describe(slot + VALUES + key, 8, KEYS));
  commit_products();
  wait_products<0>();
  pin(results);
}
#else
INLINE void multiply_keys(float* scores, const uint4* queries, int slot) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int cell = 0; cell < KEYS / 8; cell += 2) {
#pragma unroll
    for (int pair = 0; pair < KEY_PAIRS; pair++) {
      const uint4 keys = load_four_matrices(slot + (2 * pair + lane / 8 % 2) * KEYS + (cell + lane / 16) * 8 + lane % 8);
      mma_sync(scores + 4 * cell, queries[pair], make_uint2(keys.x, keys.y));
      mma_sync(scores + 4 * cell + 4, queries[pair], make_uint2(keys.z, keys.w));
    }
  }
}

template <int COUNT> INLINE void multiply_values(float* results, const uint4* weights, int slot) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int key = 0; key < COUNT; key += 16) {
#pragma unroll
    for (int pair = 0; pair < PAIRS; pair++) {
      const uint4 values = load_four_transposed(slot + VALUES + (2 * pair + lane / 16) * KEYS + key + lane % 16);
      mma_sync(results + 8 * pair, weights[key / 16], make_uint2(values.x, values.y));
      mma_sync(results + 8 * pair + 4, weights[key / 16], make_uint2(values.z, values.w));
    }
  }
}
#endif

struct Queries {
  int numbers[2];
  uint4 fragments[KEY_PAIRS];
  float top[2] = {LOWEST_SCORE, LOWEST_SCORE};  // The highest score so far, as a power of 2.
  float total[2] = {};
  float results[8 * PAIRS] = {};

  METHOD Queries(const Job& job, const Head& head) {
    u32 words[2 * KEY_PAIRS][2];
#pragma unroll
    for (int row = 0; row < 2; row++) {
      numbers[row] = (head.query_block * (THREADS / 32) + threadIdx.x / 32) * 16 + threadIdx.x % 32 / 4 + 8 * row;
      const int query = min(numbers[row], job.size[0] - 1);
      const int site = head.query_site(job, query);
#pragma unroll
      for (int chunk = 0; chunk < 2 * PAIRS; chunk++)
        words[chunk][row] = chunk < CHUNKS ? __ldg((const u32*)(head.maps[0] + (site + chunk * job.in[0].part)) + threadIdx.x % 4) : 0;
#pragma unroll
      for (int chunk = 0; chunk < 2 * TERM_PAIRS; chunk++) {
        const int place = (query * 2 * TERM_PAIRS + chunk) * 8 + threadIdx.x % 4 * 2;
        const float share = quick_reciprocal(job.scale);
        words[2 * PAIRS + chunk][row] = pack(head.term(job, site, place) * share, head.term(job, site, place + 1) * share);
      }
    }
#pragma unroll
    for (int i = 0; i < KEY_PAIRS; i++) fragments[i] = make_uint4(words[2 * i][0], words[2 * i][1], words[2 * i + 1][0], words[2 * i + 1][1]);
  }

  // Turns a row's scores into weights, relative to the highest so far. Times `factor`, a score is a power of 2.
  template <int COUNT> METHOD void weigh(float* scores, int row, float factor) {
    auto score = [&](int i) -> float& { return scores[i / 2 * 4 + 2 * row + i % 2]; };
    float highest = score(0);
#pragma unroll
    for (int i = 1; i < COUNT / 4; i++) highest = fmaxf(highest, score(i));
    highest = fmaxf(highest, from_lane(highest, 1));
    highest = fmaxf(highest, from_lane(highest, 2));
    highest = fmaxf(highest * factor, top[row]);

    const float correction = quick_exp2(top[row] - highest);
    top[row] = highest;
    total[row] *= correction;
#pragma unroll
    for (int i = 0; i < 4 * PAIRS; i++) results[i / 2 * 4 + 2 * row + i % 2] *= correction;
#pragma unroll
    for (int i = 0; i < COUNT / 4; i++) {
      score(i) = quick_exp2(fmaf(score(i), factor, -highest));
      total[row] += score(i);
    }
  }

  // Takes the first COUNT keys of a stage. Only the last stage has any that do not exist.
  template <int COUNT, bool IS_LAST> METHOD void attend(const Job& job, const Head& head, int stage) {
    float scores[KEYS / 2] = {};
    multiply_keys(scores, fragments, slot_of(stage));

    const float factor = job.scale * LOG2_E;
#pragma unroll
    for (int i = 0; i < COUNT / 2; i++) {
      const int key = stage * KEYS + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
      const int query = min(numbers[i / 2 % 2], job.size[0] - 1);
      const bool real = !IS_LAST || i / 4 * 8 < COUNT - 16 || key < job.size[1];
      if (SCALES_FIRST && real) scores[i] = fmaf(scores[i], factor, LOG2_E * head.added(job, query, key));
      if (!real) scores[i] = lowest();
    }
#pragma unroll
    for (int row = 0; row < 2; row++) weigh<COUNT>(scores, row, SCALES_FIRST ? 1 : factor);

    // The weights of two cells are just the left operand of a product.
    uint4 weights[COUNT / 16];
#pragma unroll
    for (int i = 0; i < COUNT / 16; i++) weights[i] = pack_vector(scores + 8 * i);
    multiply_values<COUNT>(results, weights, slot_of(stage));
  }

  // A result is a mean of values that fit fp16, so it cannot overflow.
  METHOD void store(const Job& job, const Head& head) {
    const int sites = sites_of(job.out_shape);
    uint4* out = (uint4*)job.out + (head.item * chunks_of(job.out_channels) + head.first_chunk) * sites;
#pragma unroll
    for (int row = 0; row < 2; row++) {
      total[row] += from_lane(total[row], 1);
      total[row] += from_lane(total[row], 2);
      if (numbers[row] >= job.size[0]) continue;
      const float share = quick_reciprocal(total[row]);
      u32* words = (u32*)(out + head.query_site(job, numbers[row])) + threadIdx.x % 4;
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; chunk++)
        words[4 * chunk * sites] = pack(results[4 * chunk + 2 * row] * share, results[4 * chunk + 2 * row + 1] * share);
    }
  }
};

INLINE void on_tensor_cores(const Job& job, const Head& head) {
  prepare_slots();
#pragma unroll
  for (int stage = 0; stage < SLOTS - 1; stage++) fetch_stage(job, head, stage);
  Queries queries(job, head);

  const int last_stage = (job.size[1] - 1) / KEYS;
#pragma unroll 1
  for (int stage = 0; stage < last_stage; stage++) {
    await_stage(job, stage);
    fetch_stage(job, head, stage + SLOTS - 1);
    queries.attend<KEYS, false>(job, head, stage);
  }
  await_stage(job, last_stage);
  queries.attend<LAST_KEYS, true>(job, head, last_stage);
  queries.store(job, head);
}

INLINE void load_chunk(const Job& job, const Head& head, int map, int chunk, int site, float* values) {
  Stored stored;
#pragma unroll
  for (int part = 0; part < PARTS; part++) stored.parts[part] = __ldg(head.maps[map] + ((chunk * PARTS + part) * job.in[map].part + site));
  stored.unpack(values);
}

INLINE void in_plain_fp32(const Job& job, const Head& head) {
  const int number = head.query_block * THREADS + threadIdx.x;
  if (number >= job.size[0]) return;
  const int site = head.query_site(job, number);
  float query[CHUNKS][8];
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; chunk++) load_chunk(job, head, 0, chunk, site, query[chunk]);

  float top = LOWEST_SCORE;
  float total = 0;
  float results[CHUNKS][8] = {};
#pragma unroll 1
  for (int key = 0; key < job.size[1]; key++) {
    const int key_site = head.key_site(job, key);
    float values[8];
    float product = 0;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
      load_chunk(job, head, 1, chunk, key_site, values);
#pragma unroll
      for (int i = 0; i < 8; i++) product += query[chunk][i] * values[i];
    }
    const float score = product * job.scale + head.added(job, number, key);

    const float highest = fmaxf(top, score);
    const float correction = expf(top - highest);
    const float weight = expf(score - highest);
    top = highest;
    total = total * correction + weight;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
      load_chunk(job, head, 2, chunk, key_site, values);
#pragma unroll
      for (int i = 0; i < 8; i++) results[chunk][i] = results[chunk][i] * correction + weight * values[i];
    }
  }

  u32 peak = 0;
  const float share = 1 / total;
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; chunk++) {
#pragma unroll
    for (int i = 0; i < 8; i++) results[chunk][i] *= share;
    store_run<8>(job, {head.item, 0, 0, site}, 8 * (head.first_chunk + chunk), results[chunk], true, peak);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) layer(const Job job) {
  const Head head(job);
  if constexpr (FORMAT == HALF) on_tensor_cores(job, head);
  else in_plain_fp32(job, head);
}
