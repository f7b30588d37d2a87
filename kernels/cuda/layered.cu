// What surrounds cuBLAS when a network is too large to fuse. A batch is held as [feature][row],
// and each thread takes one row.
#include "rows.cuh"

__device__ __forceinline__ int row_in_batch() { return blockIdx.x * THREADS + threadIdx.x; }

// Fills the whole batch, going round the rows, so that cuBLAS always sees the same shapes.
extern "C" __global__ void gather(const float* rows, long long row_count, long long first,
                                  int width, float* values, long long batch) {
  const float* row = rows + (first + row_in_batch()) % row_count * width;
  for (int k = blockIdx.y; k < width; k += gridDim.y) values[k * batch + row_in_batch()] = row[k];
}

extern "C" __global__ void activate(const float* biases, int width, int apply_relu, float* values,
                                    long long batch) {
  for (int j = blockIdx.y; j < width; j += gridDim.y) {
    const float sum = values[j * batch + row_in_batch()] + biases[j];
    values[j * batch + row_in_batch()] = apply_relu ? relu(sum) : sum;
  }
}

// The batch holds inferences `start` onward; the other arguments are as in fused.cu.
extern "C" __global__ void finish(float* values, long long batch, int width, int softmax,
                                  long long start, long long row_count, long long first,
                                  long long count, int want_scores, int store, unsigned* results,
                                  Checksum* checksums) {
  const long long index = start + row_in_batch();
  if (index >= count) return;
  const Checksum digest = finish_row(values + row_in_batch(), batch, width, softmax, want_scores,
                                     store ? results : nullptr, index);
  atomicAdd(checksums + threadIdx.x, checksum_term((first + index) % row_count, digest));
}
