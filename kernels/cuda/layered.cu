// What surrounds cuBLAS in fp64, or when a network is too large to fuse. A batch is held as
// [feature][row], and each thread takes one row.
#include "rows.cuh"

constexpr int THREADS = 256;

__device__ __forceinline__ int row_in_batch() { return blockIdx.x * THREADS + threadIdx.x; }

__device__ __forceinline__ Row<long long> own_row(Real* features) {
  return {features + row_in_batch(), (long long)gridDim.x * THREADS};
}

// Fills the whole batch, going round the rows, so that cuBLAS always sees the same shapes.
extern "C" __global__ void gather(const Real* rows, long long row_count, long long first,
                                  int width, Real* features) {
  const Real* row = rows + (first + row_in_batch()) % row_count * width;
  for (int start = 8 * blockIdx.y; start < width; start += 8 * gridDim.y) {  // a sector at a time
    for (int k = start; k < start + 8 && k < width; ++k) own_row(features)[k] = row[k];
  }
}

// Of a dense step, this does what follows the product. Its constants are its biases.
extern "C" __global__ void run_step(const Real* constants, const int* steps, int index,
                                    Real* features) {
  const Step step = ((const Step*)steps)[index];
  if (step.operation != Operation::dense)
    return run_row_step(step, constants, own_row(features), blockIdx.y, gridDim.y);
  const Row<long long> sums = own_row(features).from(step.target);
  for (int j = blockIdx.y; j < step.outputs; j += gridDim.y)
    sums[j] = activate(step, sums[j] + constants[step.constants + j]);
}

// The batch holds inferences `start` onward; the arguments after that are as in fused.cu.
extern "C" __global__ void finish(Real* features, int offset, int width, long long start,
                                  long long row_count, long long first, long long count,
                                  int want_scores, int store, unsigned* results,
                                  Checksum* checksums) {
  const long long index = start + row_in_batch();
  if (index >= count) return;
  const Row<long long> values = own_row(features).from(offset);
  const Checksum digest = want_scores
                              ? finish_scores(values, width)
                              : finish_label(values, width, store ? results + index : nullptr);
  if (want_scores && store)
    for (int j = 0; j < width; ++j) ((Real*)results)[index * width + j] = values[j];
  atomicAdd(checksums + threadIdx.x, checksum_term((first + index) % row_count, digest));
}
