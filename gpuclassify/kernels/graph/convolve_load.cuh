// The producers of convolve.cu. Each slot has a *team* of them, which refills it as soon as it is empty, and waits for
// its own copies alone. What the input still lacks, such as a norm and its activation, is done in the slot, by the
// thread that copied it. It has no parameters of its own.
// A tile's stages run [product][z tap][rows of taps][columns of taps][slice], and so do a group's weights.
constexpr int ROUNDS = (ROWS * COLS + TEAM - 1) / TEAM;  // In each, a thread takes one site.
static_assert(!PENDING || FORMAT == HALF, "a split value's parts are staged apart");
static_assert(!PENDING || ROUNDS <= 32, "each has a bit that says whether its site is real");

INLINE u32 team_member() { return (threadIdx.x - CONSUMERS) % TEAM; }

// The staged sites are counted row by row, first without the columns at the sides that only the outer taps meet.
// So each 8 threads copy one whole line of the cache, if the map's rows begin with one.
constexpr int INNER_COLS = LINEAR || COLS < 16 * ACROSS * COL_STRIDE ? COLS : 16 * ACROSS * COL_STRIDE;
constexpr int OUTER_COLS = COLS - INNER_COLS;
constexpr int INNER_ROUNDS = ROWS * INNER_COLS / TEAM;  // In these, all threads take inner columns.

// A thread's place among the staged sites in one round.
struct Place {
  u32 row, col;

  METHOD Place(u32 member, u32 round, bool is_inner) {
    const u32 number = round * TEAM + member;
    if (LINEAR) {
      row = 0;
      col = number;
    } else if (is_inner && TEAM % INNER_COLS == 0) {
      row = member / INNER_COLS + round * (TEAM / INNER_COLS);
      col = member % INNER_COLS + MARGIN;
    } else if (is_inner || !OUTER_COLS || number < ROWS * INNER_COLS) {
      row = number / INNER_COLS;
      col = number % INNER_COLS + MARGIN;
    } else {
      constexpr u32 DIVISOR = OUTER_COLS ? OUTER_COLS : 1;
      row = (number - ROWS * INNER_COLS) / DIVISOR;
      col = (number - ROWS * INNER_COLS) % DIVISOR;
      if ((int)col >= MARGIN) col += INNER_COLS;
    }
  }

  METHOD int staged() const { return row * PITCH + col; }
};

// What one stage is made of.
struct Stage {
  Tile tile;
  Source source;  // All its chunks come from one source. Those past the source's end are 0.
  const uint4* weights;
  int shift[3];  // From a site of the output, times the stride, to the input under the first tap.

  METHOD Stage(const Job& job, u32 count) {
    const u32 turn = count / job.stages;
    const u32 stage = count - turn * job.stages;
    tile = tile_at(job, turn);
    weights = (const uint4*)job.weights + (tile.group * job.stages + stage) * AFFINES;

    u32 rest = stage / job.slices;
    const int slice = stage - rest * job.slices;
    source = source_of<DEPTH>(job, first_chunk_of(job, tile.group * FILTERS) + slice * DEPTH);
#pragma unroll
    for (int axis = 2; axis >= 0; axis--) {
      const bool has_all_taps = (axis == 2 && TAP_COLS > 1) || (axis == 1 && TAP_ROWS > 1);
      const u32 taps = has_all_taps ? 1 : job.size[axis];
      shift[axis] = rest % taps * job.dilation[axis] - job.before[axis];
      rest /= taps;
    }
    if (FORMAT == SPLIT && rest == 0) source.at = opaque(source.at + source.part);  // The first product takes the low part.
  }

  // The site of the input that is staged in a place.
  METHOD Site site(const Job& job, const Place& place) const {
    const Site base = LINEAR ? linear_site(job, tile, place.col - job.first) : tile.corner;
    Site site = {base.item, base.z * job.stride[0] + shift[0], base.y * SY + shift[1], base.x * SX + shift[2]};
    if (!LINEAR) {
      site.y += place.row * (SY / ROW_STRIDE);
      site.x += place.col * (SX / COL_STRIDE);
    }
    return site;
  }
};

INLINE int staged_affine(int slot) { return slot * SLOT + AFFINES + team_member() / 32 * 4 * DEPTH; }

