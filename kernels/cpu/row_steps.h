// Every step but the dense one. Any of them except `pick` may write over its own input.
#pragma once

#include "activations.h"

namespace {

// Compensated: a wide row has many terms far below their total.
struct Sum {
  Floats total = {}, lost = {};

  INLINE void add(Floats value) {
    const Floats term = value - lost, sum = total + term;
    lost = (sum - total) - term;
    total = sum;
  }
};

// Adds in groups, so that the compensation's long chain is not the limit.
template <class Term>
INLINE Floats sum_of(int width, Term term) {
  constexpr int TERMS = 8;
  Sum sum;
  int j = 0;
  for (; j + TERMS <= width; j += TERMS) {
    Floats group = term(j);
    UNROLL for (int k = 1; k < TERMS; ++k) group += term(j + k);
    sum.add(group);
  }
  for (; j < width; ++j) sum.add(term(j));
  return sum.total;
}

INLINE Floats largest(const Feature* in, int width, int v) {
  Floats best = in[0][v], bad = poison(best);
  for (int j = 1; j < width; ++j) best = larger(best, in[j][v]), bad += poison(in[j][v]);
  return best + bad;
}

void softmax(const Feature* in, int width, int v, Feature* out) {
  const Floats best = largest(in, width, v);
  Sum sum;
  for (int j = 0; j < width; ++j) sum.add(out[j][v] = exp_nonpositive(in[j][v] - best));
  const Floats scale = 1.0f / sum.total + poison(best);
  for (int j = 0; j < width; ++j) out[j][v] *= scale;
}

void log_softmax(const Feature* in, int width, int v, Feature* out) {
  const Floats best = largest(in, width, v);
  Sum sum;
  for (int j = 0; j < width; ++j) sum.add(exp_nonpositive(in[j][v] - best));
  const Floats log_total = logarithm(sum.total);
  for (int j = 0; j < width; ++j) out[j][v] = (in[j][v] - best) - log_total;
}

void normalise(const Feature* in, int width, Real epsilon, int v, Feature* out) {
  const Floats mean = sum_of(width, [&](int j) { return in[j][v]; }) / Real(width);
  const Floats squares =
      sum_of(width, [&](int j) { return (in[j][v] - mean) * (in[j][v] - mean); });
  const Floats scale = 1.0f / square_root(squares / Real(width) + epsilon) + poison(squares);
  for (int j = 0; j < width; ++j) out[j][v] = (in[j][v] - mean) * scale;
}

void scale(const Feature* in, int width, const Real* constants, Feature* out) {
  for (int j = 0; j < width; ++j) {
    const Floats centre = splat(constants[j]), factor = splat(constants[width + j]);
    const Floats shift = splat(constants[2 * width + j]);
    UNROLL for (int v = 0; v < VECTORS; ++v)
      out[j][v] = multiply_add(in[j][v] - centre, factor, shift);
  }
}

void pick(const Feature* features, int width, const Real* constants, Feature* out) {
  for (int j = 0; j < width; ++j) {
    const int offset = int(constants[j]);
    UNROLL for (int v = 0; v < VECTORS; ++v) out[j][v] = features[offset][v];
  }
}

template <class Combination>
void combine(const Step& step, Feature* features, Combination combination) {
  const Feature *left = features + step.source, *right = features + step.other;
  const int left_step = step.inputs > 1, right_step = step.other_inputs > 1;
  Feature* out = features + step.target;
  for (Feature* end = out + step.outputs; out < end; ++out, left += left_step, right += right_step)
    UNROLL for (int v = 0; v < VECTORS; ++v) (*out)[v] = combination((*left)[v], (*right)[v]);
}

template <class Action>
INLINE void with_combination(Operation operation, Action action) {
#define CASE(name, expression) \
  case Operation::name:        \
    return action([](Floats x, Floats y) { return expression; })
  switch (operation) {
    CASE(add, x + y);
    CASE(subtract, x - y);
    CASE(multiply, x * y);
    CASE(divide, x / y + poison(y));
    CASE(maximum, larger(x, y) + (poison(x) + poison(y)));
    CASE(minimum, smaller(x, y) + (poison(x) + poison(y)));
    CASE(mask, (x != 0.0f ? y : Floats{}) + poison(x));
    default: return;
  }
#undef CASE
}

// The tile's rows lie in its first `vectors` vectors.
void run_row_step(const Step& step, const Real* constants, int vectors, Feature* features) {
  const Feature* in = features + step.source;
  Feature* out = features + step.target;
  const int width = step.inputs;
#define EACH_VECTOR(name, statement)             \
  case Operation::name:                          \
    for (int v = 0; v < vectors; ++v) statement; \
    return
  switch (step.operation) {
    case Operation::dense: return;
    case Operation::activate: return activate(step, in, out);
    case Operation::scale: return scale(in, width, constants, out);
    case Operation::pick: return pick(features, step.outputs, constants, out);
    EACH_VECTOR(sum, out[0][v] = sum_of(width, [&](int j) { return in[j][v]; }));
    EACH_VECTOR(largest, out[0][v] = largest(in, width, v));
    EACH_VECTOR(softmax, softmax(in, width, v, out));
    EACH_VECTOR(log_softmax, log_softmax(in, width, v, out));
    EACH_VECTOR(normalise, normalise(in, width, Real(step.a), v, out));
    default: with_combination(step.operation, [&](auto each) { combine(step, features, each); });
  }
#undef EACH_VECTOR
}

}  // namespace
