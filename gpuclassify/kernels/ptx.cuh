// Every instruction that C++ cannot spell. No CUDA header is needed, so NVRTC alone compiles the kernels.
// A `u32` holds two fp16 values. Shared memory is addressed in 16-byte vectors, from the start of `shared_memory()`.
// Parameters, on Hopper alone: WGMMA; SHAPE: of a product; ACC, ACC_SLOTS, SLOT0 to 4: its operands, from architecture.py.
// On other cards: TURING, below.
// tests/gpu/emulator has a CPU version of this file: keep the two in step.
#define INLINE __device__ __forceinline__
#define METHOD __device__ __forceinline__
typedef unsigned u32;
typedef unsigned long long u64;

INLINE uint4* shared_memory() {
  extern __shared__ __align__(128) uint4 vectors[];
  return vectors;
}
INLINE u32 shared_start() { return (u32)__cvta_generic_to_shared(shared_memory()); }

// The same number in every lane, in a way that lets the compiler keep it in a uniform register.
INLINE int warpgroup() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }
INLINE int warp_number() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// The value of the lane whose number differs by the bits of `mask`.
template <class T> INLINE T from_lane(T value, int mask) { return __shfl_xor_sync(~0u, value, mask); }

INLINE void sync_warp() { __syncwarp(); }
INLINE void barrier_wait(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
INLINE void barrier_pass(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// The same value, of which the compiler then knows nothing. It would otherwise redo the sums behind a pointer for each
// access, or hold all that it has derived from a number in registers.
template <class T> INLINE T* opaque(T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}
INLINE int opaque(int number) {
  asm volatile("" : "+r"(number));
  return number;
}

// Right to about 1e-6. What is too small for a normal float becomes 0.
INLINE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE float quick_exp(float x) { return quick_exp2(x * 1.44269504f); }
INLINE float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE float quick_reciprocal_root(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Pairs of fp16.
INLINE float2 unpack(u32 pair) {
  float2 v;
  asm("{ .reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }" : "=f"(v.x), "=f"(v.y) : "r"(pair));
  return v;
}
INLINE u32 add2(u32 a, u32 b) {
  asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
// Transposes the 8 x 8 matrix of which lane i holds row i / 4, columns 2 * (i % 4) and the next.
INLINE u32 transpose(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Loads and stores in device memory with no branch, which would keep the compiler from overlapping the work around them.
// A load that is not `real` gives zeros.
INLINE uint4 load_if(bool real, const uint4* from) {
  uint4 v = {};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0; @p ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%5]; }"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w) : "r"((int)real), "l"(from));
  return v;
}
INLINE void store_if(bool real, uint4* to, uint4 v) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }"
               ::"r"((int)real), "l"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
}
INLINE void store_if(bool real, uint2* to, uint2 v) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }" ::"r"((int)real), "l"(to), "r"(v.x), "r"(v.y));
}
INLINE void store_if(bool real, float* to, float v) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.f32 [%1], %2; }" ::"r"((int)real), "l"(to), "f"(v));
}

// Operands of one warp's products. Each 8 lanes name the 8 vectors of one matrix.
INLINE uint2 load_two_matrices(int at) {
  uint2 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(m.x), "=r"(m.y) : "r"(shared_start() + 16 * at) : "memory");
  return m;
}
INLINE uint4 load_four_matrices(int at) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(shared_start() + 16 * at) : "memory");
  return m;
}
INLINE uint4 load_four_transposed(int at) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(shared_start() + 16 * at) : "memory");
  return m;
}

