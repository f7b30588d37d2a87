// Element-wise functions on whole vectors.
#pragma once

#include "simd.h"

namespace {

// 0 * x turns an infinity into NaN, so neither a bad input nor an overflow can hide behind
// the clamp: the row's outputs are then NaN, and one check at the end finds it.
INLINE Floats relu(Floats x) { return multiply_add(x, Floats{}, positive_part(x)); }

// e^x for x <= 0. Results below the smallest normal float are 0.
INLINE Floats exp_nonpositive(Floats x) {
  const Ints in_range = x > -87.0f;
  x = (Floats)((Ints)x & in_range);
  const Floats rounder = splat(12582912.0f);  // 1.5 * 2^23: adding it rounds to an integer
  const Floats shifted = multiply_add(x, splat(1.44269504f), rounder);
  const Floats twos = shifted - rounder;
  Floats rest = multiply_add(twos, splat(-0.693359375f), x);  // ln 2 in two parts
  rest = multiply_add(twos, splat(2.12194440e-4f), rest);
  constexpr float taylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  Floats series = splat(1.0f / 5040);
  UNROLL for (float term : taylor) series = multiply_add(series, rest, splat(term));
  const Floats scale = (Floats)(((Ints)shifted - (Ints)rounder + 127) << 23);
  return (Floats)((Ints)(series * scale) & in_range);
}

}  // namespace
