// The whole network in one kernel, for a tile of rows at a time.
//
// mpiinfer/backends/cuda/plan.py defines the settings in capitals above this text. STREAMED_STEPS
// is 1 if the rows stream straight into a dense step, 2 if they are scaled on the way, and 0 if
// the tile holds them whole.
#include "hardware.cuh"
#include "rows.cuh"

struct DensePlan {
  int groups, chunk, next_dense;
};

constexpr Step STEPS[] = {STEP_LIST};
constexpr DensePlan PLANS[] = {PLAN_LIST};
constexpr int STEP_COUNT = sizeof STEPS / sizeof(Step);

#include "tile.cuh"
#include "dense.cuh"

template <int INDEX>
__device__ __forceinline__ void run_step(Tile& tile) {
  constexpr Step step = STEPS[INDEX];
  if constexpr (step.operation == Operation::dense) {
    run_dense<INDEX>(tile);
  } else {
    __syncthreads();  // the step before is complete
    constexpr int PARTS = THREADS > TILE_ROWS ? THREADS / TILE_ROWS : 1;
#pragma unroll 1
    for (int row = threadIdx.x % TILE_ROWS; row < TILE_ROWS; row += THREADS)
      run_row_step(step, tile.constants, Row<int>{feature_at(0) + row, PITCH},
                   threadIdx.x / TILE_ROWS, PARTS);
  }
}

// Compiling one function takes time that grows with the square of its length.
template <int INDEX>
__device__ __noinline__ int call_step(Tile tile) {
  run_step<INDEX>(tile);
  return tile.stage;
}

template <int INDEX>
__device__ __forceinline__ void run_steps(Tile& tile, bool want_scores) {
  if constexpr (IS_DEEP)
    tile.stage = call_step<INDEX>(tile);
  else
    run_step<INDEX>(tile);
  if constexpr (INDEX + 1 < STEP_COUNT)
    if (INDEX + 1 != LABEL_STEPS || want_scores) run_steps<INDEX + 1>(tile, want_scores);
}

template <int FIRST_DENSE>
__device__ __forceinline__ void run_tile(Tile& tile, bool want_scores) {
  if constexpr (STREAMED_STEPS == 0) {
#pragma unroll 1
    for (int first = 0; first < INPUTS; first += 8)
      copy_inputs<8>(tile, first, INPUTS - first, first);
  }
  if constexpr (FIRST_DENSE >= 0) copy_chunk<Layer<FIRST_DENSE>>(tile, 0, tile.stage);
  if constexpr (STREAMED_STEPS == 0) finish_copies();  // the rows; a barrier comes before any step
  run_steps<STREAMED_STEPS == 2>(tile, want_scores);
  finish_copies();  // a label may not have needed the weights that were fetched last
}

// Neighbours write neighbouring words, whichever row those belong to.
__device__ __forceinline__ void store_scores(int rows, unsigned* results) {
  constexpr Step last = STEPS[STEP_COUNT - 1];
  __syncthreads();  // invalid rows are marked
  for (int at = threadIdx.x; at < rows * last.outputs; at += THREADS)
    results[at] = __float_as_uint(feature_at(last.target + at % last.outputs)[at / last.outputs]);
}

// Inference i reads row (first + i) % row_count. Its term is added to one of THREADS `checksums`.
// Threads past the end of the work go round to real rows too, and their results are dropped.
extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    fused(const float* constants, const float* rows, long long row_count, long long first,
          long long count, int want_scores, int store, unsigned* results, Checksum* checksums) {
  constexpr Step deciding = STEPS[LABEL_STEPS - 1], last = STEPS[STEP_COUNT - 1];
  Tile tile = {constants, rows, rows + row_count * INPUTS, rows,
               int(ROWS_A_COPY % row_count) * INPUTS, 0};
  Checksum checksum = 0;
  for (long long start = (long long)blockIdx.x * TILE_ROWS; start < count;
       start += (long long)gridDim.x * TILE_ROWS) {
    tile.own_row = rows + (first + start + threadIdx.x / 8) % row_count * INPUTS;
    run_tile<FIRST_DENSE_STEP>(tile, want_scores);
    __syncthreads();  // the outputs are all there
    const int used = count - start < TILE_ROWS ? int(count - start) : TILE_ROWS;
#pragma unroll 1
    for (int row = threadIdx.x; row < used; row += THREADS) {
      const Row<int> values = {feature_at(0) + row, PITCH};
      unsigned* result = store ? results + start + row : nullptr;
      const Checksum digest =
          want_scores ? finish_scores(values.from(last.target), last.outputs)
                      : finish_label(values.from(deciding.target), deciding.outputs, result);
      checksum += checksum_term((first + start + row) % row_count, digest);
    }
    if (want_scores && store) store_scores(used, results + start * last.outputs);
    __syncthreads();  // the outputs are done with, so the next inputs may land on them
  }
  atomicAdd(checksums + threadIdx.x, checksum);
}
