#include "packing.h"

#include <cfloat>
#include <cmath>
#include <cstring>
#include <new>

namespace mpiinfer {
namespace {

constexpr std::align_val_t ALIGNMENT{CACHE_LINE};

// To nearest, with ties to even. Weights are finite.
uint32_t bfloat16_bits(float weight) {
  uint32_t bits;
  std::memcpy(&bits, &weight, sizeof bits);
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

}  // namespace

void AlignedDelete::operator()(float* floats) const { ::operator delete(floats, ALIGNMENT); }

AlignedFloats aligned_floats(size_t count) {
  return AlignedFloats(static_cast<float*>(::operator new(count * sizeof(float), ALIGNMENT)));
}

Layer::Layer(const Step& step, const float* constants, const Variant& variant)
    : variant_(variant),
      constants_(constants),
      inputs_(step.inputs),
      outputs_(step.outputs),
      operands_(variant.products == Products::fp32 ? step.inputs : (step.inputs + 1) / 2) {}

AlignedFloats Layer::by_tile() const {
  return variant_.products == Products::amx ? for_amx() : in_blocks(1, variant_.max_block);
}

AlignedFloats Layer::by_row() const { return in_blocks(variant_.lanes, variant_.max_row_block); }

// A block has up to `max_block` units of outputs.
AlignedFloats Layer::in_blocks(int unit, int max_block) const {
  const int padded = round_up(outputs_, unit);
  AlignedFloats packed = aligned_floats(size_t(operands_ + 1) * padded);
  float* next = packed.get();
  int first = 0;
  for (const Blocks& blocks : split_outputs(padded / unit, max_block).runs) {
    for (int block = 0; block < blocks.count; ++block, first += blocks.size * unit) {
      const int stop = first + blocks.size * unit;
      for (int j = first; j < stop; ++j) *next++ = bias(j);
      for (int k = 0; k < operands_; ++k)
        for (int j = first; j < stop; ++j) *next++ = operand(j, k);
    }
  }
  return packed;
}

AlignedFloats Layer::for_amx() const {
  const int padded = round_up(outputs_, AMX_BLOCK), pairs = round_up(operands_, AMX_SIDE);
  AlignedFloats packed = aligned_floats(size_t(pairs + 1) * padded);
  float* next = packed.get();
  for (int j = 0; j < padded; ++j) *next++ = bias(j);
  for (int first = 0; first < padded; first += AMX_BLOCK)
    for (int start = 0; start < pairs; start += AMX_SIDE)
      for (int j = first; j < first + AMX_BLOCK; ++j)
        for (int k = start; k < start + AMX_SIDE; ++k) *next++ = operand(j, k);
  return packed;
}

float Layer::bias(int output) const {
  const float value = output < outputs_ ? constants_[output] : 0;
  // A bf16 product flushes a subnormal sum, and one that is skipped must leave the same bits.
  return variant_.products != Products::fp32 && std::fabs(value) < FLT_MIN ? 0 : value;
}

float Layer::operand(int output, int index) const {
  if (output >= outputs_ || index >= operands_) return 0;
  const float* weights = constants_ + outputs_ + size_t(output) * inputs_;
  if (variant_.products == Products::fp32) return weights[index];
  const float odd = 2 * index + 1 < inputs_ ? weights[2 * index + 1] : 0;
  const uint32_t bits = bfloat16_bits(weights[2 * index]) | bfloat16_bits(odd) << 16;
  float pair;
  std::memcpy(&pair, &bits, sizeof pair);
  return pair;
}

}  // namespace mpiinfer
