// gpuclassify/kernels/ptx.cuh for the CPU, written from the PTX manual's description of each instruction.
#define INLINE static inline
#define METHOD inline
typedef unsigned u32;
typedef unsigned long long u64;

INLINE uint4* shared_memory() { return emulator::shared(); }
INLINE int warpgroup() { return threadIdx.x / 128; }
INLINE int warp_number() { return threadIdx.x / 32; }
template <class T> INLINE T from_lane(T value, int mask) { return emulator::exchange(value)[threadIdx.x % 32 ^ mask]; }
INLINE void sync_warp() { emulator::exchange(0); }
INLINE void barrier_wait(int id, int threads) { emulator::arrive(id, threads, true); }
INLINE void barrier_pass(int id, int threads) { emulator::arrive(id, threads, false); }

template <class T> INLINE T opaque(T value) { return value; }
INLINE float quick_exp2(float x) { return exp2f(x); }
INLINE float quick_exp(float x) { return expf(x); }
INLINE float quick_reciprocal(float x) { return 1 / x; }
INLINE float quick_reciprocal_root(float x) { return 1 / sqrtf(x); }

INLINE u32 half_bits(float value) { return __builtin_bit_cast(unsigned short, (_Float16)value); }
INLINE float half_value(u32 bits) { return __builtin_bit_cast(_Float16, (unsigned short)bits); }
INLINE u32 pack(float low, float high) { return half_bits(low) | half_bits(high) << 16; }
INLINE float2 unpack(u32 pair) { return {half_value(pair), half_value(pair >> 16)}; }
INLINE u32 add2(u32 a, u32 b) { return pack(unpack(a).x + unpack(b).x, unpack(a).y + unpack(b).y); }
INLINE u32 max2(u32 a, u32 b) { return pack(fmaxf(unpack(a).x, unpack(b).x), fmaxf(unpack(a).y, unpack(b).y)); }
INLINE u32 peak2(u32 peak, u32 pair) { return max(peak & 0xffff, pair & 0x7fff) | max(peak >> 16, pair >> 16 & 0x7fff) << 16; }

INLINE u32 transpose(u32 pair) {
  const u32* all = emulator::exchange(pair);
  const int row = threadIdx.x % 32 / 4, col = threadIdx.x % 4 * 2;
  auto element = [&](int r, int c) { return all[r * 4 + c / 2] >> c % 2 * 16 & 0xffff; };
  return element(col, row) | element(col + 1, row) << 16;
}

INLINE uint4 load_if(bool real, const uint4* from) { return real ? __ldg(from) : uint4{}; }
template <class T> INLINE void store_if(bool real, T* to, T value) {
  if (real) emulator::check_access(to, sizeof(T)), *to = value;
}

INLINE void copy_async(int to, const uint4* from, bool real = true) { emulator::start_copy(to, real ? __ldg(from) : uint4{}); }
INLINE void copy_async_cached(int to, const uint4* from, bool real) { copy_async(to, from, real); }
INLINE void commit_copies() { emulator::commit_copies(); }
template <int PENDING> INLINE void wait_copies() { emulator::wait_copies(PENDING); }

INLINE u32 word(int at, int index) { return ((const u32*)&emulator::vector(at))[index]; }
INLINE u32 matrix(const int* rows, int index) { return word(rows[8 * index + threadIdx.x % 32 / 4], threadIdx.x % 4); }
INLINE uint2 load_two_matrices(int at) {
  const int* rows = emulator::exchange(at);
  return {matrix(rows, 0), matrix(rows, 1)};
}
INLINE uint4 load_four_matrices(int at) {
  const int* rows = emulator::exchange(at);
  return {matrix(rows, 0), matrix(rows, 1), matrix(rows, 2), matrix(rows, 3)};
}
INLINE uint4 load_four_transposed(int at) {
  const uint4 m = load_four_matrices(at);
  return {transpose(m.x), transpose(m.y), transpose(m.z), transpose(m.w)};
}

