// A tile's rows, in any type and order that the kernel takes, become Reals as [feature][row].
#pragma once

#include "program.h"
#include "simd.h"

namespace {

using mpiinfer::Matrix;
using mpiinfer::ValueType;

constexpr ValueType REAL_TYPE = BY_TYPE(ValueType::float32, ValueType::float64);

struct Half {
  uint16_t bits;
};

template <class Value>
INLINE Real to_real(Value value) {
  return Real(value);
}

// With masks and no branch, so that loops over it become vector code on any instruction set.
INLINE Real to_real(Half half) {
  const int32_t size = half.bits & 0x7FFF;
  const int32_t is_subnormal = -(size < 0x400), is_special = -(size >= 0x7C00);
  const int32_t normal = ((size << 13) + (112 << 23)) | (is_special & 0x7F800000);
  const int32_t subnormal = same_bits<int32_t>(float(size) * 0x1p-24f);
  const uint32_t sign = uint32_t(half.bits & 0x8000) << 16;
  return same_bits<float>(sign | (is_subnormal & subnormal) | (~is_subnormal & normal));
}

void transpose_in(const Real* const* rows, int width, Feature* features) {
  if (width < GROUP) {
    for (int column = 0; column < width; ++column)
      for (int row = 0; row < TILE_ROWS; ++row)
        features[column][row / LANES][row % LANES] = rows[row][column];
    return;
  }
  for (int v = 0; v < VECTORS; ++v) {
    const Real* lanes[LANES];  // a copy that the stores below cannot alias
    UNROLL for (int lane = 0; lane < LANES; ++lane) lanes[lane] = rows[v * LANES + lane];
    for (int next = 0; next < width; next += GROUP) {
      const int column = next + GROUP <= width ? next : width - GROUP;  // overlap, not overrun
      Floats groups[GROUP];
      UNROLL for (int k = 0; k < GROUP; ++k) groups[k] = load_groups(lanes + k, column);
      transpose_groups(groups);
      UNROLL for (int k = 0; k < GROUP; ++k) features[column + k][v] = groups[k];
    }
  }
}

// A tile's rows that adjoin, and are too narrow for that. With a fixed WIDTH it becomes shuffles.
template <int WIDTH>
void transpose_narrow_in(const Real* __restrict rows, int width, Real* __restrict lanes) {
  if constexpr (WIDTH > 1)
    if (width < WIDTH) return transpose_narrow_in<WIDTH - 1>(rows, width, lanes);
  _Pragma("GCC unroll 1") for (int row = 0; row < TILE_ROWS; ++row) {
    UNROLL for (int k = 0; k < WIDTH; ++k) lanes[k * TILE_ROWS + row] = rows[row * WIDTH + k];
  }
}

INLINE bool are_narrow_and_adjoin(const Matrix& rows, const int64_t* numbers) {
  return rows.columns <= GROUP && rows.type == REAL_TYPE && is_by_row(rows) &&
         rows.row_stride == rows.columns && numbers[TILE_ROWS - 1] == numbers[0] + TILE_ROWS - 1;
}

INLINE void load_narrow(const Matrix& rows, int64_t first, Feature* tile) {
  const Real* values = static_cast<const Real*>(rows.values) + first * rows.columns;
  transpose_narrow_in<GROUP>(values, int(rows.columns), reinterpret_cast<Real*>(tile));
}

// Cheaper than those for a few rows. The other lanes get the first row.
void spread_in(const Real* const* rows, int count, int width, Feature* features) {
  const Real* first = rows[0];
  for (int column = 0; column < width; ++column) {
    const Floats value = splat(first[column]);
    UNROLL for (int v = 0; v < VECTORS; ++v) features[column][v] = value;
  }
  Real* lanes = reinterpret_cast<Real*>(features);
  for (int row = 1; row < count; ++row)
    for (int column = 0; column < width; ++column)
      lanes[column * TILE_ROWS + row] = rows[row][column];
}

INLINE const Real* as_reals(const Real* values, int, Real*) { return values; }

template <class Value>
INLINE const Real* as_reals(const Value* __restrict values, int count, Real* __restrict room) {
  for (int i = 0; i < count; ++i) room[i] = to_real(values[i]);
  return room;
}

template <class Action>
INLINE void with_typed_values(const Matrix& rows, Action action) {
  switch (rows.type) {
    case ValueType::float32: return action(static_cast<const float*>(rows.values));
    case ValueType::float64: return action(static_cast<const double*>(rows.values));
    case ValueType::float16: return action(static_cast<const Half*>(rows.values));
    case ValueType::uint8: return action(static_cast<const uint8_t*>(rows.values));
    case ValueType::int32: return;
  }
}

// Where the values of each of `count` numbered rows are. They go to `room` if they must be moved.
void find_rows(const Matrix& rows, const int64_t* numbers, int count, Real* room,
               const Real** floats) {
  const int width = int(rows.columns);
  with_typed_values(rows, [&](auto* values) {
    for (int row = 0; row < count; ++row, room += width) {
      const auto* own = values + numbers[row] * rows.row_stride;
      if (is_by_row(rows)) {
        floats[row] = as_reals(own, width, room);
      } else {
        for (int k = 0; k < width; ++k) room[k] = to_real(own[k * rows.column_stride]);
        floats[row] = room;
      }
    }
  });
}

template <class Value>
void copy_columns(const Value* values, const Matrix& rows, const int64_t* numbers, Feature* tile) {
  const int64_t width = rows.columns, row_stride = rows.row_stride, stride = rows.column_stride;
  bool is_one_run = row_stride == 1;
  for (int row = 1; row < TILE_ROWS; ++row) is_one_run &= numbers[row] == numbers[0] + row;
  for (int64_t column = 0; column < width; ++column) {
    Real* __restrict lanes = reinterpret_cast<Real*>(tile[column]);
    const Value* own = values + column * stride;
    if (is_one_run) {
      const Value* __restrict run = own + numbers[0];
      for (int row = 0; row < TILE_ROWS; ++row) lanes[row] = to_real(run[row]);
    } else {
      for (int row = 0; row < TILE_ROWS; ++row)
        lanes[row] = to_real(own[numbers[row] * row_stride]);
    }
  }
}

// `numbers` names a row for every lane.
void load_columns(const Matrix& rows, const int64_t* numbers, Feature* tile) {
  with_typed_values(rows, [&](auto* values) { copy_columns(values, rows, numbers, tile); });
}

// Fetches the next tile's rows a little at a time, while this tile's arithmetic hides the wait.
// It may pass the last row, which a prefetch is free to do.
class Prefetcher {
 public:
  Prefetcher() = default;  // fetches nothing

