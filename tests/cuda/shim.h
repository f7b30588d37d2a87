// Runs a CUDA kernel's source on the CPU.
//
// Each thread is a fiber that runs alone until its next barrier, so a missing barrier shows as
// wrong numbers in one order of threads or another. Every array, and shared memory, is an
// allocation of its exact size, for the sanitizers to guard.
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <type_traits>

#define __device__
#define __global__
#define __noinline__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __syncthreads() shim::wait_at(__LINE__)

static struct { unsigned x, y; } threadIdx, blockIdx, gridDim;

namespace shim {

constexpr int FINISHED = -1, MAX_THREADS = 256, MAX_COPIES = 1024, STACK_BYTES = 32768;

struct Fiber {
  ucontext_t context;
  int barrier, copy_count;
  struct { float* to; const float* from; int bytes; } copies[MAX_COPIES];
  alignas(16) char stack[STACK_BYTES];
};

static Fiber fibers[MAX_THREADS];
static ucontext_t scheduler;
static float* shared;

[[noreturn]] static void fail(const char* message, const char* detail = "") {
  std::fprintf(stderr, "shim: %s%s\n", message, detail);
  std::_Exit(1);
}

static void wait_at(int line) {
  fibers[threadIdx.x].barrier = line;
  swapcontext(&fibers[threadIdx.x].context, &scheduler);
}

static void run_block(void (*thread_body)(), unsigned threads, const char* order) {
  unsigned turns[MAX_THREADS];
  for (unsigned t = 0; t < threads; ++t) {
    turns[t] = std::strcmp(order, "reverse") ? t : threads - 1 - t;
    getcontext(&fibers[t].context);
    fibers[t].context.uc_stack = {fibers[t].stack, 0, STACK_BYTES};
    makecontext(&fibers[t].context, thread_body, 0);
  }
  do {
    if (!std::strcmp(order, "shuffled"))
      for (unsigned t = threads; t > 1; --t) std::swap(turns[t - 1], turns[std::rand() % t]);
    for (unsigned t = 0; t < threads; ++t) {
      threadIdx.x = turns[t];
      swapcontext(&scheduler, &fibers[threadIdx.x].context);
    }
    for (unsigned t = 1; t < threads; ++t)
      if (fibers[t].barrier != fibers[0].barrier) fail("threads part ways at a barrier");
  } while (fibers[0].barrier != FINISHED);
}

// The NumPy type that each kernel parameter must be given as. Results are raw 32-bit words.
template <class T> constexpr const char* numpy_types = nullptr;
template <> constexpr const char* numpy_types<int> = " int32 ";
template <> constexpr const char* numpy_types<long long> = " int64 ";
template <> constexpr const char* numpy_types<const int*> = " int32[] ";
template <> constexpr const char* numpy_types<const float*> = " float32[] ";
template <> constexpr const char* numpy_types<float*> = " float32[] ";
template <> constexpr const char* numpy_types<unsigned*> = " int32[] float32[] ";
template <> constexpr const char* numpy_types<unsigned long long*> = " uint64[] ";

static struct { const char* path; void* data; size_t bytes; } outputs[16];
static int output_count;

// An argument is two words: its type between spaces, and its value or the file that holds it.
template <class T>
T read_argument(char** words) {
  if (!std::strstr(numpy_types<T>, words[0])) fail("wrong argument type:", words[0]);
  if constexpr (std::is_pointer_v<T>) {
    std::FILE* file = std::fopen(words[1], "rb");
    std::fseek(file, 0, SEEK_END);
    const size_t bytes = std::ftell(file);
    std::rewind(file);
    void* data = std::malloc(bytes);
    if (std::fread(data, 1, bytes, file) != bytes) fail("cannot read ", words[1]);
    std::fclose(file);
    if (!std::is_const_v<std::remove_pointer_t<T>>)
      outputs[output_count++] = {words[1], data, bytes};
    return static_cast<T>(data);
  } else {
    return std::atoll(words[1]);
  }
}

template <class Call>
void run_grid(char** launch, Call call) {
  static Call* current;
  current = &call;
  gridDim = {unsigned(std::atoi(launch[0])), unsigned(std::atoi(launch[1]))};
  const size_t shared_bytes = std::atoi(launch[3]);
  for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
      shared = static_cast<float*>(std::memset(std::malloc(shared_bytes), 0xFF, shared_bytes));
      auto thread_body = [] {
        (*current)();
        if (fibers[threadIdx.x].copy_count) fail("a thread ended with copies under way");
        wait_at(FINISHED);
      };
      run_block(thread_body, std::atoi(launch[2]), launch[4]);
      std::free(shared);
    }
  }
}

// `words`: grid x and y, threads, shared bytes, thread order, and then the arguments.
template <class... Parameters>
int launch(void (*kernel)(Parameters...), int word_count, char** words) {
  if (word_count != 5 + 2 * int(sizeof...(Parameters))) fail("wrong number of arguments");
  char** next = words + 3;
  struct WithArguments {  // braces, unlike a call's brackets, are evaluated in order
    WithArguments(void (*kernel)(Parameters...), char** launch, Parameters... arguments) {
      run_grid(launch, [&] { kernel(arguments...); });
    }
  };
  WithArguments{kernel, words, read_argument<Parameters>(next += 2)...};
  for (int i = 0; i < output_count; ++i) {
    std::FILE* file = std::fopen(outputs[i].path, "wb");
    std::fwrite(outputs[i].data, 1, outputs[i].bytes, file);
    std::fclose(file);
  }
  return 0;
}

}  // namespace shim

static float* shared_memory() { return shim::shared; }

// A real copy lands at any time before it is waited for, so until then its target holds NaN.
template <int BYTES>
void start_copy(float* to, const float* from) {
  shim::Fiber& fiber = shim::fibers[threadIdx.x];
  if ((uintptr_t(to) | uintptr_t(from)) % BYTES) shim::fail("misaligned copy");
  if (fiber.copy_count == shim::MAX_COPIES) shim::fail("too many copies under way");
  std::memset(to, 0xFF, BYTES);
  fiber.copies[fiber.copy_count++] = {to, from, BYTES};
}

static void finish_copies() {
  shim::Fiber& fiber = shim::fibers[threadIdx.x];
  for (int i = 0; i < fiber.copy_count; ++i)
    std::memcpy(fiber.copies[i].to, fiber.copies[i].from, fiber.copies[i].bytes);
  fiber.copy_count = 0;
}

static void atomicAdd(unsigned long long* sum, unsigned long long term) { *sum += term; }
static float __fdividef(float a, float b) { return a / b; }
static float rsqrtf(float x) { return 1 / std::sqrt(x); }
static unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
