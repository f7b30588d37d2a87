// Rows or results, where and how their owner keeps them.
#pragma once

#include <cstdint>
#include <type_traits>

namespace mpiinfer {

// int32 is for labels alone. mpiinfer.f90 has these numbers too.
enum class ValueType { float32, float64, float16, uint8, int32 };

template <class Value>
constexpr ValueType TYPE_OF = std::is_same_v<Value, float>    ? ValueType::float32
                              : std::is_same_v<Value, double> ? ValueType::float64
                                                              : ValueType::int32;

static inline int value_bytes(ValueType type) {
  constexpr int BYTES[] = {4, 8, 2, 1, 4};
  return BYTES[int(type)];
}

struct Matrix {
  void* values;
  ValueType type;
  int64_t rows, columns;
  int64_t row_stride, column_stride;  // in values, and of either sign
};

static inline Matrix moved(Matrix matrix, int64_t values) {
  matrix.values = static_cast<char*>(matrix.values) + values * value_bytes(matrix.type);
  return matrix;
}

// Jacobians, as `count` matrices that lie `stride` values apart.
struct Jacobians {
  Matrix first;
  int64_t count, stride;
  bool is_by_input;  // whether a row's values are taken input by input, or else output by output
};

// Whether each row's values lie side by side.
static inline bool is_by_row(const Matrix& matrix) {
  return matrix.column_stride == 1 || matrix.columns == 1;
}

// False only if they certainly share no byte. Neither may be empty.
bool may_overlap(const Matrix& first, const Matrix& second);

}  // namespace mpiinfer
