// Any convolution, in 2-D or 3-D, on the tensor cores.
//
// A *patch* is the 64 rows of a product, whose columns are the filters. It has 8 *cells* of 8 neighbouring sites.
// A block takes one *tile* after another: the patches of its two *consumer* warpgroups, for one *group* of filters.
// A tile has one of two forms:
//   box      8 * DOWN rows of 16 * ACROSS sites in one plane, with the consumers side by side. A patch's cells lie DOWN
//            rows apart, so each lane holds a column of neighbours, and what lies under one patch serves the next too.
//   LINEAR   128 * DOWN consecutive sites of a *run* of items, through all their rows and planes, so that small maps
//            fill their tiles. If a stage has several taps, the rows and planes are numbered with their padding.
//
// A *stage* holds DEPTH chunks of the input under a tile, with their weights. It is copied once and serves
// TAP_ROWS x TAP_COLS taps, each of which is only an offset. Stages pass through a ring of *slots* in shared memory,
// which the *producer* warps fill.
//
// With SPLIT, the stages run three times: low x high, high x low and high x high. Tensor cores round their sums toward
// zero, so each stage then starts afresh, and is added up outside them.
//
// Parameters:
//   CELLS: the filters of a group / 8.  LINEAR, DOWN, ACROSS, DEPTH, TAP_ROWS, TAP_COLS, SLOTS: above.
//   SY, SX, DY, DX: stride and dilation.  PRODUCERS: their threads.  SLOT_BYTES: a check on tiling.py.
//   ROWS, COLS, PITCH: the staged input of one chunk.  MARGIN: its columns to the left of the tile's own.
//   THROUGH_CACHE: it is copied through the L1 cache, because its sites lie apart in device memory.
//   IN_REGISTERS: products take the input from registers, not from shared memory.
//   DRIFT: nobody waits but for a stage or a slot, so one consumer can store its results while the other multiplies.
// Job:
//   tiles: all of them.  counts: those along z, y and x, or along x those of a run.  groups: those of filters.
//   stages: those of a tile.  slices: the stages that cover the channels.
//   grid: the sites that LINEAR counts through.  run_items: the items of a run.  first: the sites staged before a tile.
#include "graph/phases.cuh"
static_assert(FORMAT != FLOAT && DEPTH % 2 == 0 && DEPTH <= 8, "a product takes 16 channels of fp16");
static_assert(CELLS == 2 || CELLS % 4 == 0, "a lane stores half a vector, or whole ones");
static_assert(SLOTS >= 2 && SLOTS <= 4, "each takes a producer warp and 3 of the 16 barriers");
static_assert(!LINEAR || (ROWS == 1 && ACROSS == 1), "see tiling.py");

constexpr int CONSUMERS = 256;
constexpr int TEAM = PRODUCERS / 32 / SLOTS * 32;  // The producer threads that fill one slot.
constexpr int FILTERS = 8 * CELLS;
constexpr int PATCHES = DOWN * ACROSS;

// The staged input of one chunk. Along an axis with one tap, only what that tap meets is staged.
constexpr int ROW_STRIDE = TAP_ROWS > 1 ? SY : 1;
constexpr int COL_STRIDE = TAP_COLS > 1 ? SX : 1;
constexpr int PLANE = ROWS * PITCH;
static_assert(COL_STRIDE == 1 || IN_REGISTERS, "only ldmatrix can gather a cell's sites");

// The steps through it, to the next patch down and to a patch's next cell, and the sites from one consumer to the other.
constexpr int PATCH_STEP = LINEAR ? 8 : ROW_STRIDE * PITCH;
constexpr int CELL_STEP = DOWN * PATCH_STEP;
constexpr int CONSUMER_STEP = LINEAR ? 64 * DOWN : 8 * ACROSS;

// Where the parts of a slot start, in vectors. It begins with the weights, as [tap][chunk][filter].
constexpr int BIASES = TAP_ROWS * TAP_COLS * DEPTH * FILTERS;
constexpr int AFFINES = BIASES + FILTERS / 4;  // One copy for each warp of the team.
constexpr int INPUT = (AFFINES + PENDING * TEAM / 32 * 4 * DEPTH + 7) / 8 * 8 + (8 - MARGIN % 8) % 8;  // The tile's own columns start a line.
constexpr int SLOT = (INPUT + DEPTH * PLANE + 7) / 8 * 8;
static_assert(16 * SLOT == SLOT_BYTES, "see tiling.py");

