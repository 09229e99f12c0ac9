// gpuclassify/kernels/ptx.cuh for the CPU, written from the PTX manual's description of each instruction.
#define INLINE static inline
typedef unsigned u32;
typedef unsigned long long u64;

INLINE uint4* shared_memory() { return emulator::shared.data(); }
INLINE int warpgroup() { return threadIdx.x / 128; }
template <class T> INLINE T from_lane(T value, int mask) { return emulator::exchange(value)[threadIdx.x % 32 ^ mask]; }
INLINE void barrier_wait(int id, int threads) { emulator::arrive(id, threads, true); }
INLINE void barrier_pass(int id, int threads) { emulator::arrive(id, threads, false); }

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

// A copy spoils its target at once and fills it only when waited for, so both early and late readers get NaN.
INLINE void copy_async(int to, const uint4* from, bool real = true) {
  emulator::self().open.push_back({to, real ? __ldg(from) : uint4{}});
  emulator::vector(to) = {~0u, ~0u, ~0u, ~0u};
}
INLINE void commit_copies() {
  emulator::self().groups.push_back(emulator::self().open);
  emulator::self().open.clear();
}
template <int PENDING> INLINE void wait_copies() {
  for (auto& groups = emulator::self().groups; groups.size() > PENDING; groups.pop_front())
    for (auto copy : groups.front()) emulator::vector(copy.to) = copy.value;
}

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

// Adds 16 channels of this thread's two filters and two sites. a(filter, pair) and b(site, pair) give two channels.
template <class A, class B> INLINE void accumulate(float* d, A a, B b) {
  for (int i = 0; i < 4; i++)
    for (int pair = 0; pair < 8; pair++) {
      float2 x = unpack(a(i / 2, pair)), y = unpack(b(threadIdx.x % 4 * 2 + i % 2, pair));
      d[i] += x.x * y.x + x.y * y.y;
    }
}
INLINE u32 fragment(const uint4& a, int filter, int pair) { return ((const u32*)&a)[pair / 4 * 2 + filter]; }

INLINE void mma_sync(float* d, uint4 a, uint2 b) {
  struct Both { uint4 a; uint2 b; };
  const Both* all = emulator::exchange(Both{a, b});
  accumulate(d, [&](int filter, int pair) { return fragment(all[threadIdx.x % 32 / 4 * 4 + pair % 4].a, filter, pair); },
             [&](int site, int pair) { return pair < 4 ? all[site * 4 + pair].b.x : all[site * 4 + pair - 4].b.y; });
}

struct Operand {
  int at, line, cell_step;
  u32 operator()(int row, int pair) const { return word(at + row / 8 * cell_step + row % 8 + pair / 4 * line, pair % 4); }
};
INLINE Operand describe(int at, int line, int cell_step) { return {at, line, cell_step}; }

#ifdef WGMMA
template <class A> INLINE void accumulate_cells(float* d, A a, Operand b) {
  for (int j = 0; j < CELLS; j++) accumulate(d + 4 * j, a, [&](int site, int pair) { return b(8 * j + site, pair); });
}
__attribute__((noinline)) static void wgmma(float* d, uint4 a, Operand b) {
  const uint4* quad = emulator::exchange(a) + threadIdx.x % 32 / 4 * 4;
  accumulate_cells(d, [&](int filter, int pair) { return fragment(quad[pair % 4], filter, pair); }, b);
}
__attribute__((noinline)) static void wgmma(float* d, Operand a, Operand b, bool keep) {
  if (!keep) memset(d, 0, 16 * CELLS);
  const int row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
  accumulate_cells(d, [&](int filter, int pair) { return a(row + 8 * filter, pair); }, b);
}
#endif
INLINE void pin(float*) {}
INLINE void publish_to_products() {}
INLINE void begin_products() {}
INLINE void commit_products() {}
template <int PENDING> INLINE void wait_products() {}
