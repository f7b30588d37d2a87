// What all the CUDA kernels do to one row.
#include "../checksum.h"
#include "../steps.h"

// Only layered.cu is ever built in fp64.
#if defined(IN_FP64) && IN_FP64
typedef double Real;
#define MATH(name) name
__device__ __forceinline__ double quick_divide(double a, double b) { return a / b; }
#else
typedef float Real;
#define MATH(name) name##f
__device__ __forceinline__ float quick_divide(float a, float b) { return __fdividef(a, b); }
#endif

// Words that one instruction loads or stores.
template <class T, int COUNT>
struct alignas(4 * COUNT) Vector {
  T at[COUNT];
};

// A row's features, `stride` values apart.
template <class Index>
struct Row {
  Real* first;
  Index stride;

  __device__ __forceinline__ Real& operator[](int at) const { return first[at * stride]; }
  __device__ __forceinline__ Row from(int at) const { return {first + at * stride, stride}; }
};

__device__ __forceinline__ Real poison(Real x) { return x - x; }  // see steps.h

// fp16 keeps fewer bits below 2^-14, and none below 2^-25. `size` is a row's largest magnitude.
constexpr float FP16_TINY = 0x1p-12f;
__device__ __forceinline__ bool is_tiny_in_fp16(float size) {
  return size > 0.0f && size < FP16_TINY;
}

__device__ __forceinline__ Real sigmoid(Real x) {
  const Real power = MATH(exp)(-MATH(fabs)(x));
  return quick_divide(x < 0.0f ? power : 1.0f, 1.0f + power);
}

// The CPU kernel's fit of the normal distribution's tail, at half the cost of erff.
__device__ __forceinline__ float gelu(float x) {
  const float size = fminf(fabsf(x), 8.0f);
  float power = fmaf(2.42360602e-5f, size, -6.91794732e-4f);
  power = fmaf(fmaf(power, size, 7.82920606e-3f), size, -5.30333519e-2f);
  power = fmaf(fmaf(power, size, -0.459039211f), size, -1.15112209f);
  return fmaf(-size, exp2f(fmaf(power, size, -1.0f)), fmaxf(x, 0.0f));
}

__device__ __forceinline__ double gelu(double x) { return 0.5 * x * erfc(-0.7071067811865476 * x); }

__device__ __forceinline__ Real gelu_tanh_argument(Real x) {
  return x * MATH(fma)(x * x, Real(7.135481627260025e-2), Real(1.5957691216057308));
}

// Adding a power of two that is so much larger pushes out the bits that float16 lacks.
__device__ __forceinline__ Real to_float16(Real x) {
  const Real power = __uint_as_float(__float_as_uint(float(x)) & 0x7F800000u);
  const Real rounder = MATH(fmax)(power, Real(0x1p-14)) * Real(sizeof(Real) == 4 ? 0x1p13 : 0x1p42);
  const Real size = (MATH(fabs)(x) + rounder) - rounder;
  return MATH(copysign)(size <= 65504.0f ? size : __uint_as_float(0x7F800000u), x);
}

__device__ __forceinline__ float to_bfloat16(float x) {
  const unsigned bits = __float_as_uint(x);
  return __uint_as_float((bits + 0x7FFFu + (bits >> 16 & 1u)) & 0xFFFF0000u);
}

__device__ __forceinline__ Real curve(Function function, Real x, Real a, Real b) {
  switch (function) {
    case Function::relu: return MATH(fmax)(x, Real(0));
    case Function::leaky_relu: return x > 0.0f ? x : a * x;
    case Function::elu: return x > 0.0f ? x : a * MATH(expm1)(x);
    case Function::clip: return MATH(fmin)(MATH(fmax)(x, a), b);
    case Function::tanh: return MATH(tanh)(x);
    case Function::sigmoid: return sigmoid(x);
    case Function::gelu: return gelu(x);
    case Function::gelu_tanh: return x * sigmoid(gelu_tanh_argument(x));
    case Function::silu: return x * sigmoid(x);
    case Function::softplus: return MATH(fmax)(x, Real(0)) + MATH(log1p)(MATH(exp)(-MATH(fabs)(x)));
    case Function::sin: return MATH(sin)(x);
    case Function::cos: return MATH(cos)(x);
    case Function::exp: return MATH(exp)(x);
    case Function::log: return MATH(log)(x);
    case Function::erf: return MATH(erf)(x);
    case Function::sqrt: return MATH(sqrt)(x);
    case Function::abs: return MATH(fabs)(x);
    case Function::reciprocal: return 1.0f / x;
    case Function::positive: return x > 0.0f ? 1.0f : 0.0f;
    case Function::to_float16: return to_float16(x);
    case Function::to_bfloat16: return to_bfloat16(x);
    case Function::to_float32: return float(x);
    case Function::saturate: return x < a ? MATH(fmin)(a, b) : x > b ? b : x;
    default: return x;
  }
}

__device__ __forceinline__ Real activate(const Step& step, Real x) {
  if (step.function == Function::none) return x;
  const Real y = curve(step.function, x, Real(step.a), Real(step.b));
  return step.function == Function::saturate ? y : MATH(fma)(x, Real(0), y);
}

__device__ __forceinline__ Real scale(const Step& step, const Real* constants, int j, Real x) {
  const Real* own = constants + step.constants + j;
  return MATH(fma)(x - own[0], own[step.outputs], own[2 * step.outputs]);
}

