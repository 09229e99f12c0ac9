// Wide dense layers and 1 x 1 convolutions of whole maps, in fp16 on Hopper. convolve.cu does them everywhere else.
//
// The sites of all the items are the *rows* of one matrix. A *tile* is ROWS of them, for one *group* of filters.
// A *stage* holds DEPTH chunks of a tile's input, with their weights. The copy engine brings the stages into a ring of
// *slots* in shared memory. The blocks of a cluster take neighbouring tiles of one group, and share the weights' copies.
// A block's two *consumer* warpgroups take its tiles in turn, so one stores its results while the other multiplies.
//
// Parameters:
//   CELLS: the filters of a group / 8.  PATCHES: the rows of a tile / 64.  DEPTH, SLOTS: above.
//   CLUSTER: the blocks of a cluster.
//   RESIDUAL: the map `other` is added.
//   PORTIONS: if not 0, the input lacks a layer norm, and each of its sites has so many portions of `source_moments`.
//     The results are then divided by the site's standard deviation. CENTRED: that is taken about the mean, not about 0.
//   MOMENTS: the moments of each site's results are stored, as [item][group][site].
// Job:
//   tiles: the turns of all clusters.  groups: those of filters.  stages: those of a tile.  grid[2]: the sites of an item.
//   scale: 1 / the input's channels.  epsilon: the norm's.
#include "graph/job.cuh"
static_assert(FORMAT == HALF && OUTPUT == MAP && PIECES == 1 && !PENDING && !RESAMPLED, "see matmul.py");

constexpr int CONSUMERS = 256;
constexpr int PRODUCER_WARPS = 4;
constexpr int FILTERS = 8 * CELLS;
constexpr int ROWS = 64 * PATCHES;

// A slot holds the weights as [chunk][filter], and then the input as [chunk][row].
// After the slots come their signals, and the biases of each consumer warp.
constexpr int INPUT = DEPTH * FILTERS;
constexpr int SLOT = INPUT + DEPTH * ROWS;
INLINE int filled_signal(int slot) { return SLOTS * SLOT + slot; }
INLINE int emptied_signal(int slot) { return SLOTS * SLOT + SLOTS + slot; }
INLINE int staged_biases() { return SLOTS * (SLOT + 2) + threadIdx.x / 32 * FILTERS / 4; }
INLINE int turn_barrier(int consumer) { return 1 + consumer; }

// The place of a stage in the ring.
struct Ring {
  int slot;
  u32 lap;

  METHOD Ring(u32 stages_before) : slot(stages_before % SLOTS), lap(stages_before / SLOTS) {}

  METHOD void advance() {
    if (++slot < SLOTS) return;
    slot = 0;
    lap++;
  }
};

struct Tile {
  int group, first_row;

  METHOD Tile(const Job& job, int turn) {
    u32 number = blockIdx.x / CLUSTER + turn * (gridDim.x / CLUSTER);
    group = take_digit(number, job.groups);
    first_row = (number * CLUSTER + blockIdx.x % CLUSTER) * ROWS;
  }
};

// One thread of each producer warp starts the copies of some chunks.
// Chunks past the input's end repeat the last one, and have zero weights. Rows past its end repeat the last item's.
INLINE void produce(const Job& job, int warp, int turns) {
  constexpr int CHUNKS = DEPTH / PRODUCER_WARPS;
  const Source& source = job.in[0];
  const int sites = job.grid[2].value;
  Ring ring(0);
#pragma unroll 1
  for (int turn = 0; turn < turns; turn++) {
    const Tile tile(job, turn);
    u32 first_item = tile.first_row;
    const int first_site = take_digit(first_item, job.grid[2]);
#pragma unroll 1
    for (int stage = 0; stage < job.stages; stage++, ring.advance()) {
      const int filled = filled_signal(ring.slot);
      if (ring.lap) wait_for_signal(emptied_signal(ring.slot), ring.lap - 1);
      expect_vectors(filled, CHUNKS * (FILTERS + ROWS));

      const int first_chunk = stage * DEPTH + warp * CHUNKS;
      const uint4* weights = (const uint4*)job.weights + (tile.group * job.stages * DEPTH + first_chunk) * FILTERS;
      copy_to_cluster<CLUSTER>(ring.slot * SLOT + warp * CHUNKS * FILTERS, weights, CHUNKS * FILTERS, filled);

      // The rows of each item lie together.
#pragma unroll 1
      for (int row = 0, item = first_item, site = first_site; row < ROWS; item++, site = 0) {
        const int count = min(sites - site, ROWS - row);
#pragma unroll
        for (int i = 0; i < CHUNKS; i++) {
          const int chunk = min(first_chunk + i, source.chunks - 1);
          const uint4* from = source.at + (min(item, job.items - 1) * source.item + chunk * source.part + site);
          copy_in_bulk(ring.slot * SLOT + INPUT + (warp * CHUNKS + i) * ROWS + row, from, count, filled);
        }
        row += count;
      }
    }
  }
}

