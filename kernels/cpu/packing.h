// Puts a step's constants in the type and the order in which a variant of the kernel reads them.
#pragma once

#include <cstddef>
#include <memory>

#include "program.h"

namespace mpiinfer {

constexpr size_t CACHE_LINE = 64;

struct AlignedDelete {
  void operator()(void* memory) const;
};

using Packed = std::unique_ptr<void, AlignedDelete>;

// Floats or doubles, in their owner's memory.
struct Constants {
  const void* values;
  ValueType type;
  size_t count;

  double operator[](size_t index) const {
    if (type == ValueType::float64) return static_cast<const double*>(values)[index];
    return static_cast<const float*>(values)[index];
  }

  Constants part(size_t first, size_t stop) const {
    return {static_cast<const char*>(values) + first * value_bytes(type), type, stop - first};
  }
};

Packed pack_in_order(const Constants& constants, const Variant& variant);

class Layer {
 public:
  // `constants` are the biases, and then the weights [output][input].
  Layer(const Step& step, const Constants& constants, const Variant& variant);

  Packed by_tile() const;  // for dense.h, or amx.h
  Packed by_row() const;   // for sparse.h

 private:
  template <class Real>
  Packed in_blocks(int unit, int max_block) const;
  Packed in_blocks(int unit, int max_block) const;
  Packed for_amx() const;
  // All give 0 past the layer's edges.
  double bias(int output) const;
  double weight(int output, int input) const;
  float weight_pair(int output, int index) const;

  const Variant& variant_;
  Constants constants_;
  int inputs_, outputs_, operands_;
};

}  // namespace mpiinfer
