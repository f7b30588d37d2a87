// As many multiply-adds as a core can do: in registers, with enough sums to hide their latency.
#include "simd.h"

// Returns the count of floating-point operations.
extern "C" double multiply_adds(long rounds, float factor, float* total) {
  constexpr int SUMS = VECTORS * MAX_BLOCK;
  Floats sums[SUMS];
  for (int j = 0; j < SUMS; ++j) sums[j] = splat(j);
  const Floats x = splat(factor);
  for (long round = 0; round < rounds; ++round)
    _Pragma("GCC unroll 32") for (Floats& sum : sums) sum = multiply_add(sum, x, x);
  _Pragma("GCC unroll 32") for (const Floats& sum : sums)
    for (int lane = 0; lane < LANES; ++lane) *total += float(sum[lane]);
  return 2.0 * rounds * SUMS * LANES;
}
