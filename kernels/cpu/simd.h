// The few vector operations that differ between instruction sets, and each set's tile shape.
// `Real` is the type that the kernel computes in: double if IN_FP64 is defined, and else float.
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

#if defined(IN_FP64)
typedef double Real;
typedef int64_t Int;  // as wide as a Real
typedef uint64_t Word;
#define BY_TYPE(for_float, for_double) for_double
#else
typedef float Real;
typedef int32_t Int;
typedef uint32_t Word;
#define BY_TYPE(for_float, for_double) for_float
#endif

// A tile is VECTORS x LANES rows, and VECTORS x MAX_BLOCK accumulators fill the registers.
// A row that is computed alone has up to MAX_ROW_BLOCK of them.
#if defined(VARIANT_avx512)
constexpr int VECTOR_BYTES = 64, VECTORS = 2, MAX_BLOCK = 12, MAX_ROW_BLOCK = 8;
#elif defined(VARIANT_avx2)
constexpr int VECTOR_BYTES = 32, VECTORS = 2, MAX_BLOCK = 6, MAX_ROW_BLOCK = 13;
#elif defined(VARIANT_neon)
constexpr int VECTOR_BYTES = 16, VECTORS = 4, MAX_BLOCK = 5, MAX_ROW_BLOCK = 16;
#else
constexpr int VECTOR_BYTES = 16, VECTORS = 2, MAX_BLOCK = 5, MAX_ROW_BLOCK = 8;
#endif

constexpr int LANES = VECTOR_BYTES / sizeof(Real);
constexpr int GROUP = 16 / sizeof(Real);  // the lanes among which a shuffle is cheap

typedef Real Floats __attribute__((vector_size(VECTOR_BYTES), may_alias));
typedef Int Ints __attribute__((vector_size(VECTOR_BYTES), may_alias));
typedef Word Words __attribute__((vector_size(VECTOR_BYTES), may_alias));

constexpr int TILE_ROWS = VECTORS * LANES;
typedef Floats Feature[VECTORS];  // one feature of every row in the tile

template <class To, class From>
INLINE To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

INLINE Floats splat(Real value) { return value - Floats{}; }

INLINE Floats load(const Real* values) {
  Floats vector;
  std::memcpy(&vector, values, sizeof vector);
  return vector;
}

// larger, smaller: what a NaN gives differs between sets, so no caller may rely on it.
// nonzero_lanes: a bit for each lane, set for a NaN too.
// load_groups: GROUP values from each of rows[0], rows[GROUP], ..., side by side.
// zip_low, zip_high: interleave the low or high halves of each group of lanes.
#if defined(VARIANT_avx512) || defined(VARIANT_avx2)

#if defined(VARIANT_avx512)
#define X86(name) BY_TYPE(_mm512_##name##_ps, _mm512_##name##_pd)
#else
#define X86(name) BY_TYPE(_mm256_##name##_ps, _mm256_##name##_pd)
#endif

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return X86(fmadd)(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return X86(max)(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return X86(min)(a, b); }
INLINE Floats square_root(Floats a) { return X86(sqrt)(a); }
INLINE Floats zip_low(Floats a, Floats b) { return X86(unpacklo)(a, b); }
INLINE Floats zip_high(Floats a, Floats b) { return X86(unpackhi)(a, b); }
INLINE __m128 load_group(const Real* values) { return _mm_loadu_ps((const float*)values); }

#if defined(VARIANT_avx512)
INLINE bool any_bit(Ints a) { return _mm512_test_epi32_mask((__m512i)a, (__m512i)a) != 0; }
INLINE uint64_t nonzero_lanes(Floats a) {
  return BY_TYPE(_mm512_cmp_ps_mask, _mm512_cmp_pd_mask)(a, Floats{}, _CMP_NEQ_UQ);
}
INLINE Floats load_groups(const Real* const* rows, int column) {
  __m512 groups = _mm512_castps128_ps512(load_group(rows[0] + column));
  groups = _mm512_insertf32x4(groups, load_group(rows[GROUP] + column), 1);
  groups = _mm512_insertf32x4(groups, load_group(rows[2 * GROUP] + column), 2);
  return (Floats)_mm512_insertf32x4(groups, load_group(rows[3 * GROUP] + column), 3);
}
#else
INLINE bool any_bit(Ints a) { return !_mm256_testz_si256((__m256i)a, (__m256i)a); }
INLINE uint64_t nonzero_lanes(Floats a) { return X86(movemask)((Floats)(a != 0.0f)); }
INLINE Floats load_groups(const Real* const* rows, int column) {
  const __m256 low = _mm256_castps128_ps256(load_group(rows[0] + column));
  return (Floats)_mm256_insertf128_ps(low, load_group(rows[GROUP] + column), 1);
}
#endif

#else

#if defined(VARIANT_neon)
#define NEON(name) BY_TYPE(name##_f32, name##_f64)
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return NEON(vfmaq)(c, a, b); }
INLINE Floats larger(Floats a, Floats b) { return NEON(vmaxq)(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return NEON(vminq)(a, b); }
INLINE Floats square_root(Floats a) { return NEON(vsqrtq)(a); }
INLINE bool any_bit(Ints a) { return vmaxvq_u32((uint32x4_t)a) != 0; }
#else
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
INLINE Floats square_root(Floats a) {
  for (int lane = 0; lane < LANES; ++lane)
    a[lane] = BY_TYPE(__builtin_sqrtf, __builtin_sqrt)(a[lane]);
  return a;
}
INLINE bool any_bit(Ints a) { return BY_TYPE(a[0] | a[1] | a[2] | a[3], a[0] | a[1]); }
#endif
INLINE Floats zip_low(Floats a, Floats b) {
  return BY_TYPE((Floats{a[0], b[0], a[1], b[1]}), (Floats{a[0], b[0]}));
}
INLINE Floats zip_high(Floats a, Floats b) {
  return BY_TYPE((Floats{a[2], b[2], a[3], b[3]}), (Floats{a[1], b[1]}));
}
INLINE Floats load_groups(const Real* const* rows, int column) { return load(rows[0] + column); }
INLINE uint64_t nonzero_lanes(Floats a) {
  const Ints bits = (a != 0.0f) & BY_TYPE((Ints{1, 2, 4, 8}), (Ints{1, 2}));
  return BY_TYPE(bits[0] | bits[1] | bits[2] | bits[3], bits[0] | bits[1]);
}

#endif

// In each group of lanes, swaps the lane with the vector.
INLINE void transpose_groups(Floats (&vectors)[GROUP]) {
  UNROLL for (int round = 1; round < GROUP; round *= 2) {
    Floats zipped[GROUP];
    UNROLL for (int k = 0; k < GROUP / 2; ++k) {
      zipped[2 * k] = zip_low(vectors[k], vectors[k + GROUP / 2]);
      zipped[2 * k + 1] = zip_high(vectors[k], vectors[k + GROUP / 2]);
    }
    UNROLL for (int k = 0; k < GROUP; ++k) vectors[k] = zipped[k];
  }
}

}  // namespace
