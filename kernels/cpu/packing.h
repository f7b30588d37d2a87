// Puts a dense step's constants in the order in which a variant of the kernel reads them.
#pragma once

#include <cstddef>
#include <memory>

#include "program.h"

namespace mpiinfer {

constexpr size_t CACHE_LINE = 64;

struct AlignedDelete {
  void operator()(float* floats) const;
};

using AlignedFloats = std::unique_ptr<float[], AlignedDelete>;

AlignedFloats aligned_floats(size_t count);

class Layer {
 public:
  // `constants` are the biases, and then the weights [output][input].
  Layer(const Step& step, const float* constants, const Variant& variant);

  AlignedFloats by_tile() const;  // for dense.h, or amx.h
  AlignedFloats by_row() const;   // for sparse.h

 private:
  AlignedFloats in_blocks(int unit, int max_block) const;
  AlignedFloats for_amx() const;
  // Both give 0 past the layer's edges.
  float bias(int output) const;
  float operand(int output, int index) const;

  const Variant& variant_;
  const float* constants_;
  int inputs_, outputs_, operands_;
};

}  // namespace mpiinfer