// Starts the copies of a stage's input. Returns a bit for each of this thread's places that is no padding.
INLINE u32 fetch_input(const Job& job, const Stage& stage, int slot) {
  const Source& source = stage.source;
  const u32 member = opaque(team_member());
  u32 real_places = 0;
  auto fetch = [&](int round, bool is_inner) {
    const Place place(member, round, is_inner);
    const Site site = stage.site(job, place);
    const bool real = (!LINEAR | (site.item < job.items)) & lies_in(job.in_shape, site);
    if (PENDING && real) real_places |= 1u << round;
    const int offset = offset_of(source, site);
    const int to = slot * SLOT + INPUT + place.staged();
#pragma unroll
    for (int chunk = 0; chunk < DEPTH; chunk++) {
      const uint4* from = source.at + (offset + chunk * PARTS * source.part);
      if (THROUGH_CACHE) copy_async_cached(to + chunk * PLANE, from, real & (chunk < source.chunks));
      else copy_async(to + chunk * PLANE, from, real & (chunk < source.chunks));
    }
  };

#pragma unroll(DEPTH > 2 ? 2 : 4)
  for (int round = 0; round < INNER_ROUNDS; round++) fetch(round, true);
#pragma unroll 1
  for (int round = INNER_ROUNDS; round * TEAM + member < ROWS * COLS; round++) fetch(round, false);
  return real_places;
}

// The biases come with the weights: a consumer's own load would have to queue behind all the producers' copies.
INLINE void fetch_weights(const Stage& stage, int slot) {
  const int member = team_member();
  const uint4* from = opaque(stage.weights + member);
#pragma unroll
  for (int i = 0; i < AFFINES; i += TEAM)
    if (i + TEAM <= AFFINES || member < AFFINES - i) copy_async(slot * SLOT + member + i, from + i);
}

INLINE void fetch_affine(const Stage& stage, int slot) {
  const int lane = threadIdx.x % 32;
  const uint4* affine = affine_of(stage.source, stage.tile.corner.item);
  if (lane < 4 * min(stage.source.chunks, DEPTH)) copy_async(staged_affine(slot) + lane, affine + lane);
}

// Does what one chunk lacks at this thread's places of COUNT rounds. Padding stays 0.
// The vectors are read at once, as little else hides the wait.
template <int COUNT> INLINE void complete_rounds(uint4* plane, const Pending& pending, int first, bool is_inner, u32 real_places, u32& peak) {
  auto is_real = [&](int i) { return real_places >> first >> i & 1; };
  auto staged = [&](int i) { return plane + Place(team_member(), first + i, is_inner).staged(); };
  uint4 vectors[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; i++) vectors[i] = is_real(i) ? *staged(i) : uint4{};
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    float values[8];
    unpack_vector(vectors[i], false, values);
    pending.apply(values);
    u32 pairs[4];
#pragma unroll
    for (int j = 0; j < 4; j++) {
      pairs[j] = pack(values[2 * j], values[2 * j + 1]);
      peak = peak2(peak, pairs[j]);
    }
    if (is_real(i)) *staged(i) = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
  }
}

INLINE void complete(int slot, int chunks, u32 real_places, u32& peak) {
  constexpr int TOGETHER = 4;
  constexpr int EVEN_ROUNDS = INNER_ROUNDS / TOGETHER * TOGETHER;
  constexpr int LAST_ROUNDS = ROUNDS - EVEN_ROUNDS;
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; chunk++) {
    const Pending pending(shared_memory() + staged_affine(slot) + 4 * chunk);
    uint4* plane = shared_memory() + slot * SLOT + INPUT + chunk * PLANE;
#pragma unroll 1
    for (int first = 0; first < EVEN_ROUNDS; first += TOGETHER) complete_rounds<TOGETHER>(plane, pending, first, true, real_places, peak);
    if constexpr (LAST_ROUNDS > 0) {
      constexpr int COUNT = LAST_ROUNDS <= TOGETHER ? LAST_ROUNDS : 2;
#pragma unroll 1
      for (int first = EVEN_ROUNDS; first < ROUNDS; first += COUNT) complete_rounds<COUNT>(plane, pending, first, false, real_places, peak);
    }
  }
}

INLINE void produce(const Job& job, int stages) {
  const int slot = (warp_number() - CONSUMERS / 32) / (TEAM / 32);
  if (slot >= SLOTS) return;
  u32 peak = 0;
  const uint4* staged_weights = nullptr;
#pragma unroll 1
  for (int count = slot; count < stages; count += SLOTS) {
    const Stage stage(job, count);
    const bool is_pending = PENDING && stage.source.affine;
    if (count >= SLOTS) {
      barrier_wait(emptied_barrier(slot), CONSUMERS + TEAM);
      repeat_emptied_barrier(slot);
    }

    if (is_pending) fetch_affine(stage, slot);
    const u32 real_places = fetch_input(job, stage, slot);
    if (stage.weights != staged_weights) fetch_weights(stage, slot);  // A small layer's stay where they are.
    staged_weights = stage.weights;
    commit_copies();
    wait_copies<0>();

    if (is_pending) {
      sync_warp();  // Other lanes have copied the affine map.
      complete(slot, min(stage.source.chunks, DEPTH), real_places, peak);
    }
    publish_to_products();
    hand_over(filled_barrier(slot, 0), 128 + TEAM);
    hand_over(filled_barrier(slot, 1), 128 + TEAM);
  }
  report_overflow(job.overflow, peak);
}
