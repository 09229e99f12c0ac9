// Any convolution, in 2-D or 3-D, on the tensor cores.
//
// A *patch* is 8 x 8 sites of one plane: the 64 rows of a product, whose columns are the filters. A block takes one
// *tile* after another: the patches of its two *consumer* warpgroups, one above the other, for one *group* of filters.
// A *stage* holds DEPTH chunks of the input under a tile, with their weights. It is copied once and serves
// TAP_ROWS x TAP_COLS taps, each of which is only an offset. A third warpgroup, the *producer*, fills a ring of stages.
// With DRIFT, nobody waits but for a stage or a slot, so one consumer stores its results while the other multiplies.
// Without it, all three meet before each stage, which also tells the producer that the slot before is free.
//
// With SPLIT, the stages run three times: low x high, high x low and high x high. Tensor cores round their sums toward
// zero, so each stage then starts afresh, and is added up outside them.
//
// Parameters: CELLS: the filters of a group / 8.  DOWN, ACROSS: a consumer's patches.  DEPTH, TAP_ROWS, TAP_COLS: above.
//   SLOTS: the stages in the ring.  SY, SX, DY, DX: stride and dilation.  ROWS, COLS: the staged input of one chunk.
// Job: counts are the tiles along z, y and x; stages are those of one tile.
#include "graph/spread.cuh"
static_assert(FORMAT != FLOAT && DEPTH % 2 == 0 && DEPTH <= 8, "a product takes 16 channels of fp16");
static_assert(CELLS == 2 || CELLS % 4 == 0, "a lane stores half a vector, or whole ones");
static_assert(SLOTS >= 2 && SLOTS <= 5, "each takes 3 of the 16 barriers");

constexpr int FILTERS = 8 * CELLS, PATCHES = DOWN * ACROSS, TAPS = TAP_ROWS * TAP_COLS;
// Along an axis with one tap, only what that tap meets is staged. Otherwise columns are sorted by their remainder of
// the stride, so that a patch's 8 columns lie together.
constexpr int ROW_STRIDE = TAP_ROWS > 1 ? SY : 1, REMAINDERS = TAP_COLS > 1 ? SX : 1;
constexpr int RUN_COLS = (COLS + REMAINDERS - 1) / REMAINDERS, PITCH = REMAINDERS * RUN_COLS, PLANE = ROWS * PITCH;
constexpr int WEIGHTS = TAPS * DEPTH * FILTERS, SLOT = WEIGHTS + (DEPTH * PLANE + 7) / 8 * 8;  // In vectors.
static_assert(ROWS == (16 * DOWN - 1) * ROW_STRIDE + (TAP_ROWS - 1) * DY + 1, "see convolve.py");
static_assert(COLS == (8 * ACROSS - 1) * REMAINDERS + (TAP_COLS - 1) * DX + 1, "see convolve.py");

INLINE int staged_at(u32 row, u32 col) { return row * PITCH + col % REMAINDERS * RUN_COLS + col / REMAINDERS; }
INLINE int filled_barrier(int slot, int consumer) { return 3 * slot + consumer; }
INLINE int emptied_barrier(int slot) { return 3 * slot + 2; }

struct Tile {
  int item, group, portion;  // The portion numbers it among those of its item and group.
  Site corner;
};

// Tiles that read the same input come one after the other, so that it is still in the cache.
INLINE Tile tile_at(const Job& job, int turn) {
  const u32 index = blockIdx.x + turn * gridDim.x, place = index / job.groups, column = place / job.counts[0];
  const u32 row = column / job.counts[2], item = row / job.counts[1];
  const Site corner = {int(place - column * job.counts[0]), int(row - item * job.counts[1]) * 16 * DOWN,
                       int(column - row * job.counts[2]) * 8 * ACROSS};
  return {int(item), int(index - place * job.groups), int(place - item * sites_of(job.counts)), corner};
}

#include "graph/convolve_load.cuh"
#include "graph/convolve_store.cuh"

