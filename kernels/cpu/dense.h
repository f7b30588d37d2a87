// The dense step: a block of outputs at a time, with its sums in registers.
// Its constants are, for each block, the biases and then the weights [operand][output].
// USED is how many of the tile's vectors hold rows: all, or half for a short batch.
#pragma once

#include "activations.h"
#include "inputs.h"
#include "operands.h"
#include "program.h"

namespace {

// Lists the features that are non-zero in any row. Weights are finite, so the rest add nothing.
template <int USED>
int list_live(const Feature* features, int width, uint32_t* live) {
  int count = 0;
  for (int k = 0; k < width; ++k) {
    Ints bits = (Ints)features[k][0];
    UNROLL for (int v = 1; v < USED; ++v) bits |= (Ints)features[k][v];
    live[count] = k;
    count += any_bit(bits);
  }
  return count;
}

struct Inputs {
  const Feature* features;
  int count;
  const uint32_t* live;  // null if all are multiplied
  int live_count;
};

// AVX2 has no register to spare, and GCC would move the sums about until it had to spill some.
#if defined(VARIANT_avx2)
constexpr int INPUT_GROUP = 4;  // inputs in one turn of the unrolled loop
INLINE void accumulate(Floats& sum, Floats a, Floats b) {
  asm(BY_TYPE("vfmadd231ps", "vfmadd231pd") " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
}
#else
constexpr int INPUT_GROUP = 8;
INLINE void accumulate(Floats& sum, Floats a, Floats b) { sum = add_product(a, b, sum); }
#endif

template <int USED, int BLOCK>
INLINE void dense_block(const Real* packed, const Inputs& inputs, bool apply_relu, Feature* out) {
  Floats sums[BLOCK][USED];
  UNROLL for (int j = 0; j < BLOCK; ++j) {
    UNROLL for (int v = 0; v < USED; ++v) sums[j][v] = splat(packed[j]);
  }
  auto add_input = [&](const Feature& feature, const Real* line) __attribute__((always_inline)) {
    Floats x[USED];
    UNROLL for (int v = 0; v < USED; ++v) x[v] = feature[v];
    UNROLL for (int j = 0; j < BLOCK; ++j) {
      const Floats weight = splat_operand(line + j);
      UNROLL for (int v = 0; v < USED; ++v) accumulate(sums[j][v], x[v], weight);
    }
  };
  const Feature* in = inputs.features;
  const Real* weights = packed + BLOCK;
  if (const uint32_t* live = inputs.live) {
    for (const uint32_t* end = live + inputs.live_count; live < end; ++live)
      add_input(in[*live], weights + size_t(*live) * BLOCK);
  } else {
    const Feature* end = in + inputs.count;
    for (; end - in >= INPUT_GROUP; in += INPUT_GROUP, weights += INPUT_GROUP * BLOCK)
      UNROLL for (int k = 0; k < INPUT_GROUP; ++k) add_input(in[k], weights + k * BLOCK);
    for (; in < end; ++in, weights += BLOCK) add_input(*in, weights);
  }
  UNROLL for (int j = 0; j < BLOCK; ++j) {
    UNROLL for (int v = 0; v < VECTORS; ++v)
      out[j][v] = apply_relu ? relu(sums[j][v % USED]) : sums[j][v % USED];
  }
}

// Runs `count` blocks of `size` outputs. BLOCK counts down to that size.
template <int USED, int BLOCK>
INLINE void dense_blocks(int size, int count, const Real* packed, const Inputs& inputs,
                         bool apply_relu, Feature* out, Prefetcher& prefetcher) {
  if constexpr (BLOCK > 1)
    if (size < BLOCK)
      return dense_blocks<USED, BLOCK - 1>(size, count, packed, inputs, apply_relu, out,
                                           prefetcher);
  for (; count > 0; --count, out += BLOCK, packed += size_t(inputs.count + 1) * BLOCK) {
    prefetcher.advance();
    dense_block<USED, BLOCK>(packed, inputs, apply_relu, out);
  }
}

struct Zeros {
  int found, skipped;  // inputs that are zero in every row of the tile
};

// `live` is room for a list of the inputs, or null where zeros are not worth looking for.
template <int USED>
[[gnu::noinline]] Zeros run_dense(const mpiinfer::PackedStep& step, const Feature* operands,
                                  Feature* features, uint32_t* live, Prefetcher& prefetcher) {
  const int count = operands_for(step.inputs);
  Inputs inputs = {operands, count, live, count};
  if (live) inputs.live_count = list_live<USED>(operands, count, live);
  const int zeros = count_zero_inputs(inputs.live_count, step.inputs);
  // With few zeros, following the list costs more than it saves.
  if (zeros <= step.inputs / 16) inputs.live = nullptr;
  const Real* packed = static_cast<const Real*>(step.packed);
  Feature *const first = features + step.target, *out = first;
  const bool apply_relu = step.function == Function::relu;
  for (const mpiinfer::Blocks& blocks : mpiinfer::split_outputs(step.outputs, MAX_BLOCK).runs) {
    if (blocks.count == 0) continue;
    dense_blocks<USED, MAX_BLOCK>(blocks.size, blocks.count, packed, inputs, apply_relu, out,
                                  prefetcher);
    out += blocks.size * blocks.count;
    packed += size_t(count + 1) * blocks.size * blocks.count;
  }
  // The sums leave no registers for the other functions, so those take a pass of their own.
  if (step.function > Function::relu) activate(step, first, first);
  return {zeros, inputs.live ? zeros : 0};
}

}  // namespace
