/* A demanding simulation: it traps, rounds oddly, runs OpenMP, and counts allocations and threads.
 * Arguments: the model, a file of rows, and a file of their expected scores. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fenv.h>
#include <mpiinfer.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#define REQUIRE(holds) \
  if (!(holds)) printf("line %d: %s\n", __LINE__, mpiinfer_last_error()), fflush(stdout), _Exit(1)

enum { COUNT = 40000, TRAPS = FE_INVALID | FE_OVERFLOW | FE_DIVBYZERO | FE_UNDERFLOW };

static __thread long allocations;
static int threads_started;

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_memalign(size_t, size_t);
void* malloc(size_t size) { return ++allocations, __libc_malloc(size); }
void* calloc(size_t count, size_t size) { return ++allocations, __libc_calloc(count, size); }
void* aligned_alloc(size_t unit, size_t size) { return ++allocations, __libc_memalign(unit, size); }

int pthread_create(pthread_t* thread, const pthread_attr_t* how, void* (*work)(void*), void* on) {
  int (*real)(pthread_t*, const pthread_attr_t*, void* (*)(void*), void*);
  *(void**)&real = dlsym(RTLD_NEXT, "pthread_create");
  ++threads_started;
  return real(thread, how, work, on);
}

static mpiinfer_model* model;
static float *rows, *expected, *scores;
static size_t inputs, outputs;

static float* read_floats(const char* path, size_t count) {
  float* values = malloc(count * sizeof(float));
  FILE* file = fopen(path, "rb");
  REQUIRE(file && fread(values, sizeof(float), count, file) == count);
  fclose(file);
  return values;
}

static void set_odd_mode(void) {
  fesetround(FE_UPWARD);
  feclearexcept(FE_ALL_EXCEPT);
  feenableexcept(TRAPS); /* most Arm processors cannot */
#if defined(__x86_64__)
  _mm_setcsr(_mm_getcsr() | 0x8040); /* subnormals are 0, as under -ffast-math */
#endif
}

static long float_state(void) {
#if defined(__x86_64__)
  return _mm_getcsr();
#else
  return (long)fegetround() << 32 | fegetexcept() << 8 | fetestexcept(FE_ALL_EXCEPT);
#endif
}

static void score(const mpiinfer_model* with, size_t first, size_t count) {
  const long before = float_state();
  float* out = memset(scores + first * outputs, 0, count * outputs * sizeof(float));
  REQUIRE(!mpiinfer_scores(with, rows + first * inputs, count, out));
  REQUIRE(float_state() == before);
  REQUIRE(!memcmp(out, expected + first * outputs, count * outputs * sizeof(float)));
}

static void score_at_exit(void) {
  score(model, 0, 5);
  mpiinfer_free(model);
  puts("done");
}

int main(int argc, char** argv) {
  REQUIRE(argc == 4 && !atexit(score_at_exit));
  set_odd_mode();
  const long state = float_state();
  REQUIRE(!mpiinfer_load(argv[1], &model) && float_state() == state);
  inputs = mpiinfer_inputs(model), outputs = mpiinfer_outputs(model);
  rows = read_floats(argv[2], COUNT * inputs), expected = read_floats(argv[3], COUNT * outputs);
  scores = malloc(COUNT * outputs * sizeof(float));

  score(model, 0, 1);
  const long warm = allocations;
  for (size_t count = 0; count < 70; ++count) score(model, count % 7, count);
  score(model, 0, COUNT);
  REQUIRE(warm > 0 && allocations == warm && threads_started == 0);

  mpiinfer_model* threaded;
  REQUIRE(!mpiinfer_load_with(argv[1], "fp32", 3, &threaded));
  score(threaded, 0, 20);
  REQUIRE(threads_started == 0);
  score(threaded, 0, COUNT);
  REQUIRE(threads_started == 2);
  mpiinfer_free(threaded);

#pragma omp parallel num_threads(4)
  {
    set_odd_mode();
#pragma omp for schedule(dynamic)
    for (int first = 0; first < COUNT; first += 50) score(model, first, 1 + first / 50 % 50);
  }
  REQUIRE(threads_started == 5);
  return 0;
}