  Prefetcher(const Matrix& rows, int64_t first) {
    const int64_t bytes = mpiinfer::value_bytes(rows.type);
    end_ = next_ = uintptr_t(rows.values) + first * rows.row_stride * bytes;
    if (is_by_row(rows)) {
      const bool has_gaps = rows.row_stride > 2 * rows.columns;
      if (has_gaps) step_ = rows.row_stride * bytes, run_ = rows.columns * bytes;
      end_ += TILE_ROWS * rows.row_stride * bytes;
    } else if (rows.row_stride == 1) {
      step_ = rows.column_stride * bytes, run_ = TILE_ROWS * bytes;
      end_ += rows.columns * step_;
    }
  }

  // After those, the lines that this tile's results will fill, if they adjoin.
  void then(const Matrix& results, int64_t first, int count) {
    if (!results.values || results.row_stride != results.columns) return;
    const int64_t row_bytes = results.columns * mpiinfer::value_bytes(results.type);
    later_ = uintptr_t(results.values) + first * row_bytes, later_end_ = later_ + count * row_bytes;
  }

  INLINE void advance() {
    if (next_ >= end_) {
      for (int line = 0; line < 8 && later_ < later_end_; ++line, later_ += 64) fetch(later_);
      return;
    }
    if (!step_) {
      UNROLL for (size_t line = 0; line < sizeof(Feature) / 8; ++line, next_ += 64) fetch(next_);
      return;
    }
    for (int line = 0; line < 8; ++line, next_ += step_)
      for (uintptr_t place = 0; place < run_; place += 64) fetch(next_ + run_ - 1 - place);
  }

 private:
  static INLINE void fetch(uintptr_t address) { __builtin_prefetch((const void*)address, 0, 2); }

  uintptr_t next_ = 0, end_ = 0, later_ = 0, later_end_ = 0;
  // Where the tile's values lie in separate runs: the bytes from one to the next, and of each.
  uintptr_t step_ = 0, run_ = 0;
};

}  // namespace