// A lane has two rows of each patch. The filters are so ordered that it has one chunk in each *set* of 32.
constexpr int LANE_ROWS = 2 * PATCHES;
constexpr int SETS = FILTERS / 32;

struct Sums {
  float patches[PATCHES][4 * CELLS];

  METHOD float& at(int lane_row, int set, int channel) {
    return patches[lane_row / 2][16 * set + channel / 2 * 4 + lane_row % 2 * 2 + channel % 2];
  }

  METHOD void hold() {
#pragma unroll
    for (int patch = 0; patch < PATCHES; patch++) pin(patches[patch]);
  }
};

// One of a lane's rows. One that repeats another stores the same results again.
struct Row {
  int item, site;

  METHOD Row(const Job& job, const Tile& tile, int lane_row) {
    u32 number = tile.first_row + lane_row / 2 * 64 + threadIdx.x / 32 % 4 * 16 + lane_row % 2 * 8 + threadIdx.x % 32 / 4;
    site = take_digit(number, job.grid[2]);
    item = min((int)number, job.items - 1);
  }

  // Its place in an array of [item][so many planes][site], in the first plane.
  METHOD int place(const Job& job, int planes) const { return item * planes * job.grid[2].value + site; }
};

INLINE int chunk_of(const Tile& tile, int set) { return tile.group * CELLS + 4 * set + threadIdx.x % 4; }

// The sum over the four lanes that share a row.
INLINE float over_row(float value) {
  value += from_lane(value, 1);
  return value + from_lane(value, 2);
}

// The reciprocal of the standard deviation of a row of the input.
INLINE float scale_of(const Job& job, const Row& row) {
  float2 total = {0, 0};
#pragma unroll
  for (int first = 0; first < PORTIONS; first += 4) {
    const int portion = first + threadIdx.x % 4;
    const float2* from = job.source_moments + (row.place(job, PORTIONS) + portion * job.grid[2].value);
    const float2 moments = portion < PORTIONS ? __ldg(from) : float2{0, 0};
    total.x += moments.x;
    total.y += moments.y;
  }
  const float mean = CENTRED ? over_row(total.x) * job.scale : 0;
  return quick_reciprocal_root(fmaxf(over_row(total.y) * job.scale - mean * mean, 0) + job.epsilon);
}

// The biases are needed only after the products, which hide the wait.
INLINE void fetch_biases(const Job& job, const Tile& tile) {
#pragma unroll
  for (int first = 0; first < FILTERS / 4; first += 32) {
    const int vector = first + threadIdx.x % 32;
    if (vector < FILTERS / 4) copy_async(staged_biases() + vector, (const uint4*)job.bias + (tile.group * FILTERS / 4 + vector));
  }
  commit_copies();
}

// The sums start from the residual, whose loads then take no registers beside them.
INLINE void start(const Job& job, const Tile& tile, Sums& sums, float* scales) {
  uint4 residuals[SETS][LANE_ROWS] = {};
#pragma unroll
  for (int lane_row = 0; lane_row < LANE_ROWS; lane_row++) {
    const Row row(job, tile, lane_row);
    scales[lane_row] = PORTIONS ? scale_of(job, row) : 1;
#pragma unroll
    for (int set = 0; set < SETS && RESIDUAL; set++) {
      const int chunk = min(chunk_of(tile, set), job.other.chunks - 1);
      residuals[set][lane_row] = __ldg(job.other.at + (row.item * job.other.item + chunk * job.other.part + row.site));
    }
  }
#pragma unroll
  for (int i = 0; i < SETS * LANE_ROWS; i++) {
    float values[8] = {};
    if (RESIDUAL) unpack_vector(residuals[i / LANE_ROWS][i % LANE_ROWS], false, values);
#pragma unroll
    for (int channel = 0; channel < 8; channel++) sums.at(i % LANE_ROWS, i / LANE_ROWS, channel) = values[channel];
  }
}

INLINE void multiply(int slot, Sums& sums) {
  const int input = slot * SLOT + INPUT;
  sums.hold();
  begin_products();
#pragma unroll
  for (int chunk = 0; chunk < DEPTH; chunk += 2) {
    const auto filters = describe(slot * SLOT + chunk * FILTERS, FILTERS, 8);
#pragma unroll
    for (int patch = 0; patch < PATCHES; patch++) wgmma(sums.patches[patch], describe(input + chunk * ROWS + 64 * patch, ROWS, 8), filters, true);
  }
  commit_products();
}

