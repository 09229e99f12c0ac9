// A convolution whose filters fit in registers: the fast path.
//
// Each warpgroup is a *worker* that holds 64 filters for the whole launch. It takes one *item* after another and walks
// down it, keeping the last KH input rows in a ring in shared memory, as [row][chunk][vector]. A tap is then only an
// offset into the ring. An item is CELLS columns of 8 windows, or a strip of 8 * CELLS pixels of a shared map.
//
// With STAGED, the input still lacks its untied bias, maxout or pool. Its rows land in a staging area and are finished
// on their way into the ring, so the finished map never exists in device memory.
// A block's two workers take turns on the tensor cores: one loads and stores while the other multiplies.
#include "sums.cuh"

constexpr int STEPS = KH * KW * CHUNKS / 2;  // Products of 16 channels.
constexpr int RING = STAGED ? KH : KH + AHEAD, RING_ROW = CHUNKS * LINE;

struct Item {
  int site;   // Its first site.
  int col;    // Its first column of sums within the window.
  int start;  // in_start of the site.
};

// A shared map is walked as a matrix whose rows are one vertical tap apart.
INLINE int walk_step(const Job& job) { return pixel_offset(job, LOAD_SY, 0); }

// Items may overlap, and a worker with none left repeats the last. Both only store the same values twice.
INLINE Item locate(const Job& job, int index) {
  index = min(index, job.items - 1);
  int across = OUT_SHARED ? job.across : TILES, rest = index / across, tile = index - rest * across;
  int site = OUT_SHARED ? rest * job.strip * walk_step(job) + tile * 8 * CELLS : rest * 8;
  return {site, OUT_SHARED ? 0 : min(tile * CELLS, SUM_COLS - CELLS), in_start(job, site)};
}

// Whether an input row is the last that a row of sums needs, and which row that is.
INLINE bool completes(int row) { return row >= KH - 1 && (row - KH + 1) % SY == 0; }
INLINE int sum_row(int row) { return (row - KH + 1) / SY; }

#include "resident_load.cuh"

// Adds one row of taps on 16 channels, whose line starts `at`.
INLINE void multiply(float* sums, const uint4* filters, int at) {
#ifdef WGMMA
#pragma unroll
  for (int kx = 0; kx < KW; kx++) wgmma(sums, filters[kx], describe(at + kx * TAP, LINE, CELL_STEP));
#else
  // Each cell of the input is loaded once, for all the taps that meet it.
  at += threadIdx.x / 8 % 2 * LINE + threadIdx.x % 8;
#pragma unroll
  for (int cell = 0; cell < CELLS; cell++)
#pragma unroll
    for (int kx = 0; kx < KW; kx++) {
      if (cell + REUSE_CELLS < CELLS && kx >= REUSE_TAPS) continue;  // A later cell loads the same.
      uint2 values = load_two_matrices(at + cell * CELL_STEP + kx * TAP);
#pragma unroll
      for (int i = 0; kx + i * REUSE_TAPS < KW && i * REUSE_CELLS <= cell; i++)
        mma_sync(sums + 4 * (cell - i * REUSE_CELLS), filters[kx + i * REUSE_TAPS], values);
    }
#endif
}

// Maxout, pool and store for row `y` of an item. `above` carries a pool's earlier rows.
INLINE void store_row(const Job& job, Item item, int y, int block, const float* sums, u32* above, u32& peak) {
  int start = OUT_SHARED ? item.site + y * walk_step(job) : out_start(item.site);
  if (!OUT_SHARED) start += out_offset(job, y / POOL_Y, item.col / POOL_X, 0);
#pragma unroll
  for (int half = 0; half < WARP_CHUNKS; half++) {
    int chunk = chunk_of(block, half);
    if (OUT_CHUNKS % (4 * WARP_CHUNKS) && chunk >= OUT_CHUNKS) continue;
#pragma unroll
    for (int j = 0; j < CELLS / POOL_X; j++) {
      float2 unit = unit_of(sums + 4 * j * POOL_X, half);
#pragma unroll
      for (int dx = 1; dx < POOL_X; dx++) {
        float2 next = unit_of(sums + 4 * (j * POOL_X + dx), half);
        unit = make_float2(fmaxf(unit.x, next.x), fmaxf(unit.y, next.y));
      }
      if (OUT_SHARED) {
        store_cell(job, start, 8 * j, chunk, unit, 8 * j < job.count - start, peak);
      } else if (POOL_Y == 1) {
        store_cell(job, start, j * BLOCK, chunk, unit, true, peak);
      } else {
        u32 pair = pack(after(unit.x), after(unit.y)), &best = above[j * WARP_CHUNKS + half];
        best = y % POOL_Y ? max2(best, pair) : pair;
      }
    }
    if (POOL_Y == 1 || y % POOL_Y != POOL_Y - 1) continue;
#pragma unroll
    for (int j = 0; j < CELLS / POOL_X; j++) {
      u32 best = above[j * WARP_CHUNKS + half];
      peak = peak2(peak, best);
      store_pairs(job, start + out_offset(job, 0, 0, chunk), j * BLOCK, best);
    }
  }
}

