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

Packed allocate(size_t bytes) { return Packed(::operator new(bytes, ALIGNMENT)); }

template <class Real>
Packed converted(const Constants& constants) {
  const size_t bytes = constants.count * sizeof(Real) + CACHE_LINE;  // a vector may overrun them
  Packed packed = allocate(bytes);
  std::memset(packed.get(), 0, bytes);
  for (size_t k = 0; k < constants.count; ++k) static_cast<Real*>(packed.get())[k] = constants[k];
  return packed;
}

}  // namespace

void AlignedDelete::operator()(void* memory) const { ::operator delete(memory, ALIGNMENT); }

Packed pack_in_order(const Constants& constants, const Variant& variant) {
  return variant.products == Products::fp64 ? converted<double>(constants)
                                            : converted<float>(constants);
}

Layer::Layer(const Step& step, const Constants& constants, const Variant& variant)
    : variant_(variant),
      constants_(constants),
      inputs_(step.inputs),
      outputs_(step.outputs),
      operands_(is_in_bf16(variant) ? (step.inputs + 1) / 2 : step.inputs) {}

Packed Layer::by_tile() const {
  return variant_.products == Products::amx ? for_amx() : in_blocks(1, variant_.max_block);
}

Packed Layer::by_row() const { return in_blocks(variant_.lanes, variant_.max_row_block); }

// A block has up to `max_block` units of outputs.
template <class Real>
Packed Layer::in_blocks(int unit, int max_block) const {
  const int padded = round_up(outputs_, unit);
  Packed packed = allocate(size_t(operands_ + 1) * padded * sizeof(Real));
  Real* next = static_cast<Real*>(packed.get());
  int first = 0;
  for (const Blocks& blocks : split_outputs(padded / unit, max_block).runs) {
    for (int block = 0; block < blocks.count; ++block, first += blocks.size * unit) {
      const int stop = first + blocks.size * unit;
      for (int j = first; j < stop; ++j) *next++ = Real(bias(j));
      for (int k = 0; k < operands_; ++k)
        for (int j = first; j < stop; ++j)
          *next++ = is_in_bf16(variant_) ? weight_pair(j, k) : Real(weight(j, k));
    }
  }
  return packed;
}

Packed Layer::in_blocks(int unit, int max_block) const {
  return variant_.products == Products::fp64 ? in_blocks<double>(unit, max_block)
                                             : in_blocks<float>(unit, max_block);
}

Packed Layer::for_amx() const {
  const int padded = round_up(outputs_, AMX_BLOCK), pairs = round_up(operands_, AMX_SIDE);
  Packed packed = allocate(size_t(pairs + 1) * padded * sizeof(float));
  float* next = static_cast<float*>(packed.get());
  for (int j = 0; j < padded; ++j) *next++ = float(bias(j));
  for (int first = 0; first < padded; first += AMX_BLOCK)
    for (int start = 0; start < pairs; start += AMX_SIDE)
      for (int j = first; j < first + AMX_BLOCK; ++j)
        for (int k = start; k < start + AMX_SIDE; ++k) *next++ = weight_pair(j, k);
  return packed;
}

double Layer::bias(int output) const {
  const double value = output < outputs_ ? constants_[output] : 0;
  // A bf16 product flushes a subnormal sum, and one that is skipped must leave the same bits.
  return is_in_bf16(variant_) && std::fabs(value) < FLT_MIN ? 0 : value;
}

double Layer::weight(int output, int input) const {
  if (output >= outputs_ || input >= inputs_) return 0;
  return constants_[outputs_ + size_t(output) * inputs_ + input];
}

float Layer::weight_pair(int output, int index) const {
  const uint32_t bits = bfloat16_bits(float(weight(output, 2 * index))) |
                        bfloat16_bits(float(weight(output, 2 * index + 1))) << 16;
  float pair;
  std::memcpy(&pair, &bits, sizeof pair);
  return pair;
}

}  // namespace mpiinfer