// What Turing lacks. The second half does the same without it, and TURING asks a later card for that half.
#if __CUDA_ARCH__ >= 800 && !defined(TURING)
INLINE u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
INLINE u32 max2(u32 a, u32 b) {
  asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
// The larger of `peak` and |pair|. NaN sticks.
INLINE u32 peak2(u32 peak, u32 pair) {
  asm("{ .reg .b32 a; abs.f16x2 a, %1; max.NaN.f16x2 %0, %0, a; }" : "+r"(peak) : "r"(pair));
  return peak;
}
INLINE void mma_sync(float* d, uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// Background copies of one vector from device memory. One that is not `real` writes zeros.
INLINE void copy_async(int to, const uint4* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_start() + 16 * to), "l"(from) : "memory");
}
INLINE void copy_async(int to, const uint4* from, bool real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               ::"r"(shared_start() + 16 * to), "l"(from), "r"(real ? 16 : 0) : "memory");
}
// Those bypass the L1 cache. They take twice as long if a 32-byte sector's halves do not stay together, and seven times
// as long if neighbouring threads scatter. This one always takes twice as long.
INLINE void copy_async_cached(int to, const uint4* from, bool real) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;"
               ::"r"(shared_start() + 16 * to), "l"(from), "r"(real ? 16 : 0) : "memory");
}
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> INLINE void wait_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }
#else
INLINE u32 pack(float low, float high) {
  u32 pair;
  asm("{ .reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}
INLINE u32 max2(u32 a, u32 b) {
  u32 larger;
  asm("set.gt.u32.f16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
  return (a & larger) | (b & ~larger);
}
INLINE u32 peak2(u32 peak, u32 pair) { return max(peak & 0xffff, pair & 0x7fff) | max(peak & 0xffff0000, pair & 0x7fff0000); }
INLINE void mma_sync(float* d, u32 top, u32 bottom, u32 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(top), "r"(bottom), "r"(b));
}
INLINE void mma_sync(float* d, uint4 a, uint2 b) { mma_sync(d, a.x, a.y, b.x), mma_sync(d, a.z, a.w, b.y); }

// A copy may land at any time before it is waited for, so also at once.
INLINE void copy_async(int to, const uint4* from, bool real = true) { shared_memory()[to] = real ? __ldg(from) : uint4{}; }
INLINE void copy_async_cached(int to, const uint4* from, bool real) { copy_async(to, from, real); }
INLINE void commit_copies() {}
template <int PENDING> INLINE void wait_copies() {}
#endif

// What only Hopper has: products of a whole warpgroup, the copy engine and clusters.
#ifdef WGMMA
// An operand's first 8 channels start `at`; its other 8 are a `line` further; its cells are `cell_step` apart.
INLINE u64 describe(int at, int line, int cell_step) {
  return (u64)cell_step << 32 | (shared_start() / 16 % (1 << 14) + at + (line << 16));  // Higher bits number the block in its cluster.
}
INLINE void wgmma(float* d, uint4 a, u64 b) {
  asm volatile("wgmma.mma_async.sync.aligned." SHAPE ".f32.f16.f16 {" ACC_SLOTS "}, {" SLOT0 "," SLOT1 "," SLOT2 "," SLOT3
               "}, " SLOT4 ", 1, 1, 1, 0;" : ACC(d) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}
// Here each vector of the right operand has a cell's 8 columns, in one of the 16 rows.
INLINE void wgmma_transposed(float* d, uint4 a, u64 b) {
  asm volatile("wgmma.mma_async.sync.aligned." SHAPE ".f32.f16.f16 {" ACC_SLOTS "}, {" SLOT0 "," SLOT1 "," SLOT2 "," SLOT3
               "}, " SLOT4 ", 1, 1, 1, 1;" : ACC(d) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}
INLINE void wgmma(float* d, u64 a, u64 b, bool keep) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " SLOT2 ", 0; wgmma.mma_async.sync.aligned." SHAPE ".f32.f16.f16 {" ACC_SLOTS
               "}, " SLOT0 ", " SLOT1 ", p, 1, 1, 0, 0; }" : ACC(d) : "l"(a), "l"(b), "r"((int)keep));
}
// Keeps the compiler from moving work on accumulators across the start or the end of their products.
INLINE void pin(float* d) { asm volatile("" : ACC(d)::"memory"); }
INLINE void publish_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> INLINE void wait_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// Moves registers between the warpgroups of a block, until each of this one's threads has so many.
template <int COUNT> INLINE void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> INLINE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// A *signal* takes a vector of shared memory. Its *phase* ends when so many threads have arrived, and all the copies that
// they expect have landed. Then the next phase begins.
INLINE void make_signal(int signal, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;"
               ::"r"(shared_start() + 16 * signal), "r"(arrivals) : "memory");
}
// Waits for the end of a phase, which must be the present one or the one before.
INLINE void wait_for_signal(int signal, u32 phase) {
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
               ::"r"(shared_start() + 16 * signal), "r"(phase % 2) : "memory");
}
// Arrives, and expects so many vectors.
INLINE void expect_vectors(int signal, int count) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_start() + 16 * signal), "r"(16 * count) : "memory");
}
// Has the copy engine bring consecutive vectors.
INLINE void copy_in_bulk(int to, const uint4* from, int count, int signal) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_start() + 16 * to), "l"(from), "r"(16 * count), "r"(shared_start() + 16 * signal) : "memory");
}
// True in one lane of the warp.
INLINE bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// The blocks of a *cluster* run at the same time, and reach each other's shared memory.
#define IN_CLUSTERS(BLOCKS) __cluster_dims__(BLOCKS, 1, 1)
INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
// Arrives at the signal of one block.
INLINE void signal_block(int signal, int block) {
  asm volatile("{ .reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a]; }"
               ::"r"(shared_start() + 16 * signal), "r"(block) : "memory");
}
// All the blocks ask for the same copy. Each reads its share, and hands that to all.
template <int BLOCKS> INLINE void copy_to_cluster(int to, const uint4* from, int count, int signal) {
  const int first = blockIdx.x % BLOCKS * (count / BLOCKS);
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], %4;"
               ::"r"(shared_start() + 16 * (to + first)), "l"(from + first), "r"(16 * count / BLOCKS),
               "r"(shared_start() + 16 * signal), "h"((unsigned short)((1 << BLOCKS) - 1)) : "memory");
}
#else
template <int COUNT> INLINE void give_registers() {}
template <int COUNT> INLINE void take_registers() {}
INLINE void pin(float*) {}
INLINE void publish_to_products() {}
INLINE void begin_products() {}
INLINE void commit_products() {}
template <int PENDING> INLINE void wait_products() {}
#endif