// Starts the sums from their biases, which have landed at `untied` if each position has its own.
INLINE void start_sums(const Job& job, int block, int untied, float* sums) {
  const float2* mine = (const float2*)(shared_memory() + untied) + threadIdx.x % 128 / 4;
#pragma unroll
  for (int j = 0; j < CELLS; j++) {
    float2 bias = UNTIED ? mine[32 * j] : bias_of(job, block, 0, 1);
    sums[4 * j] = sums[4 * j + 1] = bias.x, sums[4 * j + 2] = sums[4 * j + 3] = bias.y;
  }
}

extern "C" __global__ void __launch_bounds__(256, 1) layer(const Job job) {
  const int me = warpgroup(), worker = blockIdx.x * 2 + me, block = worker % BLOCKS;
  const int first = worker / BLOCKS, stride = gridDim.x * 2 / BLOCKS;
  const int end = job.items + first - blockIdx.x * 2 / BLOCKS;  // Both workers get the same number of items.
  const int rows = OUT_SHARED ? job.strip + KH - 1 : (SUM_ROWS - 1) * SY + KH;
  const int ring = me * WORKER_VECTORS, landing = STAGED ? ring + RING * RING_ROW : ring;
  const int biases = landing + LANDING_SLOTS * LANDING_ROW;

  // Copies run AHEAD rows before the products, across the ends of items.
  Item ahead = locate(job, first);
  int ahead_index = first, ahead_row = 0, ahead_slot = 0;
  auto fetch_next = [&] {
    if (ahead_index < end) {
      fetch_row(job, ahead, ahead_row, landing + ahead_slot * LANDING_ROW);
      if (UNTIED && completes(ahead_row)) {
        int position = (block * SUM_ROWS + sum_row(ahead_row)) * SUM_COLS + ahead.col;
        copy_run<ROW_BIAS>(biases + ahead_slot * ROW_BIAS, (const uint4*)job.bias + position * 16);
      }
    }
    commit_copies();
    if (++ahead_slot == LANDING_SLOTS) ahead_slot = 0;
    if (++ahead_row == rows) ahead_row = 0, ahead = locate(job, ahead_index += stride);
  };
#pragma unroll 1
  for (int i = 0; i < AHEAD; i++) fetch_next();

  uint4 filters[STEPS];
  const uint4* my_filters = job.weights + block * STEPS * 128 + threadIdx.x % 128;
#pragma unroll
  for (int s = 0; s < STEPS; s++) filters[s] = __ldg(my_filters + s * 128);

  u32 peak = 0, above[CELLS / POOL_X * WARP_CHUNKS] = {};
  int slot = RING - 1;
  if (TURNS && me) barrier_pass(3, 256);
  for (int index = first; index < end; index += stride) {
    const Item item = locate(job, index);
#pragma unroll 1
    for (int row = 0; row < rows; row++) {
      wait_copies<AHEAD - 1>();
      if (!STAGED) publish_to_products();
      barrier_wait(1 + me, 128);
      if (++slot == RING) slot = 0;
      const int landed = STAGED ? ahead_slot : slot;
      if (STAGED) finish_row(shared_memory() + landing + landed * LANDING_ROW, shared_memory() + ring + slot * RING_ROW, peak);
      if (!completes(row)) {
        if (STAGED) barrier_wait(1 + me, 128);
        fetch_next();
        continue;
      }

      float sums[4 * CELLS];
      start_sums(job, block, biases + landed * ROW_BIAS, sums);
      pin(sums);
      if (STAGED) publish_to_products();
      if (TURNS) barrier_wait(3 + me, 256);
      else if (STAGED) barrier_wait(1 + me, 128);
      if (!TURNS) fetch_next();
      begin_products();
#pragma unroll
      for (int ky = 0; ky < KH; ky++) {
        int back = slot - (KH - 1 - ky), at = ring + (back < 0 ? back + RING : back) * RING_ROW;
#pragma unroll
        for (int k = 0; k < CHUNKS / 2; k++) multiply(sums, filters + (ky * CHUNKS / 2 + k) * KW, at + 2 * k * LINE);
      }
      commit_products();
      if (TURNS) barrier_pass(4 - me, 256), fetch_next();  // Free: wgmma runs in the background.
      wait_products<0>();
      pin(sums);
      store_row(job, item, sum_row(row), block, sums, above, peak);
    }
  }
  if (TURNS && !me) barrier_wait(3, 256);
  report_overflow(job, peak);
}
