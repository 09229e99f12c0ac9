// Runs a CUDA kernel on one CPU core. Each thread is a fiber that runs until it meets a barrier.
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <vector>

#define __global__
#define __launch_bounds__(...)
struct uint2 { unsigned x, y; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
struct Index { unsigned x; };
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline float2 make_float2(float x, float y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline void atomicAdd(unsigned* to, unsigned value) { *to += value; }

static Index threadIdx, blockIdx, gridDim;

namespace emulator {
struct Copy { int to; uint4 value; };
struct Fiber {
  jmp_buf place;
  ucontext_t start;
  bool started, done;
  int exchanges;
  std::vector<Copy> open;
  std::deque<std::vector<Copy>> groups;
};
struct Barrier { int arrived, generation; };

constexpr int STACK = 1 << 16, MOST_THREADS = 384;
static Fiber fibers[MOST_THREADS];
static Barrier barriers[16 + MOST_THREADS / 32];  // The named ones, then one for each warp.
static jmp_buf scheduler, failure;
static std::vector<uint4> shared;
static void (*body)();
static const char *problem, *const *allocations;  // Starts and ends, then null.
static int threads;
static long progress;

inline Fiber& self() { return fibers[threadIdx.x]; }
[[noreturn]] inline void fail(const char* what) { problem = what, _longjmp(failure, 1); }

inline void check_read(const void* from, size_t size) {
  if ((size_t)from % size) fail("a misaligned read");
  for (auto range = allocations; *range; range += 2)
    if (from >= range[0] && (const char*)from + size <= range[1]) return;
  fail("a read outside every allocation");
}

inline uint4& vector(int at) {
  if (at < 0 || at >= (int)shared.size()) fail("an index outside shared memory");
  return shared[at];
}

__attribute__((noinline)) inline void arrive(int id, int count, bool wait) {
  Barrier& barrier = barriers[id];
  const int generation = barrier.generation;
  progress++;
  if (++barrier.arrived == count) barrier = {0, generation + 1};
  while (wait && barrier.generation == generation)
    if (!_setjmp(self().place)) _longjmp(scheduler, 1);
}

// What each lane of this warp passed.
template <class T> const T* exchange(T value) {
  static T boards[MOST_THREADS / 32][2][32];
  T* board = boards[threadIdx.x / 32][self().exchanges++ % 2];
  board[threadIdx.x % 32] = value;
  arrive(16 + threadIdx.x / 32, 32, true);
  return board;
}

inline void enter() {
  body();
  self().done = true, progress++;
  _longjmp(scheduler, 1);
}

__attribute__((noinline)) inline void resume() {
  static char* stacks = (char*)mmap(0, STACK * MOST_THREADS, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (_setjmp(scheduler)) return;
  Fiber& fiber = self();
  if (fiber.started) _longjmp(fiber.place, 1);
  fiber.started = true;
  getcontext(&fiber.start);
  fiber.start.uc_stack = {stacks + STACK * threadIdx.x, 0, STACK};
  makecontext(&fiber.start, enter, 0);
  setcontext(&fiber.start);
}

// One warp runs as far as it can before the next does, which is the order that a missing barrier survives least.
inline void run_block(int shared_bytes) {
  shared.assign(shared_bytes / 16, {~0u, ~0u, ~0u, ~0u});
  memset(barriers, 0, sizeof barriers);
  for (int t = 0; t < threads; t++) fibers[t] = {};
  for (int alive = threads; alive;) {
    const long before = progress;
    for (int warp = 0; warp < threads; warp += 32)
      for (long seen = -1; seen != progress;) {
        seen = progress;
        for (threadIdx.x = warp; threadIdx.x < warp + 32; threadIdx.x++)
          if (!self().done) resume(), alive -= self().done;
      }
    if (progress == before) fail("a deadlock");
  }
}

template <class T> const char* run(void (*kernel)(T), const void* argument, const int* shape, const char* const* ranges) {
  static void (*function)(T);
  static T value;
  function = kernel, value = *(const T*)argument, body = [] { function(value); };
  gridDim.x = shape[0], threads = shape[1], allocations = ranges;
  if (_setjmp(failure)) return problem;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {
    if (SYNCHRONISES) run_block(shape[2]);
    else for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) body();
  }
  return nullptr;
}
}  // namespace emulator

inline void __syncthreads() { emulator::arrive(0, emulator::threads, true); }
template <class T> T __ldg(const T* from) { return emulator::check_read(from, sizeof(T)), *from; }
