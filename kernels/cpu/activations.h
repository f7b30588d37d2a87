// Functions of one value, on whole vectors. fits.h has their constants.
#pragma once

#include <cmath>
#include <limits>

#include "../steps.h"
#include "fits.h"
#include "simd.h"

namespace {

constexpr Real INFINITE = std::numeric_limits<Real>::infinity();
constexpr Real NOT_A_NUMBER = std::numeric_limits<Real>::quiet_NaN();
constexpr Real LEAST_NORMAL = std::numeric_limits<Real>::min();
constexpr Int SIGN_BIT = std::numeric_limits<Int>::min(), EXPONENT_ONE = Int(1) << FRACTION_BITS;
constexpr Int EXPONENT_BITS = ~SIGN_BIT & -EXPONENT_ONE;
constexpr Real ROUNDER = Real(1.5) * EXPONENT_ONE;  // adding it rounds to an integer

INLINE Floats poison(Floats x) { return x - x; }  // see steps.h
INLINE Floats magnitude(Floats x) { return (Floats)((Ints)x & ~SIGN_BIT); }
INLINE Floats with_sign_of(Floats x, Floats y) { return (Floats)((Ints)y ^ ((Ints)x & SIGN_BIT)); }
INLINE Floats clamp(Floats x, Real low, Real high) {
  return smaller(larger(x, splat(low)), splat(high));
}

// The highest power comes first. A long series runs as two chains, which halves the wait.
template <int COUNT>
INLINE Floats polynomial(Floats x, const Real (&terms)[COUNT]) {
  if constexpr (COUNT > 7) {
    Floats sums[2] = {splat(terms[0]), splat(terms[1])};
    UNROLL for (int i = 2; i < COUNT; ++i)
      sums[i % 2] = multiply_add(sums[i % 2], x * x, splat(terms[i]));
    return multiply_add(sums[COUNT % 2], x, sums[1 - COUNT % 2]);
  }
  Floats sum = splat(terms[0]);
  UNROLL for (int i = 1; i < COUNT; ++i) sum = multiply_add(sum, x, splat(terms[i]));
  return sum;
}

INLINE Ints whole_part(Floats rounded) { return (Ints)rounded - (Ints)splat(ROUNDER); }
INLINE Floats as_floats(Ints small) { return (Floats)(small + (Ints)splat(ROUNDER)) - ROUNDER; }
INLINE Floats two_to_the(Ints power) {
  return (Floats)((Words)(power + EXPONENT_BIAS) << FRACTION_BITS);
}

// e^x = 2^twos * (1 + rest * series)
struct Power {
  Ints twos;
  Floats rest, series;

  INLINE explicit Power(Floats x) {
    const Floats rounded = multiply_add(x, splat(M_LOG2E), splat(ROUNDER));
    twos = whole_part(rounded);
    rest = x;
    UNROLL for (Real part : LN_2_PARTS) rest = multiply_add(rounded - ROUNDER, splat(-part), rest);
    series = polynomial(rest, EXP_SERIES);
  }

  INLINE Floats fraction() const { return multiply_add(series, rest, splat(1)); }