__device__ __forceinline__ Real combine(Operation operation, Real x, Real y) {
  switch (operation) {
    case Operation::add: return x + y;
    case Operation::subtract: return x - y;
    case Operation::multiply: return x * y;
    case Operation::divide: return x / y + poison(y);
    case Operation::maximum: return MATH(fmax)(x, y) + (poison(x) + poison(y));
    case Operation::minimum: return MATH(fmin)(x, y) + (poison(x) + poison(y));
    default: return (x != 0.0f ? y : 0.0f) + poison(x);  // mask
  }
}

template <class Index>
__device__ __forceinline__ Real one_output(const Step& step, const Real* constants,
                                            const Row<Index>& row, int j) {
  if (step.operation == Operation::pick) return row[int(constants[step.constants + j])];
  const Real x = row[step.source + (step.inputs > 1 ? j : 0)];
  if (step.operation == Operation::activate) return activate(step, x);
  if (step.operation == Operation::scale) return scale(step, constants, j, x);
  return combine(step.operation, x, row[step.other + (step.other_inputs > 1 ? j : 0)]);
}

// Compensated, a group at a time: a wide row has many terms far below their total.
template <class Term>
__device__ __forceinline__ Real sum_of(int width, Term term) {
  Real total = 0.0f, lost = 0.0f;
#pragma unroll 1
  for (int start = 0; start < width; start += 8) {
    Real group = -lost;
#pragma unroll
    for (int j = start; j < start + 8; ++j) group += j < width ? term(j) : 0.0f;
    const Real sum = total + group;
    lost = (sum - total) - group;
    total = sum;
  }
  return total;
}

// `label` is -1 if any value is NaN or infinite, and the result is then NaN.
template <class Index>
__device__ __forceinline__ Real largest(const Row<Index>& in, int width, int& label) {
  Real best = in[0], bad = 0.0f;
  label = 0;
#pragma unroll 8
  for (int j = 0; j < width; ++j) {
    const Real value = in[j];
    bad = MATH(fma)(value, Real(0), bad);
    if (value > best) best = value, label = j;
  }
  if (bad != 0.0f) label = -1;
  return best + bad;
}

template <class Index>
__device__ __forceinline__ void run_whole_row(const Step& step, const Row<Index>& row) {
  const Row<Index> in = row.from(step.source), out = row.from(step.target);
  const int width = step.inputs;
  int label;
  Real centre = 0.0f, factor = 1.0f, shift = 0.0f;
  if (step.operation == Operation::sum || step.operation == Operation::normalise) {
    const Real total = sum_of(width, [&](int j) { return in[j]; });
    if (step.operation == Operation::sum) return void(out[0] = total);
    centre = total / width;
    const Real squares = sum_of(width, [&](int j) { return (in[j] - centre) * (in[j] - centre); });
    factor = MATH(rsqrt)(squares / width + Real(step.a)) + poison(squares);
  } else {
    centre = largest(in, width, label);
    if (step.operation == Operation::largest) return void(out[0] = centre);
    const Real total = sum_of(width, [&](int j) { return MATH(exp)(in[j] - centre); });
    if (step.operation == Operation::softmax) factor = quick_divide(1.0f, total);
    if (step.operation == Operation::log_softmax) shift = -MATH(log)(total);
  }
#pragma unroll 4
  for (int j = 0; j < width; ++j) {
    const Real gap = in[j] - centre;
    out[j] = MATH(fma)(step.operation == Operation::softmax ? MATH(exp)(gap) : gap, factor, shift);
  }
}

// Any step but a dense one. `parts` threads share the row, and this one is number `part`.
template <class Index>
__device__ __forceinline__ void run_row_step(const Step& step, const Real* constants,
                                             const Row<Index>& row, int part, int parts) {
  if (step.operation >= Operation::sum) {
    if (part == 0) run_whole_row(step, row);
    return;
  }
  // All of a group are read before any is written, or each load would wait for the last store.
  constexpr int GROUP = 4;
#pragma unroll 1
  for (int start = part * GROUP; start < step.outputs; start += parts * GROUP) {
    Real values[GROUP];
#pragma unroll
    for (int j = 0; j < GROUP; ++j)
      if (start + j < step.outputs) values[j] = one_output(step, constants, row, start + j);
#pragma unroll
    for (int j = 0; j < GROUP; ++j)
      if (start + j < step.outputs) row[step.target + start + j] = values[j];
  }
}

// The digest of a row's label, which is stored at `result` unless that is null.
template <class Index>
__device__ __forceinline__ Checksum finish_label(const Row<Index>& values, int width,
                                                 unsigned* result) {
  int label;
  largest(values, width, label);
  if (result) *result = label;
  return digest_word(0, label);
}

__device__ __forceinline__ Checksum digest_score(Checksum digest, float score) {
  return digest_word(digest, __float_as_uint(score));
}

__device__ __forceinline__ Checksum digest_score(Checksum digest, double score) {
  const Checksum bits = __double_as_longlong(score);
  return digest_word(digest_word(digest, unsigned(bits)), unsigned(bits >> 32));
}

// The digest of a row's scores. If any is NaN or infinite, all become NaN.
template <class Index>
__device__ __forceinline__ Checksum finish_scores(const Row<Index>& values, int width) {
  int label;
  largest(values, width, label);
  Checksum digest = 0;
#pragma unroll 4
  for (int j = 0; j < width; ++j) {
    if (label < 0) values[j] = __uint_as_float(0x7FC00000u);
    digest = digest_score(digest, values[j]);
  }
  return digest;
}
