// A tile's last buffer becomes labels or scores, in the caller's type and order.
#pragma once

#include "activations.h"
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
  Ints is_bad[VECTORS] = {};
  for (int j = 0; j < width; ++j) {
    UNROLL for (int v = 0; v < VECTORS; ++v) {
      is_bad[v] |= ((Ints)scores[j][v] & EXPONENT_BITS) == EXPONENT_BITS;
      scores[j][v] += 0.0f;
    }
  }
  for (int v = 0; v < vectors; ++v)
    for (int j = 0; j < width && any_bit(is_bad[v]); ++j)
      scores[j][v] = is_bad[v] ? splat(NOT_A_NUMBER) : scores[j][v];
}

// `tile` has `width` values for each row, as [value][row]. Of each, the low BYTES are stored.
template <int BYTES>
Checksum checksum_of(const void* tile, int width, const int64_t* row_numbers, int count) {
  typedef Word AnyWord __attribute__((may_alias));
  const AnyWord* words = static_cast<const AnyWord*>(tile);
  Checksum checksum = 0;
  for (int row = 0; row < count; ++row) {
    Checksum digest = 0;
    for (int j = 0; j < width; ++j) {
      UNROLL for (int shift = 0; shift < 8 * BYTES; shift += 32)
        digest = digest_word(digest, uint32_t(words[j * TILE_ROWS + row] >> shift));
    }
    checksum += checksum_term(row_numbers[row], digest);
  }
  return checksum;
}

template <class Value>
INLINE void store_group(const Floats& groups, int index, Value* out) {
  typedef Real Group __attribute__((vector_size(16), may_alias));
  typedef Value Converted __attribute__((vector_size(GROUP * sizeof(Value))));
  const Converted group = __builtin_convertvector(((const Group*)&groups)[index], Converted);
  std::memcpy(out, &group, sizeof group);
}

// Vector `v` of at least GROUP features becomes LANES rows.
template <class Value>
INLINE void transpose_out(const Feature* features, int width, int v, Value* out, int64_t stride) {
  for (int next = 0; next < width; next += GROUP) {
    const int column = next + GROUP <= width ? next : width - GROUP;  // overlap, not overrun
    Floats groups[GROUP];
    UNROLL for (int k = 0; k < GROUP; ++k) groups[k] = features[column + k][v];
    transpose_groups(groups);
    UNROLL for (int row = 0; row < LANES; ++row)
      store_group(groups[row % GROUP], row / GROUP, out + row * stride + column);
  }
}

template <int WIDTH, class Value>
void transpose_narrow_out(const Real* __restrict lanes, int width, Value* __restrict rows) {
  if constexpr (WIDTH > 1)
    if (width < WIDTH) return transpose_narrow_out<WIDTH - 1>(lanes, width, rows);
  _Pragma("GCC unroll 1") for (int row = 0; row < TILE_ROWS; ++row) {
    UNROLL for (int k = 0; k < WIDTH; ++k) rows[row * WIDTH + k] = lanes[k * TILE_ROWS + row];
  }
}

template <class Value>
void store_scores_as(const Feature* scores, const Matrix& results, int64_t first, int count) {
  const int64_t row_stride = results.row_stride, column_stride = results.column_stride;
  const int width = int(results.columns);
  Value* out = static_cast<Value*>(results.values) + first * row_stride;
  const Real* lanes = reinterpret_cast<const Real*>(scores);
  int row = 0;
  if (row_stride == 1 && count == TILE_ROWS) {
    for (int j = 0; j < width; ++j, lanes += TILE_ROWS) {
      Value* __restrict column = out + j * column_stride;
      for (int lane = 0; lane < TILE_ROWS; ++lane) column[lane] = lanes[lane];
    }
    return;
  }
  if (column_stride == 1 && width <= GROUP && row_stride == width && count == TILE_ROWS)
    return transpose_narrow_out<GROUP>(lanes, width, out);
  if (column_stride == 1 && width >= GROUP)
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

// `values` has `outputs` runs, each with an output's derivatives.
void store_jacobians(const Feature* values, int outputs, const mpiinfer::Jacobians& target,
                     int64_t first, int count, Feature* room) {
  if (target.is_by_input) {
    const int inputs = int(target.count * target.first.columns / outputs);
    for (int j = 0; j < outputs; ++j)
      for (int k = 0; k < inputs; ++k)
        std::memcpy(room[k * outputs + j], values[j * inputs + k], sizeof(Feature));
    values = room;
  }
  for (int64_t part = 0; part < target.count; ++part, values += target.first.columns)
    store_scores(values, moved(target.first, part * target.stride), first, count);
}

void store_labels(const Labels& labels, const Matrix& results, int64_t first, int count) {
  for (int row = 0; row < count; ++row)
    static_cast<int32_t*>(results.values)[(first + row) * results.row_stride] =
        labels[row / LANES][row % LANES];
}

}  // namespace
