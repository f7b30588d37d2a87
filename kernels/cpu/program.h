// The plain data that passes between the runner and each instruction set's tile kernel.
#pragma once

#include <cstdint>

#include "../checksum.h"
#include "../steps.h"

namespace mpiinfer {

// A dense step's constants are, for each block of outputs, its biases and then its weights
// [input][output].
struct Program {
  int inputs;  // at offset 0
  const Step* steps;
  int step_count;  // the last one's target holds the result
  const float* constants;
  // The first step's again, in blocks of whole vectors, padded with zeros and 64-byte aligned.
  // Null unless that step may run a row at a time.
  const float* sparse_constants;
};

constexpr int MARK_BITS = 64;

enum class ValueType { float32, float64, float16, uint8 };

static inline int value_bytes(ValueType type) {
  constexpr int BYTES[] = {4, 8, 2, 1};
  return BYTES[int(type)];
}

struct Rows {
  const void* values;
  ValueType type;
  bool is_by_column;      // a column's values lie side by side, and not a row's
  int64_t count, stride;  // the stride is in values, from one row to the next or else one column
};

// Inference i reads row (first + i) % rows.count and, unless null, writes result i.
struct Work {
  Rows rows;
  int64_t first, count;
  bool want_scores;
  void* results;  // float scores or int32 labels
};

struct Scratch {
  float* features;  // [feature][row of the tile], 64-byte aligned
  float* widened;   // a tile's rows, on their way from another type
  uint32_t* live;   // room for one entry for each input of the widest step
  uint64_t* marks;  // a bit for each input of each row of the tile, and a word to spare
};

struct Tally {
  Checksum checksum;
  int64_t skipped;  // multiplications by zero that were left out
};

struct Variant {
  const char* name;
  int tile_rows;
  int max_block;             // outputs that fit in registers at once
  int lanes, max_row_block;  // for a row at a time: outputs a vector, and vectors at once
  Tally (*run)(const Program&, const Work&, const Scratch&);
};

struct Blocks {
  int size, count;
};

struct Split {
  Blocks runs[2];
};

// Blocks are of nearly equal size: a short last block could not keep the FMA units busy.
static inline Split split_outputs(int outputs, int max_block) {
  const int blocks = (outputs + max_block - 1) / max_block;
  const int size = outputs / blocks, larger = outputs % blocks;
  return {{{size + 1, larger}, {size, blocks - larger}}};
}

extern const Variant avx512, avx2, neon, baseline;

}  // namespace mpiinfer
