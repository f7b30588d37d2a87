// What a dense step multiplies: a Real, or in bf16 a word with two neighbouring inputs.
// Either is stored as a Real, so that the same code moves, lists and multiplies both.
#pragma once

#include "program.h"
#include "simd.h"

namespace {

using mpiinfer::Products;

// Two scratch buffers that are used in turn: each stage reads the last one and writes the other.
struct Rooms {
  Real *next, *other;

  Real* take() {
    Real* room = next;
    next = other, other = room;
    return room;
  }

  Feature* take_tile() { return reinterpret_cast<Feature*>(take()); }
};

#if defined(VARIANT_amx)
constexpr Products PRODUCTS = Products::amx;
#elif defined(HAS_BF16)
constexpr Products PRODUCTS = Products::bf16;
#else
constexpr Products PRODUCTS = BY_TYPE(Products::fp32, Products::fp64);
#endif

constexpr int PER_OPERAND = PRODUCTS >= Products::bf16 ? 2 : 1;

INLINE int operands_for(int inputs) { return (inputs + PER_OPERAND - 1) / PER_OPERAND; }

// How many of `inputs` are certainly zero, if only `nonzero` operands are not.
INLINE int count_zero_inputs(int nonzero, int inputs) {
  return inputs > nonzero * PER_OPERAND ? inputs - nonzero * PER_OPERAND : 0;
}

#if !defined(HAS_BF16)

INLINE Floats splat_operand(const Real* operand) { return splat(*operand); }
INLINE Floats add_product(Floats a, Floats b, Floats sum) { return multiply_add(a, b, sum); }
INLINE uint64_t nonzero_operands(const Real* operands) { return nonzero_lanes(load(operands)); }
INLINE void rows_to_operands(const Real**, int, int, Rooms&) {}
INLINE Feature* tile_to_operands(Feature* features, int, Rooms&) { return features; }

#else

// A pair may look like a subnormal float, so it meets no float arithmetic but the product.
INLINE Floats splat_operand(const float* operand) {
  uint32_t bits;
  std::memcpy(&bits, operand, sizeof bits);
  return (Floats)(Words{} + bits);
}

INLINE Floats add_product(Floats a, Floats b, Floats sum) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

INLINE uint64_t nonzero_operands(const float* operands) {
  const __m512i bits = (__m512i)load(operands);
  return _mm512_test_epi32_mask(bits, bits);
}

// To nearest, with ties to even. All of `first` comes before all of `second`.
INLINE Floats round_both(Floats first, Floats second) {
  return (Floats)_mm512_cvtne2ps_pbh(second, first);
}

// Each lane gets its own two values.
INLINE Floats round_pairs(Floats even, Floats odd) {
  constexpr Words LANE = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const Words sources = LANE | (LANE + LANES) << 16;
  return (Floats)_mm512_permutexvar_epi16((__m512i)sources, (__m512i)round_both(even, odd));
}

// Rounding comes before transposing, which then has half as much to move.
void rows_to_operands(const float** rows, int count, int width, Rooms& rooms) {
  Floats* out = reinterpret_cast<Floats*>(rooms.take());
  const int rest = width % (2 * LANES), whole = width - rest;
  const uint32_t tail = (uint32_t(1) << rest) - 1;
  for (int row = 0; row < count; ++row) {
    const float* values = rows[row];
    rows[row] = reinterpret_cast<const float*>(out);
    for (const float* end = values + whole; values < end; values += 2 * LANES)
      *out++ = round_both(load(values), load(values + LANES));
    if (!rest) continue;
    const Floats first = _mm512_maskz_loadu_ps(tail, values);
    const Floats second =
        rest > LANES ? (Floats)_mm512_maskz_loadu_ps(tail >> LANES, values + LANES) : Floats{};
    *out++ = round_both(first, second);
  }
}

Feature* tile_to_operands(const Feature* features, int width, Rooms& rooms) {
  Feature* pairs = rooms.take_tile();
  for (int k = 0; k < width; k += 2) {
    UNROLL for (int v = 0; v < VECTORS; ++v)
      pairs[k / 2][v] = round_pairs(features[k][v], k + 1 < width ? features[k + 1][v] : Floats{});
  }
  return pairs;
}

#endif

}  // namespace