// Adds one stage. Its weights are [tap][chunk][filter], and this consumer's input starts at `input`.
INLINE void multiply(float (*acc)[4 * CELLS], int weights, int input) {
#pragma unroll
  for (int tap = 0; tap < TAPS; tap++)
#pragma unroll
    for (int k = 0; k < DEPTH; k += 2) {
      const int filters = weights + (tap * DEPTH + k) * FILTERS;
      const int sites = input + k * PLANE + staged_at(tap / TAP_COLS * DY, tap % TAP_COLS * DX);
      auto patch = [&](int p) { return sites + p / ACROSS * 8 * ROW_STRIDE * PITCH + p % ACROSS * 8; };
#ifdef WGMMA
#pragma unroll
      for (int p = 0; p < PATCHES; p++)
        wgmma(acc[p], describe(patch(p), PLANE, ROW_STRIDE * PITCH), describe(filters, FILTERS, 8), true);
#else
      const int lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 2 + lane / 8 % 2;
      uint4 a[PATCHES];
#pragma unroll
      for (int p = 0; p < PATCHES; p++) a[p] = load_four_matrices(patch(p) + lane / 16 * PLANE + row * ROW_STRIDE * PITCH + lane % 8);
#pragma unroll
      for (int j = 0; j < CELLS; j += 2) {
        const uint4 b = load_four_matrices(filters + lane / 8 % 2 * FILTERS + (j + lane / 16) * 8 + lane % 8);
#pragma unroll
        for (int p = 0; p < PATCHES; p++) {
          mma_sync(acc[p] + 4 * j, a[p], make_uint2(b.x, b.y));
          mma_sync(acc[p] + 4 * j + 4, a[p], make_uint2(b.z, b.w));
        }
      }
#endif
    }
}

template <class F> INLINE void each_accumulator(F f) {
#pragma unroll
  for (int i = 0; i < PATCHES * 4 * CELLS; i++) f(i / (4 * CELLS), i % (4 * CELLS));
}

INLINE void consume(const Job& job, int me, int tiles, u32& peak) {
  int slot = 0, left = tiles * job.stages;
#pragma unroll 1
  for (int turn = 0; turn < tiles; turn++) {
    const Tile tile = tile_at(job, turn);
    float sums[PATCHES][4 * CELLS], fresh[PATCHES][4 * CELLS];
    auto acc = FORMAT == SPLIT ? fresh : sums;
    start_from_biases(job, tile, sums);
#pragma unroll 1
    for (int stage = 0; stage < job.stages; stage++) {
      if (FORMAT == SPLIT) each_accumulator([&](int p, int i) { fresh[p][i] = 0; });
      DRIFT ? barrier_wait(filled_barrier(slot, me), 256) : barrier_wait(0, 384);
#pragma unroll
      for (int p = 0; p < PATCHES; p++) pin(acc[p]);
      begin_products();
      multiply(acc, slot * SLOT, slot * SLOT + WEIGHTS + me * 8 * DOWN * ROW_STRIDE * PITCH);
      commit_products();
      wait_products<0>();
#pragma unroll
      for (int p = 0; p < PATCHES; p++) pin(acc[p]);
      if (DRIFT && left-- > SLOTS) barrier_pass(emptied_barrier(slot), 384);
      if (++slot == SLOTS) slot = 0;
      const float share = 3 * stage < 2 * job.stages ? 1.f / LOW_SCALE : 1;
      if (FORMAT == SPLIT) each_accumulator([&](int p, int i) { sums[p][i] = fmaf(fresh[p][i], share, sums[p][i]); });
    }
    each_accumulator([&](int p, int i) { sums[p][i] = after(sums[p][i]); });
    if constexpr (HEAD) store_head(job, tile, me, sums);
    else store_tile(job, tile, me, sums, peak);
  }
}

extern "C" __global__ void __launch_bounds__(384, 1) layer(const Job job) {
  const int role = warpgroup(), all = job.items * job.groups * sites_of(job.counts);
  const int tiles = (all - blockIdx.x + gridDim.x - 1) / gridDim.x;
  u32 peak = 0;
  if (role == 2) produce(job, tiles * job.stages, peak);
  else consume(job, role, tiles, peak);
  report_overflow(job.overflow, peak);
}
