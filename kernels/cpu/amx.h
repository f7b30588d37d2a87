// The dense step on AMX: 32 outputs of the tile's 32 rows at a time.
//
// Registers 4 and 5 take weights as [output][pair], and 6 and 7 take operands as [pair][row].
// The sums in 0 to 3 are then [output][row], the tile's own layout. A step's constants are its
// biases, and then its weights as [block of 32 outputs][group of 16 pairs][output][pair].
#pragma once

#include "activations.h"
#include "inputs.h"
#include "operands.h"
#include "program.h"

#if defined(VARIANT_amx)

namespace {

using mpiinfer::AMX_BLOCK;
using mpiinfer::AMX_SIDE;

static_assert(LANES == AMX_SIDE && VECTORS == 2);

typedef int16_t Halves __attribute__((vector_size(4 * LANES), may_alias));

// GCC's tile intrinsics do not tell the compiler what memory they read or write.
INLINE void memory_barrier() { asm volatile("" ::: "memory"); }

// Each thread has its own configuration, and another library may change it between our calls.
struct TileRegisters {
  TileRegisters() {
    struct Configuration {
      uint8_t palette, reserved[15];
      uint16_t line_bytes[16];
      uint8_t lines[16];
    };
    alignas(64) static const Configuration all_whole = {
        1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    _tile_loadconfig(&all_whole);
  }

  ~TileRegisters() { _tile_release(); }
};

// As relu(), on 32 values at once.
INLINE Floats relu_of_pairs(Floats pairs) {
  constexpr int16_t MINUS_INFINITY = -0x80;
  const Halves halves = (Halves)pairs;
  return (Floats)(halves >= MINUS_INFINITY ? halves : Halves{});
}

// Makes the next step's operands. A sum past the last output is 0 in any valid row.
INLINE void finish_as_pairs(const Feature* sums, const float* biases, int count, bool apply_relu,
                            Feature* pairs) {
  for (int j = 0; j < count; j += 2) {
    UNROLL for (int v = 0; v < VECTORS; ++v) {
      const Floats pair = round_pairs(sums[j][v] + biases[j], sums[j + 1][v] + biases[j + 1]);
      pairs[j / 2][v] = apply_relu ? relu_of_pairs(pair) : pair;
    }
  }
}

INLINE void finish_as_floats(const Feature* sums, const float* biases, int count, bool apply_relu,
                             Feature* out) {
  for (int j = 0; j < count; ++j) {
    UNROLL for (int v = 0; v < VECTORS; ++v) {
      const Floats sum = sums[j][v] + biases[j];
      out[j][v] = apply_relu ? relu(sum) : sum;
    }
  }
}

template <bool BOTH_HALVES>
INLINE void multiply_block(const float* weights, const Feature* pairs, int count,
                           Prefetcher& prefetcher) {
  constexpr int HALF = AMX_SIDE * AMX_SIDE;
  _tile_zero(0);
  _tile_zero(1);
  if constexpr (BOTH_HALVES) {
    _tile_zero(2);
    _tile_zero(3);
  }
  for (const Feature* end = pairs + count; pairs < end; pairs += AMX_SIDE, weights += 2 * HALF) {
    prefetcher.advance();
    // Streaming keeps the weights, which are read once a tile, from evicting the operands.
    _tile_stream_loadd(4, weights, sizeof(Floats));
    _tile_loadd(6, &pairs[0][0], sizeof(Feature));
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, &pairs[0][1], sizeof(Feature));
    _tile_dpbf16ps(1, 4, 7);
    if constexpr (BOTH_HALVES) {
      _tile_stream_loadd(5, weights + HALF, sizeof(Floats));
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
  }
}

INLINE void store_sums(Feature* sums, bool both_halves) {
  memory_barrier();
  _tile_stored(0, &sums[0][0], sizeof(Feature));
  _tile_stored(1, &sums[0][1], sizeof(Feature));
  if (both_halves) {
    _tile_stored(2, &sums[AMX_SIDE][0], sizeof(Feature));
    _tile_stored(3, &sums[AMX_SIDE][1], sizeof(Feature));
  }
  memory_barrier();
}

// The outputs go to `next_pairs`, or to `features` if that is null.
__attribute__((noinline)) void run_amx(const mpiinfer::PackedStep& step, Feature* pairs,
                                       Feature* features, Feature* next_pairs,
                                       Prefetcher& prefetcher) {
  const int count = mpiinfer::round_up(operands_for(step.inputs), AMX_SIDE), outputs = step.outputs;
  // The padding's weights are 0, but 0 times a NaN that an earlier row left would be NaN.
  for (int k = operands_for(step.inputs); k < count; ++k) pairs[k][0] = pairs[k][1] = Floats{};
  memory_barrier();

  const float* biases = static_cast<const float*>(step.packed);
  const float* weights = biases + mpiinfer::round_up(outputs, AMX_BLOCK);
  const bool apply_relu = step.function == Function::relu;
  Feature *const out = features + step.target, sums[AMX_BLOCK];
  auto finish = [&](int first, int size) __attribute__((always_inline)) {
    if (next_pairs)
      finish_as_pairs(sums, biases + first, size, apply_relu, next_pairs + first / 2);
    else
      finish_as_floats(sums, biases + first, size, apply_relu, out + first);
  };
  int first = 0;
  for (; first < outputs; first += AMX_BLOCK, weights += size_t(count) * AMX_BLOCK) {
    const bool both_halves = outputs - first > AMX_SIDE;
    if (both_halves)
      multiply_block<true>(weights, pairs, count, prefetcher);
    else
      multiply_block<false>(weights, pairs, count, prefetcher);
    if (first) finish(first - AMX_BLOCK, AMX_BLOCK);  // the vector units work while AMX does
    store_sums(sums, both_halves);
  }
  finish(first - AMX_BLOCK, outputs - (first - AMX_BLOCK));
  if (step.function > Function::relu) activate(step, out, out);
}

}  // namespace

#endif
