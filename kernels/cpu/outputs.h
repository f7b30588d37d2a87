// A tile's last buffer becomes labels or scores, in the caller's type and order.
#pragma once

#include "program.h"
#include "simd.h"

namespace {

using mpiinfer::Matrix;
using mpiinfer::ValueType;

typedef Ints Labels[VECTORS];

// -1 where any value is NaN or infinite.
void find_labels(const Feature* values, int width, Labels& labels) {
  Feature best, bad;
  Labels found = {};
  UNROLL for (int v = 0; v < VECTORS; ++v) best[v] = values[0][v], bad[v] = best[v] * 0.0f;
  for (int j = 1; j < width; ++j) {
    UNROLL for (int v = 0; v < VECTORS; ++v) {
      const Floats value = values[j][v];
      found[v] = value > best[v] ? Ints{} + j : found[v];
      best[v] = value > best[v] ? value : best[v];
      bad[v] = multiply_add(value, Floats{}, bad[v]);
    }
  }
  UNROLL for (int v = 0; v < VECTORS; ++v) labels[v] = found[v] | (bad[v] != 0.0f);
}

// A row with any NaN or infinity becomes all NaN. Adding 0 turns -0 into 0, the one difference
// that skipped terms can make.
void settle_scores(Feature* scores, int width, int vectors) {
  constexpr int32_t EXPONENT = 0x7F800000;
  for (int v = 0; v < vectors; ++v) {
    Ints is_bad = {};
    for (int j = 0; j < width; ++j) {
      is_bad |= ((Ints)scores[j][v] & EXPONENT) == EXPONENT;
      scores[j][v] += 0.0f;
    }
    if (!any_bit(is_bad)) continue;
    for (int j = 0; j < width; ++j)
      scores[j][v] = is_bad ? splat(__builtin_nanf("")) : scores[j][v];
  }
}

// `tile` has `width` words for each row, as [word][row].
Checksum checksum_of(const void* tile, int width, const int64_t* row_numbers, int count) {
  typedef uint32_t Word __attribute__((may_alias));
  const Word* words = static_cast<const Word*>(tile);
  Checksum checksum = 0;
  for (int row = 0; row < count; ++row) {
    Checksum digest = 0;
    for (int j = 0; j < width; ++j) digest = digest_word(digest, words[j * TILE_ROWS + row]);
    checksum += checksum_term(row_numbers[row], digest);
  }
  return checksum;
}

template <class Value>
INLINE void store_quad(const Floats& quads, int index, Value* out) {
  typedef float Quad __attribute__((vector_size(16), may_alias));
  typedef Value Converted __attribute__((vector_size(4 * sizeof(Value))));
  const Converted quad = __builtin_convertvector(((const Quad*)&quads)[index], Converted);
  std::memcpy(out, &quad, sizeof quad);
}

// Vector `v` of at least four features becomes LANES rows.
template <class Value>
INLINE void transpose_out(const Feature* features, int width, int v, Value* out, int64_t stride) {
  for (int next = 0; next < width; next += 4) {
    const int column = next + 4 <= width ? next : width - 4;  // overlap rather than overrun
    const Feature* in = features + column;
    Floats quads[4] = {in[0][v], in[1][v], in[2][v], in[3][v]};
    transpose_quads(quads);
    UNROLL for (int row = 0; row < LANES; ++row)
      store_quad(quads[row % 4], row / 4, out + row * stride + column);
  }
}

template <class Value>
void store_scores_as(const Feature* scores, const Matrix& results, int64_t first, int count) {
  const int64_t row_stride = results.row_stride, column_stride = results.column_stride;
  const int width = int(results.columns);
  Value* out = static_cast<Value*>(results.values) + first * row_stride;
  const float* lanes = reinterpret_cast<const float*>(scores);
  int row = 0;
  if (row_stride == 1 && count == TILE_ROWS) {
    for (int j = 0; j < width; ++j, lanes += TILE_ROWS) {
      Value* __restrict column = out + j * column_stride;
      for (int lane = 0; lane < TILE_ROWS; ++lane) column[lane] = lanes[lane];
    }
    return;
  }
  if (column_stride == 1 && width >= 4)
    for (; row + LANES <= count; row += LANES)
      transpose_out(scores, width, row / LANES, out + row * row_stride, row_stride);
  for (; row < count; ++row)
    for (int j = 0; j < width; ++j)
      out[row * row_stride + j * column_stride] = lanes[j * TILE_ROWS + row];
}

void store_scores(const Feature* scores, const Matrix& results, int64_t first, int count) {
  if (results.type == ValueType::float64)
    store_scores_as<double>(scores, results, first, count);
  else
    store_scores_as<float>(scores, results, first, count);
}

void store_labels(const Labels& labels, const Matrix& results, int64_t first, int count) {
  for (int row = 0; row < count; ++row)
    static_cast<int32_t*>(results.values)[(first + row) * results.row_stride] =
        labels[row / LANES][row % LANES];
}

}  // namespace
