// The producer of convolve.cu. A slot holds a stage's weights, then its input as [chunk][row][column].
// What the input still lacks, such as a norm and its activation, is done in the slot, by the thread that copied it.
// A tile's stages run [product][z tap][rows of taps][columns of taps][DEPTH chunks], and so do a group's weights.
static_assert(!PENDING || FORMAT == HALF, "a split value's parts are staged apart");

constexpr int TEAM = 128 / DEPTH, VECTORS = (ROWS * COLS + TEAM - 1) / TEAM;  // Threads to a chunk, and vectors to each.
constexpr int AHEAD = DRIFT && SLOTS > 3 ? SLOTS - 2 : SLOTS - 1;  // Stages under way. The rest let the consumers drift apart.

// One thread's share of a stage.
struct Share {
  Source source;
  const uint4* weights;
  int top, left, height;  // The input under the first tap. A plane or a chunk that does not exist has no height.

  Share() = default;
  __device__ __forceinline__ Share(const Job& job, u32 count) {
    const u32 turn = count / job.stages, stage = count - turn * job.stages;
    const u32 slices = (job.in_chunks + DEPTH - 1) / DEPTH, tap = stage / slices;
    const u32 across = TAP_COLS > 1 ? 1 : job.size[2], down = TAP_ROWS > 1 ? 1 : job.size[1];
    const u32 row = tap / across, plane = row / down, product = FORMAT == SPLIT ? plane / job.size[0] : 0;
    const Tile tile = tile_at(job, turn);
    const int chunk = (stage - tap * slices) * DEPTH + threadIdx.x % 128 / TEAM;
    const int z = tile.corner.z * job.stride[0] + (plane - product * job.size[0]) * job.dilation[0] - job.before[0];
    top = tile.corner.y * SY + (row - plane * down) * DY - job.before[1];
    left = tile.corner.x * SX + (tap - row * across) * DX - job.before[2];
    height = within(z, job.in_shape[0]) && chunk < job.in_chunks ? job.in_shape[1] : 0;
    source = source_of(job, tile.item, min(chunk, job.in_chunks - 1));
    source.at += (height ? z * source.plane : 0) + (FORMAT == SPLIT && !product ? source.part : 0);
    weights = (const uint4*)job.weights + (tile.group * job.stages + stage) * WEIGHTS;
  }

  // For COUNT of its vectors, calls visit(number, place in shared memory, place in the source, whether it is real).
  template <int COUNT, class Visit> __device__ __forceinline__ void each(const Job& job, int slot, int first, Visit visit) const {
    const u32 t = threadIdx.x % TEAM, start = slot * SLOT + WEIGHTS + threadIdx.x % 128 / TEAM * PLANE;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const u32 before = (first + i) * TEAM, row = (before + t) / COLS, col = before + t - row * COLS;
      if (before >= ROWS * COLS || (before + TEAM > ROWS * COLS && row >= ROWS)) break;
      const int y = top + row * (SY / ROW_STRIDE), x = left + col * (SX / REMAINDERS);
      const int to = start + (REMAINDERS > 1 ? staged_at(row, col) : before + t);
      visit(i, to, y * source.pitch + x, within(y, height) & within(x, job.in_shape[2]));
    }
  }
};

INLINE void fetch(const Job& job, const Share& share, int count) {
  const int slot = count % SLOTS;
  if (DRIFT && count >= SLOTS) barrier_wait(emptied_barrier(slot), 384);
  share.each<VECTORS>(job, slot, 0, [&](int, int to, int from, bool real) {
    copy_async(to, share.source.at + (real ? from : 0), real);
  });
  copy_run<WEIGHTS>(slot * SLOT, share.weights);
}

// Does what a stage's input lacks. Padding stays 0. Several vectors are read at once, as nothing else hides the wait.
INLINE void complete(const Job& job, const Share& share, const Pending& pending, int slot, u32& peak) {
  constexpr int TOGETHER = 6;
#pragma unroll
  for (int first = 0; first < VECTORS; first += TOGETHER) {
    uint4 vectors[TOGETHER];
    share.each<TOGETHER>(job, slot, first, [&](int i, int at, int, bool) { vectors[i] = shared_memory()[at]; });
    share.each<TOGETHER>(job, slot, first, [&](int i, int at, int, bool real) {
      float values[8];
      u32 pairs[4];
      unpack_vector(vectors[i], false, values);
      pending.apply(values);
#pragma unroll
      for (int j = 0; j < 4; j++) peak = peak2(peak, pairs[j] = pack(values[2 * j], values[2 * j + 1]));
      if (real) shared_memory()[at] = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
    });
  }
}

INLINE void produce(const Job& job, int stages, u32& peak) {
  Share under_way[AHEAD] = {};
  Pending pending(under_way[0].source);
#pragma unroll 1
  for (int count = -AHEAD; count < stages; count++) {
    const Share next(job, min(count + AHEAD, stages - 1));
    if (count >= 0) {
      wait_copies<AHEAD - 1>();
      if (pending.any) complete(job, under_way[0], pending, count % SLOTS, peak);
      publish_to_products();
      if (DRIFT) barrier_pass(filled_barrier(count % SLOTS, 0), 256), barrier_pass(filled_barrier(count % SLOTS, 1), 256);
      else barrier_wait(0, 384);
    }
#pragma unroll
    for (int i = 0; i < AHEAD; i++) under_way[i] = i + 1 < AHEAD ? under_way[i + 1] : next;
    pending = Pending(under_way[0].source);  // Loads return in order, so this one must not queue behind the copies.
    if (count + AHEAD < stages) fetch(job, next, count + AHEAD);
    commit_copies();
  }
}
