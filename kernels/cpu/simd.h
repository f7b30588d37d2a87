// The few vector operations that differ between instruction sets, and each set's tile shape.
#pragma once

#include <cstdint>
#include <cstring>

// The bf16 variants are avx512 with another dense step.
#if defined(VARIANT_amx) || defined(VARIANT_avx512bf16)
#define VARIANT_avx512
#define HAS_BF16
#endif

#if defined(VARIANT_avx512) || defined(VARIANT_avx2)
#include <immintrin.h>
#elif defined(VARIANT_neon)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

// Internal linkage: the linker must never give one set's copy of a function to another.
namespace {

// A tile is VECTORS x LANES rows, and VECTORS x MAX_BLOCK accumulators fill the registers.
// A row that is computed alone has up to MAX_ROW_BLOCK of them.
#if defined(VARIANT_avx512)
constexpr int LANES = 16, VECTORS = 2, MAX_BLOCK = 12, MAX_ROW_BLOCK = 8;
#elif defined(VARIANT_avx2)
constexpr int LANES = 8, VECTORS = 2, MAX_BLOCK = 6, MAX_ROW_BLOCK = 13;
#elif defined(VARIANT_neon)
constexpr int LANES = 4, VECTORS = 4, MAX_BLOCK = 5, MAX_ROW_BLOCK = 16;
#else
constexpr int LANES = 4, VECTORS = 2, MAX_BLOCK = 5, MAX_ROW_BLOCK = 8;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), may_alias));

constexpr int TILE_ROWS = VECTORS * LANES;
typedef Floats Feature[VECTORS];  // one feature of every row in the tile

template <class To, class From>
INLINE To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

INLINE Floats splat(float value) { return value - Floats{}; }

INLINE Floats load(const float* values) {
  Floats vector;
  std::memcpy(&vector, values, sizeof vector);
  return vector;
}

// larger, smaller: what a NaN gives differs between sets, so no caller may rely on it.
// nonzero_lanes: a bit for each lane, set for a NaN too.
// load_quads: four floats from each of rows[0], rows[4], ..., side by side.
// zip_low, zip_high: interleave the low or high halves of each group of four lanes.
#if defined(VARIANT_avx512)

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE Floats square_root(Floats a) { return _mm512_sqrt_ps(a); }
INLINE bool any_bit(Ints a) { return _mm512_test_epi32_mask((__m512i)a, (__m512i)a) != 0; }
INLINE uint64_t nonzero_lanes(Floats a) { return _mm512_cmp_ps_mask(a, Floats{}, _CMP_NEQ_UQ); }
INLINE Floats zip_low(Floats a, Floats b) { return _mm512_unpacklo_ps(a, b); }
INLINE Floats zip_high(Floats a, Floats b) { return _mm512_unpackhi_ps(a, b); }
INLINE Floats load_quads(const float* const* rows, int column) {
  __m512 quads = _mm512_castps128_ps512(_mm_loadu_ps(rows[0] + column));
  quads = _mm512_insertf32x4(quads, _mm_loadu_ps(rows[4] + column), 1);
  quads = _mm512_insertf32x4(quads, _mm_loadu_ps(rows[8] + column), 2);
  return _mm512_insertf32x4(quads, _mm_loadu_ps(rows[12] + column), 3);
}

#elif defined(VARIANT_avx2)

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Floats square_root(Floats a) { return _mm256_sqrt_ps(a); }
INLINE bool any_bit(Ints a) { return !_mm256_testz_si256((__m256i)a, (__m256i)a); }
INLINE uint64_t nonzero_lanes(Floats a) { return _mm256_movemask_ps((Floats)(a != 0.0f)); }
INLINE Floats zip_low(Floats a, Floats b) { return _mm256_unpacklo_ps(a, b); }
INLINE Floats zip_high(Floats a, Floats b) { return _mm256_unpackhi_ps(a, b); }
INLINE Floats load_quads(const float* const* rows, int column) {
  __m256 quads = _mm256_castps128_ps256(_mm_loadu_ps(rows[0] + column));
  return _mm256_insertf128_ps(quads, _mm_loadu_ps(rows[4] + column), 1);
}

#else

#if defined(VARIANT_neon)
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats larger(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return vminq_f32(a, b); }
INLINE Floats square_root(Floats a) { return vsqrtq_f32(a); }
INLINE bool any_bit(Ints a) { return vmaxvq_u32((uint32x4_t)a) != 0; }
#else
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
INLINE Floats square_root(Floats a) {
  for (int lane = 0; lane < LANES; ++lane) a[lane] = __builtin_sqrtf(a[lane]);
  return a;
}
INLINE bool any_bit(Ints a) { return (a[0] | a[1] | a[2] | a[3]) != 0; }
#endif
INLINE Floats zip_low(Floats a, Floats b) { return Floats{a[0], b[0], a[1], b[1]}; }
INLINE Floats zip_high(Floats a, Floats b) { return Floats{a[2], b[2], a[3], b[3]}; }
INLINE Floats load_quads(const float* const* rows, int column) { return load(rows[0] + column); }
INLINE uint64_t nonzero_lanes(Floats a) {
  const Ints bits = (a != 0.0f) & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
}

#endif

// In each group of four lanes, swaps the lane with the vector.
INLINE void transpose_quads(Floats (&four)[4]) {
  const Floats even_low = zip_low(four[0], four[2]), even_high = zip_high(four[0], four[2]);
  const Floats odd_low = zip_low(four[1], four[3]), odd_high = zip_high(four[1], four[3]);
  four[0] = zip_low(even_low, odd_low), four[1] = zip_high(even_low, odd_low);
  four[2] = zip_low(even_high, odd_high), four[3] = zip_high(even_high, odd_high);
}

}  // namespace