  // e^x - 1, with all its digits where x is small.
  INLINE Floats minus_one() const {
    const Floats scale = two_to_the(twos);
    return multiply_add(rest * series, scale, scale - 1.0f);
  }
};

// e^x for x <= 0. Results below the smallest normal number are 0, and so is that of NaN.
INLINE Floats exp_nonpositive(Floats x) {
  const Ints in_range = x > EXP_NORMAL;
  const Power power((Floats)((Ints)x & in_range));
  return (Floats)((Ints)(power.fraction() * two_to_the(power.twos)) & in_range);
}

INLINE Floats exponential(Floats x) {
  const Power power(x > EXP_ZERO ? smaller(x, splat(EXP_INFINITE)) : splat(EXP_ZERO));
  const Ints half = power.twos >> 1;  // 2^twos may overflow where a fraction of it does not
  return power.fraction() * two_to_the(half) * two_to_the(power.twos - half);
}

INLINE Floats elu(Floats x, Real alpha) {
  const Power power(x > -SATURATED ? smaller(x, Floats{}) : splat(-SATURATED));
  return x > 0.0f ? x : alpha * power.minus_one();
}

// log(1 + x) for -0.5 <= x <= 1, as 2 atanh(x / (2 + x)).
INLINE Floats log_one_plus(Floats x) {
  const Floats z = x / (x + 2.0f);
  return z * polynomial(z * z, LOG_SERIES);
}

INLINE Floats logarithm(Floats x) {
  const Ints is_subnormal = x < LEAST_NORMAL;
  const Ints bits = (Ints)(is_subnormal ? magnitude(x) * Real(EXPONENT_ONE) : magnitude(x));
  const Ints twos = (bits - (Ints)splat(M_SQRT1_2)) >> FRACTION_BITS;
  const Floats near_one = (Floats)((Words)bits - ((Words)twos << FRACTION_BITS));
  const Floats whole = as_floats(twos - (is_subnormal & FRACTION_BITS));
  const Floats result = multiply_add(whole, splat(M_LN2), log_one_plus(near_one - 1.0f));
  return x > 0.0f ? result : x == 0.0f ? splat(-INFINITE) : splat(NOT_A_NUMBER);
}

INLINE Floats sigmoid(Floats x) {
  const Floats power = exp_nonpositive(-magnitude(x));
  return (x < 0.0f ? power : splat(1)) / (power + 1.0f);
}

// normal_tail is the normal distribution's mass above x, for 0 <= x <= TAIL_END.
#if defined(IN_FP64)

// With |x| = twos ln(2) / 2 + rest, this is the formula for the tanh of a sum: one division in all.
INLINE Floats hyperbolic_tangent(Floats x) {
  const Floats size = smaller(magnitude(x), splat(SATURATED / 2));
  const Floats rounded = multiply_add(size, splat(2 * M_LOG2E), splat(ROUNDER));
  const Floats rest = multiply_add(rounded - ROUNDER, splat(-M_LN2 / 2), size);
  const Floats top = rest * polynomial(rest * rest, TANH_TOP);
  const Floats bottom = polynomial(rest * rest, TANH_BOTTOM);
  const Floats scale = two_to_the(whole_part(rounded)), less = scale - 1.0, more = scale + 1.0;
  const Floats above = multiply_add(less, bottom, more * top);
  return with_sign_of(x, smaller(above / multiply_add(more, bottom, less * top), splat(1)));
}

INLINE Floats normal_tail(Floats x) {
  return exp_nonpositive(-0.5 * x * x) * (polynomial(x, TAIL_TOP) / polynomial(x, TAIL_BOTTOM));
}

#else

INLINE Floats hyperbolic_tangent(Floats x) {
  x = clamp(x, -9, 9);
  return clamp(x * polynomial(x * x, TANH_TOP) / polynomial(x * x, TANH_BOTTOM), -1, 1);
}

INLINE Floats normal_tail(Floats x) {
  const Floats power = polynomial(x, TAIL_POWER), rounded = power + ROUNDER;
  const Floats fraction = polynomial(power - (rounded - ROUNDER), TWO_TO_THE);
  return (Floats)((Words)fraction + ((Words)rounded << FRACTION_BITS));
}

#endif

INLINE Floats gelu(Floats x) {
  const Floats size = smaller(magnitude(x), splat(TAIL_END));
  return multiply_add(-size, normal_tail(size), larger(x, Floats{}));
}

INLINE Floats error_function(Floats x) {
  const Floats size = smaller(magnitude(x) * Real(M_SQRT2), splat(TAIL_END));
  const Floats far = with_sign_of(x, multiply_add(normal_tail(size), splat(-2), splat(1)));
  // The series keeps the digits of a small result.
  return magnitude(x) < 0.5f ? x * polynomial(x * x, ERF_SERIES) : far;
}

template <bool IS_COSINE>
INLINE Floats sine(Floats x) {
  const Floats offset = splat(IS_COSINE ? 0.5f : 0);
  const Floats rounded = multiply_add(x, splat(M_1_PI), offset) + ROUNDER;
  const Floats half_turns = (rounded - ROUNDER) - offset;
  Floats rest = x;
  UNROLL for (Real part : PI_PARTS) rest = multiply_add(half_turns, splat(-part), rest);
  const Words is_odd = (Words)rounded << (8 * sizeof(Real) - 1);
  Floats result = (Floats)((Words)(rest * polynomial(rest * rest, SINE_SERIES)) ^ is_odd);
  const Ints is_far = magnitude(x) > FAR_ANGLE;
  if (__builtin_expect(any_bit(is_far), false))
    for (int lane = 0; lane < LANES; ++lane)
      if (is_far[lane]) result[lane] = IS_COSINE ? __builtin_cos(x[lane]) : __builtin_sin(x[lane]);
  return result;
}

// Adding a power of two that is so much larger pushes out the bits that float16 lacks.
INLINE Floats to_float16(Floats x) {
  const Floats power = larger((Floats)((Ints)x & EXPONENT_BITS), splat(0x1p-14f));
  const Floats rounder = power * Real(EXPONENT_ONE >> 10);
  const Floats size = (magnitude(x) + rounder) - rounder;
  return with_sign_of(x, size <= 65504.0f ? size : splat(INFINITE));
}

typedef float Singles __attribute__((vector_size(4 * LANES)));

INLINE Floats to_bfloat16(Floats x) {
  typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
  const Bits bits = (Bits) __builtin_convertvector(x, Singles);
  const Bits rounded = (bits + 0x7FFFu + (bits >> 16 & 1u)) & 0xFFFF0000u;
  return __builtin_convertvector((Singles)rounded, Floats);
}

INLINE Floats to_float32(Floats x) {
  return __builtin_convertvector(__builtin_convertvector(x, Singles), Floats);
}

// Compares the bits as signed integers, which leaves the multiply-add units free. In that order
// only finite negative numbers are below minus infinity, so infinities and NaN pass unchanged.
INLINE Floats relu(Floats x) { return (Floats)((Ints)x & ((Ints)x >= (SIGN_BIT | EXPONENT_BITS))); }

// A tile's vectors are independent, and the loop hides one's latency behind the others.
template <bool KEEPS_INFINITY = true, class Map>
void map_features(const Feature* in, int width, Feature* out, Map map) {
  for (int j = 0; j < width; ++j) {
    Feature x;
    UNROLL for (int v = 0; v < VECTORS; ++v) x[v] = in[j][v];
    UNROLL for (int v = 0; v < VECTORS; ++v)
      out[j][v] = KEEPS_INFINITY ? map(x[v]) + poison(x[v]) : map(x[v]);
  }
}

void activate(const Step& step, const Feature* in, Feature* out) {
  const Real a = Real(step.a), b = Real(step.b);
#define CASE(name, expression) \
  case Function::name:         \
    return map_features(in, step.outputs, out, [=](Floats x) { return expression; })
  switch (step.function) {
    CASE(none, x);
    CASE(relu, larger(x, Floats{}));
    CASE(leaky_relu, x > 0.0f ? x : a * x);
    CASE(elu, elu(x, a));
    CASE(clip, clamp(x, a, b));
    CASE(tanh, hyperbolic_tangent(x));
    CASE(sigmoid, sigmoid(x));
    CASE(gelu, gelu(x));
    CASE(gelu_tanh, x * sigmoid(x * polynomial(x * x, GELU_TANH_SERIES)));
    CASE(silu, x * sigmoid(x));
    CASE(softplus, larger(x, Floats{}) + log_one_plus(exp_nonpositive(-magnitude(x))));
    CASE(sin, sine<false>(x));
    CASE(cos, sine<true>(x));
    CASE(exp, exponential(x));
    CASE(log, logarithm(x));
    CASE(erf, error_function(x));
    CASE(sqrt, square_root(x));
    CASE(abs, magnitude(x));
    CASE(reciprocal, 1.0f / x);
    CASE(positive, x > 0.0f ? splat(1) : Floats{});
    CASE(to_float16, to_float16(x));
    CASE(to_bfloat16, to_bfloat16(x));
    CASE(to_float32, to_float32(x));
    case Function::saturate:
      return map_features<false>(in, step.outputs, out, [=](Floats x) {
        x = x < a ? splat(a) : x;
        return x > b ? splat(b) : x;
      });
  }
#undef CASE
}

}  // namespace
