// The plain data that passes between the runner and each instruction set's tile kernel.
#pragma once

#include <cstdint>

#include "../checksum.h"
#include "../steps.h"
#include "matrix.h"

namespace mpiinfer {

// A step with its constants in the order that one variant reads them, 64-byte aligned.
struct PackedStep : Step {
  const void* packed;
  const void* packed_by_row;  // null unless it is dense, and may run a row at a time
  // A dense step that alone reads the buffer just before it, so the tile need not hold that.
  bool is_only_reader;
};

struct Program {
  int inputs;  // at offset 0
  const PackedStep* steps;
  int step_count;  // the last one's target holds the result
  int features;    // in the tile
  bool can_run_by_row;            // whether every dense step can
  const PackedStep* derivatives;  // the first step after a Jacobian's scores, or null
};

constexpr int MARK_BITS = 64;

// Inference i reads row (first + i) % rows.rows and, unless there are no values, writes result i.
struct Work {
  Matrix rows;
  int64_t first, count;
  bool want_scores, want_checksum;
  Matrix results;  // float or double scores, or int32 labels
  Jacobians jacobian = {};  // where the outputs after the results' columns go, if there are any
};

struct Scratch {
  void* features;   // [feature][row of the tile], 64-byte aligned
  void* rooms[2];   // likewise aligned; each holds any buffer, padded to whole AMX blocks
  uint32_t* live;   // room for one entry for each input of the widest step
  uint64_t* marks;  // a bit for each such input of each row of the tile, and a word to spare
};

struct Tally {
  Checksum checksum;
  int64_t skipped;  // multiplications by zero that were left out
};

// How a variant multiplies. In bf16 a word holds a pair of neighbouring inputs, or of weights.
enum class Products { fp64, fp32, bf16, amx };

constexpr int AMX_SIDE = 16;             // a tile register has as many lines, of as many words
constexpr int AMX_BLOCK = 2 * AMX_SIDE;  // outputs, or inputs, at once

struct Variant {
  const char* name;  // of its instruction set
  Products products;
  int tile_rows;
  int max_block;             // outputs that fit in registers at once
  int lanes, max_row_block;  // for a row at a time: outputs a vector, and vectors at once
  Tally (*run)(const Program&, const Work&, const Scratch&);
};

static inline bool is_in_bf16(const Variant& variant) { return variant.products >= Products::bf16; }

// Of its tile, its constants and its scores.
static inline ValueType real_type(const Variant& variant) {
  return variant.products == Products::fp64 ? ValueType::float64 : ValueType::float32;
}

static inline int round_up(int count, int unit) { return (count + unit - 1) / unit * unit; }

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

extern const Variant amx, avx512bf16, avx512, avx2, neon, baseline;
extern const Variant avx512_fp64, avx2_fp64, neon_fp64, baseline_fp64;

}  // namespace mpiinfer
