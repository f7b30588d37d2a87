#include "matrix.h"

#include <cstdlib>
#include <initializer_list>

namespace mpiinfer {
namespace {

struct Span {
  int64_t start, bytes;
};

// The addresses that a matrix touches. An axis that moves by whole periods is left out.
Span span_of(const Matrix& matrix, int64_t period = 0) {
  const int64_t size = value_bytes(matrix.type);
  Span span = {int64_t(intptr_t(matrix.values)), size};
  auto add_axis = [&](int64_t count, int64_t stride) {
    if (period && stride * size % period == 0) return;
    const int64_t reach = (count - 1) * stride * size;
    if (reach < 0) span.start += reach;
    span.bytes += std::abs(reach);
  };
  add_axis(matrix.rows, matrix.row_stride);
  add_axis(matrix.columns, matrix.column_stride);
  return span;
}

// As two sets of fields are, in an array of records that are `period` bytes long.
bool are_interleaved(const Matrix& first, const Matrix& second, int64_t period) {
  const Span a = span_of(first, period), b = span_of(second, period);
  const int64_t gap = ((b.start - a.start) % period + period) % period;
  return a.bytes <= gap && gap + b.bytes <= period;
}

}  // namespace

bool may_overlap(const Matrix& first, const Matrix& second) {
  const Span a = span_of(first), b = span_of(second);
  if (a.start + a.bytes <= b.start || b.start + b.bytes <= a.start) return false;
  for (const Matrix* matrix : {&first, &second}) {
    for (const int64_t stride : {matrix->row_stride, matrix->column_stride}) {
      const int64_t period = std::abs(stride) * value_bytes(matrix->type);
      if (period && are_interleaved(first, second, period)) return false;
    }
  }
  return true;
}

}  // namespace mpiinfer