INLINE int filled_barrier(int slot, int consumer) { return 3 * slot + consumer; }
INLINE int emptied_barrier(int slot) { return 3 * slot + 2; }
INLINE int consumer_barrier(int consumer) { return 3 * SLOTS + consumer; }
INLINE void hand_over(int barrier, int threads) { DRIFT ? barrier_pass(barrier, threads) : barrier_wait(barrier, threads); }

// A second wait at once after the first orders nothing more. But without it, racecheck takes the first copies into a
// slot for a race with the reads before the barrier, and those reports would hide true ones.
INLINE void repeat_emptied_barrier(int slot) {
  if (!DRIFT) barrier_wait(emptied_barrier(slot), CONSUMERS + TEAM);
}

struct Tile {
  int group;
  int portion;  // Its number among those of its group.
  Site corner;  // For LINEAR, the first item of its run, and along x the number of its first site in that.
};

// Tiles that read the same input come one after the other, so that it is still in the cache.
INLINE Tile tile_at(const Job& job, int turn) {
  u32 number = blockIdx.x + turn * gridDim.x;
  Tile tile = {};
  tile.group = take_digit(number, job.groups);
  tile.portion = number;
  if (!LINEAR) tile.corner.z = take_digit(number, job.counts[0]);
  tile.corner.x = take_digit(number, job.counts[2]) * 2 * CONSUMER_STEP;
  if (!LINEAR) tile.corner.y = take_digit(number, job.counts[1]) * 8 * DOWN;
  tile.corner.item = number;
  return tile;
}

// The site so far from the start of a LINEAR tile. Outside the run, its item is one that does not exist.
INLINE Site linear_site(const Job& job, const Tile& tile, int distance) {
  const int number = tile.corner.x + distance;
  Site site = site_at(number, job.grid);
  const bool in_run = (number >= 0) & (site.item < job.run_items);
  site.item = in_run ? tile.corner.item + site.item : job.items;
  return site;
}

#include "graph/convolve_load.cuh"
#include "graph/convolve_multiply.cuh"
#include "graph/convolve_store.cuh"

INLINE void consume(const Job& job, int consumer, int tiles) {
  u32 peak = 0;
  int slot = 0;
  int refills = tiles * job.stages - SLOTS;
#pragma unroll 1
  for (int turn = 0; turn < tiles; turn++) {
    Residual residual;
    if (RESIDUAL == EARLY) residual.load(job, tile_at(job, turn), consumer);

    Sums sums;
    barrier_wait(filled_barrier(slot, consumer), 128 + TEAM);
    start_from_biases(slot, sums);
#pragma unroll 1
    for (int stage = 0;;) {
      add_stage(job, stage, slot, consumer, sums);
      if (refills-- > 0) {
        hand_over(emptied_barrier(slot), CONSUMERS + TEAM);
        repeat_emptied_barrier(slot);
      }
      if (++slot == SLOTS) slot = 0;
      if (++stage == job.stages) break;
      barrier_wait(filled_barrier(slot, consumer), 128 + TEAM);
    }

    const Tile tile = tile_at(job, opaque(turn));
    if (RESIDUAL == LATE) residual.load(job, tile, consumer);
    if (RESIDUAL) residual.add_to(sums);
    each_sum([&](int patch, int i) { sums[patch][i] = after(sums[patch][i]); });
    if constexpr (HEAD) store_head(job, tile, consumer, sums);
    else store_tile(job, tile, consumer, sums, peak);
  }
  report_overflow(job.overflow, peak);
}

extern "C" __global__ void __launch_bounds__(CONSUMERS + PRODUCERS, 1) layer(const Job job) {
  const int role = warpgroup();
  const int tiles = (job.tiles - blockIdx.x + gridDim.x - 1) / gridDim.x;
  if (role >= 2) {
    give_registers<PRODUCERS == 128 ? 72 : 64>();
    produce(job, tiles * job.stages);
  } else {
    take_registers<PRODUCERS == 128 ? 216 : 192>();
    consume(job, role, tiles);
  }
}