// Each warp tells every block of the cluster, as all of them refill the slot.
INLINE void release(int slot) {
  if (threadIdx.x % 32 < CLUSTER) signal_block(emptied_signal(slot), threadIdx.x % 32);
}

INLINE void store(const Job& job, const Tile& tile, Sums& sums, const float* scales, u32& peak) {
  const int sites = job.grid[2].value;
  const int chunks = chunks_of(job.out_channels);
  int places[LANE_ROWS];
#pragma unroll
  for (int lane_row = 0; lane_row < LANE_ROWS; lane_row++) places[lane_row] = Row(job, tile, lane_row).place(job, chunks);

  wait_copies<0>();
  sync_warp();  // Other lanes have copied the biases.
  float moments[LANE_ROWS][2] = {};
#pragma unroll
  for (int set = 0; set < SETS; set++) {
    const int chunk = chunk_of(tile, set);
    if (chunk >= chunks) break;
    float biases[8];
#pragma unroll
    for (int i = 0; i < 2; i++) Stored::floats_of(shared_memory()[staged_biases() + 2 * (chunk - tile.group * CELLS) + i], biases + 4 * i);
#pragma unroll
    for (int lane_row = 0; lane_row < LANE_ROWS; lane_row++) {
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; i++) {
        values[i] = after(fmaf(sums.at(lane_row, set, i), scales[lane_row], biases[i]));
        if (MOMENTS) add_moments<1>(moments[lane_row], values + i);
      }
      const uint4 vector = pack_vector(values);
      peak = peak2(peak2(peak2(peak2(peak, vector.x), vector.y), vector.z), vector.w);
      store_if(true, (uint4*)job.out + (places[lane_row] + chunk * sites), vector);
    }
  }
  sync_warp();  // All have finished with the biases.

#pragma unroll
  for (int lane_row = 0; lane_row < LANE_ROWS && MOMENTS; lane_row++) {
    const float2 total = make_float2(over_row(moments[lane_row][0]), over_row(moments[lane_row][1]));
    if (threadIdx.x % 4 == 0) job.moments[Row(job, tile, lane_row).place(job, job.groups.value) + tile.group * sites] = total;
  }
}

INLINE void consume(const Job& job, int consumer, int turns) {
  u32 peak = 0;
#pragma unroll 1
  for (int turn = consumer; turn < turns; turn += 2) {
    Sums sums;
    float scales[LANE_ROWS];
    fetch_biases(job, Tile(job, turn));
    start(job, Tile(job, turn), sums, scales);
    sums.hold();
    if (turn > 0) barrier_wait(turn_barrier(consumer), CONSUMERS);

    // A stage's products are queued before those of the last one have ended.
    Ring ring(turn * job.stages);
    int last_slot = 0;
#pragma unroll 1
    for (int stage = 0; stage < job.stages; stage++, ring.advance()) {
      wait_for_signal(filled_signal(ring.slot), ring.lap);
      multiply(ring.slot, sums);
      wait_products<1>();
      if (stage > 0) release(last_slot);
      last_slot = ring.slot;
    }
    if (turn + 1 < turns) barrier_pass(turn_barrier(1 - consumer), CONSUMERS);
    wait_products<0>();
    sums.hold();
    release(last_slot);

    store(job, Tile(job, opaque(turn)), sums, scales, peak);
  }
  report_overflow(job.overflow, peak);
}

extern "C" IN_CLUSTERS(CLUSTER) __global__ void __launch_bounds__(CONSUMERS + 32 * PRODUCER_WARPS, 1) layer(const Job job) {
  if (threadIdx.x < SLOTS) {
    make_signal(filled_signal(threadIdx.x), PRODUCER_WARPS);
    make_signal(emptied_signal(threadIdx.x), 4 * CLUSTER);
  }
  sync_cluster();

  const int clusters = gridDim.x / CLUSTER;
  const int turns = (job.tiles - blockIdx.x / CLUSTER + clusters - 1) / clusters;
  const int role = warpgroup();
  if (role == 2) {
    give_registers<24>();
    const int warp = warp_number() % PRODUCER_WARPS;
    if (is_elected()) produce(job, warp, turns);
    sync_warp();
  } else {
    take_registers<240>();
    consume(job, role, turns);
  }
  sync_cluster();  // No block may end while another can still signal to it.
}
