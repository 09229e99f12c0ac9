// How resident.cu brings one input row into its ring.
// A staged row has a RAW_LINE for each (pool row, piece, chunk), then the biases as [cell][4 taps][chunk][channel pair].
// Staged lines are 1 vector longer than a multiple of 8, which spreads a warp's 4 chunks and 2 half cells over all banks.
// Parameters: RING_CELLS: those used in a LINE.  LANDING_SPAN: the vectors that are fetched for one line.
//   STAGED: rows land in a staging area, and get the previous layer's epilogue on their way into the ring. It has
//   LOAD_BIAS: an untied bias, LOAD_COLS wide.  LOAD_PIECES: a maxout.  LOAD_H, LOAD_W, LOAD_SY, LOAD_SX: a max pool's
//   box and stride.  LOAD_ACTIVATION: after_load(x).  RAW_TAP, RAW_CELL: the distances of its taps and cells in a RAW_LINE.
static_assert(IN_CHUNKS == LOAD_PIECES * CHUNKS && !(STAGED && PADDED), "pieces are whole chunks, with no padding");

constexpr int LINES = LOAD_H * IN_CHUNKS, LANDING_LINE = STAGED ? RAW_LINE : LINE;
constexpr int LOAD_TAPS = LOAD_H * LOAD_PIECES * LOAD_W;
constexpr int CELL_BIAS = LOAD_BIAS ? (LOAD_TAPS + 3) / 4 * CHUNKS * 4 : 0;  // Vectors.
constexpr int LANDING_SLOTS = STAGED ? AHEAD : RING, LANDING_ROW = LINES * LANDING_LINE + RING_CELLS * CELL_BIAS;
constexpr int ROW_BIAS = UNTIED ? 16 * CELLS : 0;  // The convolution's own, which land with the row that completes its accumulators.
static_assert(WORKER_VECTORS >= LANDING_SLOTS * (LANDING_ROW + ROW_BIAS) + (STAGED ? RING * RING_ROW : 0), "see resident.py");

// Starts the copies for row `row` of an item.
INLINE void fetch_row(const Job& job, Item item, int row, int to) {
  constexpr int TEAM = LINES > 8 ? 8 : LINES > 4 ? 16 : 32;  // Threads that copy one line.
  // Cells are consecutive in a shared map that is read as it lies. Otherwise each is a column of the window.
  constexpr int CELL_GAP = !IN_SHARED ? BUNDLE : OUT_SHARED || STAGED ? 8 : IN_DX;
  const int t = threadIdx.x % 128, x = t % TEAM;
  const int top = (row - PAD_TOP) * LOAD_SY, left = (item.col * SX - PAD_LEFT) * LOAD_SX;
#pragma unroll
  for (int base = 0; base < LINES; base += 128 / TEAM) {
    int line = base + t / TEAM;
    if (base + 128 / TEAM > LINES && line >= LINES) break;
    int start = item.start + in_offset(job, top + line / IN_CHUNKS, left, 0);
    if (OUT_SHARED) start = min(start, job.in_count);  // What lies past the end feeds no stored site.
    const uint4* from = job.in + (start + in_offset(job, 0, 0, line % IN_CHUNKS) + x / 8 * CELL_GAP + x % 8);
#pragma unroll
    for (int i = 0; i < LANDING_SPAN; i += TEAM) {
      if (i + TEAM > LANDING_SPAN && i + x >= LANDING_SPAN) break;
      int at = to + line * LANDING_LINE + x + i;
      bool real = inside_input(top, left + (x + i) / 8);
      if (PADDED) copy_async(at, real ? from + i / 8 * CELL_GAP : job.in, real);
      else copy_async(at, from + i / 8 * CELL_GAP);
    }
  }
  copy_run<RING_CELLS * CELL_BIAS>(to + LINES * LANDING_LINE, job.load_bias + (row * LOAD_COLS + item.col * SX) * CELL_BIAS);
}

// Bias, maxout and pool. A thread takes two channels of 4 sites along a quarter of the row. Neighbouring windows and
// columns read the same pixels, and all offsets are constants, so the compiler loads each of them once.
INLINE void load_epilogue(const uint4* __restrict__ staged, uint4* __restrict__ row, u32& peak) {
  constexpr int RUN = (RING_CELLS + 3) / 4;
  const int t = threadIdx.x % 128, site = t % 2 * 4, pair = t / 2 % 4;
  const int first = min(t / 32 * RUN, RING_CELLS - RUN);  // The last run may overlap the one before.
#pragma unroll 1
  for (int chunk = t / 8 % 4; chunk < CHUNKS; chunk += 4) {
    const u32* in = (const u32*)(staged + chunk * RAW_LINE + first * RAW_CELL + site) + pair;
    const uint4* biases = staged + LINES * RAW_LINE + first * CELL_BIAS + chunk * 4 + pair;
    u32* out = (u32*)(row + chunk * LINE + first * 8 + site) + pair;
#pragma unroll
    for (int j = 0; j < RUN; j++) {
      u32 best[4];
      uint4 four;
#pragma unroll
      for (int tap = 0; tap < LOAD_TAPS; tap++) {
        if (LOAD_BIAS && tap % 4 == 0) four = biases[j * CELL_BIAS + tap / 4 * CHUNKS * 4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
          u32 value = in[4 * (tap / LOAD_W * CHUNKS * RAW_LINE + j * RAW_CELL + tap % LOAD_W * RAW_TAP + i)];
          if (LOAD_BIAS) value = add2(value, tap % 4 == 0 ? four.x : tap % 4 == 1 ? four.y : tap % 4 == 2 ? four.z : four.w);
          best[i] = tap ? max2(best[i], value) : value;
        }
      }
      if (first + j < t / 32 * RUN) continue;
#pragma unroll
      for (int i = 0; i < 4; i++) {
        if (LOAD_ACTIVATION) {
          float2 v = unpack(best[i]);
          peak = peak2(peak, best[i] = pack(after_load(v.x), after_load(v.y)));
        }
        out[4 * (8 * j + i)] = best[i];
      }
    }
  }
}
