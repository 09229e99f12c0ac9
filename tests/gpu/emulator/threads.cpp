// The scheduler of threads.h.
#include "threads.h"

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstring>
#include <deque>
#include <map>
#include <vector>

Index threadIdx, blockIdx, gridDim;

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
struct Signal {
  int arrivals, arrived, expected;
  unsigned phase;
  std::vector<Copy> copies;
};

constexpr int STACK = 1 << 16;
static Fiber fibers[MAX_THREADS];
static Barrier barriers[16 + MAX_THREADS / 32];  // The named ones, then one for each warp.
static std::map<int, Signal> signals;
static jmp_buf scheduler, failure;
static std::vector<uint4> memory;
static void (*body)();
static const char *problem, *const *allocations;  // Starts and ends, then null.
int threads;
static long progress;

inline Fiber& self() { return fibers[threadIdx.x]; }
[[noreturn]] inline void fail(const char* what) { problem = what, _longjmp(failure, 1); }

void check_access(const void* from, size_t size) {
  if ((size_t)from % size) fail("a misaligned access");
  for (auto range = allocations; *range; range += 2)
    if (from >= range[0] && (const char*)from + size <= range[1]) return;
  fail("an access outside every allocation");
}

uint4* shared() { return memory.data(); }

uint4& vector(int at) {
  if (at < 0 || at >= (int)memory.size()) fail("an index outside shared memory");
  return memory[at];
}

static void yield() {
  if (!_setjmp(self().place)) _longjmp(scheduler, 1);
}

void arrive(int id, int count, bool wait) {
  Barrier& barrier = barriers[id];
  const int generation = barrier.generation;
  progress++;
  if (++barrier.arrived == count) barrier = {0, generation + 1};
  while (wait && barrier.generation == generation) yield();
}

const void* exchange_bytes(const void* value, size_t size) {
  alignas(16) static char boards[MAX_THREADS / 32][2][32 * 32];
  char* board = boards[threadIdx.x / 32][self().exchanges++ % 2];
  memcpy(board + threadIdx.x % 32 * size, value, size);
  arrive(16 + threadIdx.x / 32, 32, true);
  return board;
}

// A copy spoils its target at once and fills it only when waited for, so both early and late readers get NaN.
void start_copy(int to, uint4 value) {
  self().open.push_back({to, value});
  vector(to) = {~0u, ~0u, ~0u, ~0u};
}

void commit_copies() {
  self().groups.push_back(self().open);
  self().open.clear();
}

void wait_copies(size_t pending) {
  for (auto& groups = self().groups; groups.size() > pending; groups.pop_front())
    for (auto copy : groups.front()) vector(copy.to) = copy.value;
}

void make_signal(int signal, int arrivals) {
  vector(signal);
  signals[signal] = {arrivals};
}

void arrive_at_signal(int number, int vectors) {
  Signal& signal = signals[number];
  if (++signal.arrived > signal.arrivals) fail("too many arrivals at a signal");
  signal.expected += vectors;
  progress++;
}

void start_bulk_copy(int to, const uint4* from, int count, int signal) {
  for (int i = 0; i < count; i++) {
    signals[signal].copies.push_back({to + i, __ldg(from + i)});
    vector(to + i) = {~0u, ~0u, ~0u, ~0u};
  }
}

// A phase ends, and its copies land, only when it is waited for.
void wait_for_signal(int number, unsigned phase) {
  Signal& signal = signals[number];
  if (phase != signal.phase && phase + 1 != signal.phase) fail("a wait for a distant phase of a signal");
  auto is_complete = [&] { return signal.arrived == signal.arrivals && signal.expected == (int)signal.copies.size(); };
  while (signal.phase == phase && !is_complete()) yield();
  if (signal.phase != phase) return;
  for (auto copy : signal.copies) vector(copy.to) = copy.value;
  signal = {signal.arrivals, 0, 0, phase + 1};
  progress++;
}

typedef float Eight __attribute__((vector_size(32)));
static inline Eight floats_of(const uint4& vector) {
#ifdef __F16C__
  return __builtin_ia32_vcvtph2ps256(__builtin_bit_cast(short __attribute__((vector_size(16))), vector));
#else
  Eight values;
  for (int i = 0; i < 8; i++) values[i] = ((const _Float16*)&vector)[i];
  return values;
#endif
}

// One lane's share of a product: its two rows of 16 channels, as [8 channels][row], by its two columns of each cell.
void multiply(float* acc, int cells, const uint4* rows, const uint4* columns, int line, int cell_step) {
  const Eight a[] = {floats_of(rows[0]), floats_of(rows[1]), floats_of(rows[2]), floats_of(rows[3])};
  for (int i = 0; i < 2 * cells; i++) {
    const uint4* column = columns + i / 2 * cell_step + i % 2;
    const Eight first = floats_of(column[0]), second = floats_of(column[line]);
    for (int row = 0; row < 2; row++) {
      const Eight p = a[row] * first + a[2 + row] * second;
      acc[i / 2 * 4 + 2 * row + i % 2] += ((p[0] + p[4]) + (p[2] + p[6])) + ((p[1] + p[5]) + (p[3] + p[7]));
    }
  }
}

inline void enter() {
  body();
  self().done = true, progress++;
  _longjmp(scheduler, 1);
}

__attribute__((noinline)) inline void resume() {
  static char* stacks = (char*)mmap(0, STACK * MAX_THREADS, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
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
  memory.assign(shared_bytes / 16, {~0u, ~0u, ~0u, ~0u});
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

const char* run(void (*kernel)(), bool synchronises, const int* shape, const char* const* ranges) {
  body = kernel, gridDim.x = shape[0], threads = shape[1], allocations = ranges;
  if (_setjmp(failure)) return problem;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {
    if (synchronises) run_block(shape[2]);
    else for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) body();
  }
  return nullptr;
}
}  // namespace emulator
