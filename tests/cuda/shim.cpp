// Runs a CUDA kernel's threads on the CPU.
//
// Each thread is a fiber that runs alone until it must wait for its warp, and each warp runs alone
// until the block's next barrier. So a missing barrier shows as wrong numbers in one order of
// threads or another. Every array, and shared memory, is an allocation of its exact size, for the
// sanitizers to guard.
#include "shim.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <string>
#include <vector>

Index threadIdx, blockIdx, gridDim;

namespace shim {

float* shared;

void fail(const char* message, const char* detail) {
  std::fprintf(stderr, "shim: %s%s\n", message, detail);
  std::_Exit(1);
}

namespace {

constexpr int FINISHED = -1, MAX_THREADS = 512, MAX_COPIES = 1024, STACK_BYTES = 1 << 18;

struct Fiber {
  void* resume[5];
  bool has_started, waits_for_warp;
  int line, exchanges, copy_count;
  struct { float* to; const float* from; int bytes; } copies[MAX_COPIES];
  alignas(16) char stack[STACK_BYTES];
};

Fiber fibers[MAX_THREADS];
void* scheduler[5];
unsigned given[2][32][8];  // in turns: a lane may give its next words before another has read
void (*body)(void*);
void* body_argument;

// swapcontext makes a system call each time, and a tensor kernel switches millions of times.
// `noipa`: a caller must not count on registers that these functions seem to leave alone.
[[gnu::noipa]] void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] void wait(int line, bool for_warp) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.line = line, fiber.waits_for_warp = for_warp;
  if (!__builtin_setjmp(fiber.resume)) jump(scheduler);
}

void run_thread() {
  body(body_argument);
  if (fibers[threadIdx.x].copy_count) fail("a thread ended with copies under way");
  wait(FINISHED, false);
}

[[gnu::noipa]] void start(Fiber& fiber) {
  static ucontext_t context;
  fiber.has_started = true, fiber.exchanges = 0;
  getcontext(&context);
  context.uc_stack = {fiber.stack, 0, STACK_BYTES};
  makecontext(&context, run_thread, 0);
  setcontext(&context);
}

[[gnu::noipa]] void resume(unsigned thread) {
  threadIdx.x = thread;
  if (__builtin_setjmp(scheduler)) return;
  if (fibers[thread].has_started) jump(fibers[thread].resume);
  start(fibers[thread]);
}

std::vector<unsigned> turns(unsigned count, const char* order) {
  std::vector<unsigned> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  if (!std::strcmp(order, "reverse")) std::reverse(numbers.begin(), numbers.end());
  if (!std::strcmp(order, "shuffled"))
    for (unsigned t = count; t > 1; --t) std::swap(numbers[t - 1], numbers[std::rand() % t]);
  return numbers;
}

void require_together(const Fiber* first, unsigned count) {
  for (const Fiber* other = first; other < first + count; ++other)
    if (other->line != first->line || other->waits_for_warp != first->waits_for_warp)
      fail("threads part ways at a barrier");
}

void run_block(unsigned threads, const char* order) {
  for (unsigned t = 0; t < threads; ++t) fibers[t].has_started = false;
  do {
    for (const unsigned warp : turns(threads / 32, order)) {
      const std::vector<unsigned> lanes = turns(32, order);
      do {
        for (const unsigned lane : lanes) resume(32 * warp + lane);
        require_together(fibers + 32 * warp, 32);
      } while (fibers[32 * warp].waits_for_warp);
    }
    require_together(fibers, threads);
  } while (fibers[0].line != FINISHED);
}

struct Output {
  std::string path;
  void* data;
  size_t bytes;
};
std::vector<Output> outputs;

}  // namespace

void wait_for_block(int line) { wait(line, false); }

Lanes exchange(int line, const void* words, int bytes) {
  auto& lanes = given[fibers[threadIdx.x].exchanges++ % 2];
  for (int at = 0; at < bytes / 4; ++at) lanes[threadIdx.x % 32][at] = ((const unsigned*)words)[at];
  wait(line, true);
  return lanes;
}

// A real copy lands at any time before it is waited for, so until then its target holds NaN.
void start_copy(float* to, const float* from, int bytes) {
  Fiber& fiber = fibers[threadIdx.x];
  if ((uintptr_t(to) | uintptr_t(from)) % bytes) fail("misaligned copy");
  if (fiber.copy_count == MAX_COPIES) fail("too many copies under way");
  std::memset(to, 0xFF, bytes);
  fiber.copies[fiber.copy_count++] = {to, from, bytes};
}

void finish_copies() {
  Fiber& fiber = fibers[threadIdx.x];
  for (int i = 0; i < fiber.copy_count; ++i)
    std::memcpy(fiber.copies[i].to, fiber.copies[i].from, fiber.copies[i].bytes);
  fiber.copy_count = 0;
}

// `word` is the array's distance from a 16-byte boundary on the card, a colon, and its file.
void* read_array(const char* word, bool is_written) {
  const char* path = std::strchr(word, ':') + 1;
  std::FILE* file = std::fopen(path, "rb");
  std::fseek(file, 0, SEEK_END);
  const size_t bytes = std::ftell(file), offset = std::atoi(word);
  std::rewind(file);
  void* data = static_cast<char*>(std::malloc(offset + bytes)) + offset;
  if (std::fread(data, 1, bytes, file) != bytes) fail("cannot read ", path);
  std::fclose(file);
  if (is_written) outputs.push_back({path, data, bytes});
  return data;
}

long long read_number(const char* word) { return std::atoll(word); }

void check_type(const char* allowed, const char* given) {
  if (!std::strstr(allowed, given)) fail("wrong argument type:", given);
}

void run_grid(char** launch, void (*thread_body)(void*), void* call) {
  body = thread_body, body_argument = call;
  gridDim = {unsigned(std::atoi(launch[0])), unsigned(std::atoi(launch[1]))};
  const size_t shared_bytes = std::atoi(launch[3]);
  for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
      shared = static_cast<float*>(std::memset(std::malloc(shared_bytes), 0xFF, shared_bytes));
      run_block(std::atoi(launch[2]), launch[4]);
      std::free(shared);
    }
  }
  for (const Output& output : outputs) {
    std::FILE* file = std::fopen(output.path.c_str(), "wb");
    std::fwrite(output.data, 1, output.bytes, file);
    std::fclose(file);
  }
}

}  // namespace shim

#include "shim_mma.h"
