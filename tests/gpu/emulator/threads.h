// Runs a CUDA kernel on one CPU core. Each thread is a fiber that runs until it meets a barrier.
// Each kernel is compiled with this header alone. threads.cpp, which is compiled once, has the scheduler.
#include <stddef.h>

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
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

// Only one thread runs at a time.
template <class T> T replaced(T* to, T value) {
  const T old = *to;
  *to = value;
  return old;
}
template <class T, class V> T atomicAdd(T* to, V value) { return replaced(to, T(*to + value)); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
template <class T> T atomicMin(T* to, T value) { return replaced(to, value < *to ? value : *to); }
template <class T> T atomicMax(T* to, T value) { return replaced(to, value > *to ? value : *to); }

extern Index threadIdx, blockIdx, gridDim;

namespace emulator {
constexpr int MAX_THREADS = 512;
extern int threads;

uint4* shared();
uint4& vector(int at);
void check_access(const void* at, size_t size);
void arrive(int id, int count, bool wait);
const void* exchange_bytes(const void* value, size_t size);
void start_copy(int to, uint4 value);
void commit_copies();
void wait_copies(size_t pending);
void make_signal(int signal, int arrivals);
void arrive_at_signal(int signal, int vectors);
void start_bulk_copy(int to, const uint4* from, int count, int signal);
void wait_for_signal(int signal, unsigned phase);
void multiply(float* acc, int cells, const uint4* rows, const uint4* columns, int line, int cell_step);
const char* run(void (*body)(), bool synchronises, const int* shape, const char* const* ranges);

// What each lane of this warp passed.
template <class T> const T* exchange(T value) { return (const T*)exchange_bytes(&value, sizeof value); }

template <class T> const char* run(void (*kernel)(T), const void* argument, bool synchronises, const int* shape, const char* const* ranges) {
  static void (*function)(T);
  static T value;
  function = kernel, value = *(const T*)argument;
  return run([] { function(value); }, synchronises, shape, ranges);
}
}  // namespace emulator

inline void __syncthreads() { emulator::arrive(0, emulator::threads, true); }
template <class T> T __ldg(const T* from) { return emulator::check_access(from, sizeof(T)), *from; }