// The left operand's two rows of this lane, from the fragments of its quad.
template <class Fragment> INLINE void gather_rows(uint4* rows, Fragment fragment) {
  for (int i = 0; i < 16; i++) ((u32*)rows)[i] = ((const u32*)&fragment(threadIdx.x % 32 / 4 * 4 + i % 4))[i / 4];
}

__attribute__((noinline)) static void mma_sync(float* d, uint4 a, uint2 b) {
  struct Both { uint4 a; uint2 b; };
  const Both* all = emulator::exchange(Both{a, b});
  uint4 rows[4], columns[4];
  gather_rows(rows, [&](int lane) -> auto& { return all[lane].a; });
  for (int i = 0; i < 16; i++) ((u32*)columns)[i] = ((const u32*)&all[threadIdx.x % 4 * 8 + i % 8].b)[i / 8];
  emulator::multiply(d, 1, rows, columns, 2, 0);
}

struct Operand {
  int at, line, cell_step;
  const uint4& operator()(int row, int half) const { return emulator::vector(at + row / 8 * cell_step + row % 8 + half * line); }
};
INLINE Operand describe(int at, int line, int cell_step) { return {at, line, cell_step}; }

#ifdef WGMMA
INLINE void multiply_cells(float* d, const uint4* rows, Operand b) {
  b(8 * CELLS - 1, 1);  // Checks the last.
  emulator::multiply(d, CELLS, rows, &b(threadIdx.x % 4 * 2, 0), b.line, b.cell_step);
}
__attribute__((noinline)) static void wgmma(float* d, uint4 a, Operand b) {
  const uint4* all = emulator::exchange(a);
  uint4 rows[4];
  gather_rows(rows, [&](int lane) -> auto& { return all[lane]; });
  multiply_cells(d, rows, b);
}
__attribute__((noinline)) static void wgmma(float* d, Operand a, Operand b, bool keep) {
  if (!keep) __builtin_memset(d, 0, 16 * CELLS);
  const int row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
  const uint4 rows[] = {a(row, 0), a(row + 8, 0), a(row, 1), a(row + 8, 1)};
  multiply_cells(d, rows, b);
}
__attribute__((noinline)) static void wgmma_transposed(float* d, uint4 a, Operand b) {
  const uint4* all = emulator::exchange(a);
  uint4 rows[4], columns[4];
  gather_rows(rows, [&](int lane) -> auto& { return all[lane]; });
  for (int cell = 0; cell < CELLS; cell++) {
    for (int i = 0; i < 32; i++)  // [8 rows][column][row]
      ((short*)columns)[i] = ((const short*)&b(8 * cell + i % 8, i / 16))[threadIdx.x % 4 * 2 + i / 8 % 2];
    emulator::multiply(d + 4 * cell, 1, rows, columns, 2, 0);
  }
}

INLINE void make_signal(int signal, int arrivals) { emulator::make_signal(signal, arrivals); }
INLINE void wait_for_signal(int signal, u32 phase) { emulator::wait_for_signal(signal, phase); }
INLINE void expect_vectors(int signal, int count) { emulator::arrive_at_signal(signal, count); }
INLINE void copy_in_bulk(int to, const uint4* from, int count, int signal) { emulator::start_bulk_copy(to, from, count, signal); }
INLINE bool is_elected() { return threadIdx.x % 32 == 0; }

// Blocks run one after another, so each also does what the rest of its cluster would do for it.
#define IN_CLUSTERS(BLOCKS)
INLINE void sync_cluster() { __syncthreads(); }
INLINE void signal_block(int signal, int) { emulator::arrive_at_signal(signal, 0); }
template <int BLOCKS> INLINE void copy_to_cluster(int to, const uint4* from, int count, int signal) { copy_in_bulk(to, from, count, signal); }
#endif
template <int COUNT> INLINE void give_registers() {}
template <int COUNT> INLINE void take_registers() {}
INLINE void pin(float*) {}
INLINE void publish_to_products() {}
INLINE void begin_products() {}
INLINE void commit_products() {}
template <int PENDING> INLINE void wait_products() {
#ifdef WGMMA
  sync_warp();
#endif
}
