// How one result enters a job's checksum. Shared by the CPU and CUDA kernels;
// mpiinfer/backends/checksum.py computes the same sums from stored results.
#ifndef MPIINFER_CHECKSUM_H
#define MPIINFER_CHECKSUM_H

#ifdef __CUDACC__
#define CHECKSUM_FUNCTION __device__ __forceinline__
#else
#define CHECKSUM_FUNCTION static inline
#endif

typedef unsigned long long Checksum;

constexpr Checksum DIGEST_BASE = 0x9E3779B97F4A7C15ull;

// A result's digest starts at 0 and takes in each of its 32-bit words.
CHECKSUM_FUNCTION Checksum digest_word(Checksum digest, unsigned word) {
  return digest * DIGEST_BASE + word;
}

// Terms are added, so their order is free. The row is mixed in to expose swapped results.
CHECKSUM_FUNCTION Checksum checksum_term(long long row, Checksum digest) {
  Checksum mixed = digest + (Checksum)(row + 1) * 0xD1B54A32D192ED03ull;
  mixed = (mixed ^ (mixed >> 32)) * 0xBF58476D1CE4E5B9ull;
  return mixed ^ (mixed >> 29);
}

#endif
