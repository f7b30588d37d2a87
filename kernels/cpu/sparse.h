// A dense step a row at a time, with outputs in the lanes: for rows that are mostly zeros, or few.
//
// A tile can skip only what is zero in all its rows, and this skips every zero. Each sum still
// runs in input order, so the bits are those of dense.h. The constants are laid out as there,
// but each block is padded with zeros to whole vectors.
#pragma once

#include "activations.h"
#include "inputs.h"
#include "operands.h"
#include "program.h"

namespace {

using mpiinfer::MARK_BITS;

typedef uint64_t Marks[TILE_ROWS];  // for each row, which of 64 inputs are not zero

constexpr int64_t CACHE_BYTES = 24 * 1024;  // of the first cache; the rows and sums need the rest

struct SparseRows {
  const Real* const* rows;
  const Marks* marks;
  int count, width;
  int64_t values, live;  // those that are not zero; the inputs that have any
};

INLINE int words_for(int width) { return (width + MARK_BITS - 1) / MARK_BITS; }
INLINE int vectors_for(int values) { return (values + LANES - 1) / LANES; }

// NaN is not zero, so it is multiplied and reaches the outputs.
INLINE uint64_t mark(const Real* values, int count) {
  uint64_t bits = 0;
  int k = 0;
  for (; k + LANES <= count; k += LANES) bits |= nonzero_operands(values + k) << k;
  // This reaches back rather than overrun: only rows of at least LANES values come here.
  if (k < count) bits |= nonzero_operands(values + count - LANES) >> (k + LANES - count) << k;
  return bits;
}

SparseRows mark_rows(const Real* const* rows, int count, int width, Marks* marks) {
  const int whole = width / MARK_BITS, rest = width % MARK_BITS;
  for (int row = 0; row < count; ++row) {
    const Real* values = rows[row];
    for (int word = 0; word < whole; ++word, values += MARK_BITS)
      marks[word][row] = mark(values, MARK_BITS);
    marks[whole][row] = width < LANES ? (uint64_t(1) << width) - 1 : mark(values, rest);
  }
  SparseRows marked = {rows, marks, count, width, 0, 0};
  for (int word = 0; word <= whole; ++word) {
    uint64_t any = 0;
    for (int row = 0; row < count; ++row) {
      marked.values += __builtin_popcountll(marks[word][row]);
      any |= marks[word][row];
    }
    marked.live += __builtin_popcountll(any);
  }
  return marked;
}

// Costs are in vector multiply-adds a tile, fitted to timings with AVX2 and AVX-512.
bool is_cheaper_by_row(const SparseRows& in, int outputs) {
  constexpr int LATENCY = 256 / VECTOR_BYTES, TRANSPOSE = 8 * VECTORS;
  const int64_t vectors = vectors_for(outputs);
  const int64_t a_value = vectors < LATENCY ? LATENCY : vectors + 1;
  const int64_t a_word = 2 * vectors + 3 * LATENCY;
  const int64_t by_row =
      in.values * a_value * 4 / 3 + in.count * words_for(in.width) * a_word + outputs * TRANSPOSE;
  return by_row < in.live * outputs * VECTORS + in.width * TRANSPOSE;
}

// `size` vectors of outputs. BLOCK counts down to that size.
template <int BLOCK>
INLINE void sparse_block(int size, const Floats* packed, const SparseRows& in, bool apply_relu,
                         Floats* out, int stride, Prefetcher& prefetcher) {
  if constexpr (BLOCK > 1)
    if (size < BLOCK)
      return sparse_block<BLOCK - 1>(size, packed, in, apply_relu, out, stride, prefetcher);
  // All rows go through as many inputs as have their weights in the first cache together.
  const int count = in.count, words = words_for(in.width);
  const int passes = 1 + in.live * BLOCK * int64_t(sizeof(Floats)) / CACHE_BYTES;
  const int words_a_pass = (words + passes - 1) / passes;
  for (int first = 0; first < words; first += words_a_pass) {
    const int stop = first + words_a_pass < words ? first + words_a_pass : words;
    for (int row = 0; row < count; ++row) {
      if (row % 8 == 0) prefetcher.advance();
      Floats sums[BLOCK], *kept = out + row * stride;
      UNROLL for (int j = 0; j < BLOCK; ++j) sums[j] = (first ? kept : packed)[j];
      for (size_t word = first; word < size_t(stop); ++word) {
        const Real* values = in.rows[row] + word * MARK_BITS;
        const Floats* weights = packed + (word * MARK_BITS + 1) * BLOCK;
        for (uint64_t bits = in.marks[word][row]; bits; bits &= bits - 1) {
          const size_t k = __builtin_ctzll(bits);
          const Floats x = splat_operand(values + k), *line = weights + k * BLOCK;
          UNROLL for (int j = 0; j < BLOCK; ++j) sums[j] = add_product(x, line[j], sums[j]);
        }
      }
      if (apply_relu && stop == words)
        UNROLL for (int j = 0; j < BLOCK; ++j) sums[j] = relu(sums[j]);
      UNROLL for (int j = 0; j < BLOCK; ++j) kept[j] = sums[j];
    }
  }
}

// The outputs go to `room`, and `rows` then points to them. Of the functions it applies only ReLU.
__attribute__((noinline)) void run_sparse(const mpiinfer::PackedStep& step, const SparseRows& in,
                                          Real* room, const Real** rows, Prefetcher& prefetcher) {
  const Floats* packed = static_cast<const Floats*>(step.packed_by_row);
  Floats* out = reinterpret_cast<Floats*>(room);
  const int vectors = vectors_for(step.outputs);
  const bool apply_relu = step.function == Function::relu;
  for (const mpiinfer::Blocks& blocks : mpiinfer::split_outputs(vectors, MAX_ROW_BLOCK).runs) {
    for (int block = 0; block < blocks.count; ++block) {
      sparse_block<MAX_ROW_BLOCK>(blocks.size, packed, in, apply_relu, out, vectors, prefetcher);
      out += blocks.size, packed += size_t(in.width + 1) * blocks.size;
    }
  }
  for (int row = 0; row < in.count; ++row) rows[row] = room + row * vectors * LANES;
}

}  // namespace
