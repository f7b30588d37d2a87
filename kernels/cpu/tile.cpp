// The fused kernel, compiled once for each instruction set.
//
// Rows sit in the vector lanes: a tile is transposed once to [feature][row] and stays in cache
// through every step. Lanes never mix, and each sum runs in input order, so a row's result does
// not depend on its neighbours.
#include "dense.h"
#include "inputs.h"
#include "program.h"
#include "row_steps.h"
#include "simd.h"
#include "sparse.h"

namespace {

using namespace mpiinfer;

constexpr int TILES_A_LOOK = 8;  // after these, every dense step looks for zeros again

struct Winner {
  Feature value;
  Ints label[VECTORS];  // -1 where any value is NaN or infinite
};

Winner find_winner(const Feature* values, int width) {
  Winner winner;
  Feature bad;
  UNROLL for (int v = 0; v < VECTORS; ++v) {
    winner.value[v] = values[0][v];
    winner.label[v] = Ints{};
    bad[v] = values[0][v] * 0.0f;
  }
  for (int j = 1; j < width; ++j) {
    UNROLL for (int v = 0; v < VECTORS; ++v) {
      const Floats value = values[j][v];
      winner.label[v] = value > winner.value[v] ? Ints{} + j : winner.label[v];
      winner.value[v] = value > winner.value[v] ? value : winner.value[v];
      bad[v] = multiply_add(value, Floats{}, bad[v]);
    }
  }
  UNROLL for (int v = 0; v < VECTORS; ++v) winner.label[v] |= bad[v] != 0.0f;
  return winner;
}

// Adding 0 turns -0 into 0, the one difference that skipped terms can make.
void settle_scores(Feature* scores, int width, const Winner& winner) {
  for (int j = 0; j < width; ++j) {
    UNROLL for (int v = 0; v < VECTORS; ++v)
      scores[j][v] = winner.label[v] < 0 ? splat(__builtin_nanf("")) : scores[j][v] + 0.0f;
  }
}

// Writes `count` results of `width` words each, if `results` is not null, and sums their terms.
Checksum emit(const void* tile, int width, const int64_t* row_numbers, int count, char* results) {
  typedef uint32_t Word __attribute__((may_alias));
  const Word* words = static_cast<const Word*>(tile);
  Checksum checksum = 0;
  for (int row = 0; row < count; ++row) {
    Checksum digest = 0;
    for (int j = 0; j < width; ++j) {
      const Word word = words[j * TILE_ROWS + row];
      digest = digest_word(digest, word);
      if (results) reinterpret_cast<Word*>(results)[row * width + j] = word;
    }
    checksum += checksum_term(row_numbers[row], digest);
  }
  return checksum;
}

// Runs the first step too where a row at a time is cheaper, and then returns the zeros skipped.
int64_t load_tile(const Program& program, const Rows& rows, const int64_t* row_numbers,
                  const Scratch& scratch, bool may_be_sparse, Prefetcher& prefetcher) {
  Feature* features = reinterpret_cast<Feature*>(scratch.features);
  if (rows.is_by_column) {
    load_columns(rows, row_numbers, program.inputs, features);
    return 0;
  }
  const float* floats[TILE_ROWS];
  find_rows(rows, row_numbers, program.inputs, scratch.widened, floats);
  if (may_be_sparse && program.sparse_constants) {
    const SparseRows marked = mark_rows(floats, program.inputs, (Marks*)scratch.marks);
    const int64_t zeros = int64_t(TILE_ROWS) * program.inputs - marked.values;
    if (zeros && is_cheaper_by_row(marked, program.steps->outputs)) {
      run_sparse(*program.steps, program.sparse_constants, marked, features, prefetcher);
      return zeros;
    }
  }
  transpose_in(floats, program.inputs, features);
  return 0;
}

Tally run(const Program& program, const Work& work, const Scratch& scratch) {
  Feature* features = reinterpret_cast<Feature*>(scratch.features);
  const Step* last = program.steps + program.step_count - 1;
  Feature* output = features + last->target;
  const int result_words = work.want_scores ? last->outputs : 1;

  Tally tally = {};
  int64_t next_row = work.first;
  uint64_t worth_listing = 0;  // a bit for each step; one that finds no zeros stops looking
  bool is_sparse = false;
  for (int64_t done = 0; done < work.count; done += TILE_ROWS) {
    const int count = work.count - done < TILE_ROWS ? int(work.count - done) : TILE_ROWS;
    int64_t row_numbers[TILE_ROWS];
    for (int row = 0; row < count; ++row) {
      row_numbers[row] = next_row;
      if (++next_row == work.rows.count) next_row = 0;
    }
    for (int row = count; row < TILE_ROWS; ++row) row_numbers[row] = row_numbers[0];
    if (done % (TILES_A_LOOK * TILE_ROWS) == 0) worth_listing = ~uint64_t(0), is_sparse = true;
    Prefetcher prefetcher(work.rows, next_row, program.inputs);
    int64_t skipped = load_tile(program, work.rows, row_numbers, scratch, is_sparse, prefetcher);
    is_sparse = skipped > 0;
    skipped *= program.steps->outputs;

    for (const Step* step = program.steps + is_sparse; step <= last; ++step) {
      const float* constants = program.constants + step->constants;
      if (step->operation == Operation::dense) {
        const uint64_t bit = uint64_t(1) << (step - program.steps) % 64;
        uint32_t* live = worth_listing & bit ? scratch.live : nullptr;
        const Zeros zeros = run_dense(*step, constants, features, live, prefetcher);
        if (!zeros.found) worth_listing &= ~bit;
        skipped += int64_t(zeros.skipped) * step->outputs * TILE_ROWS;
      } else {
        run_row_step(*step, constants, features);
      }
    }

    const Winner winner = find_winner(output, last->outputs);
    if (work.want_scores) settle_scores(output, last->outputs, winner);
    char* results = work.results ? (char*)work.results + done * result_words * 4 : nullptr;
    const void* tile = work.want_scores ? (const void*)output : winner.label;
    tally.checksum += emit(tile, result_words, row_numbers, count, results);
    tally.skipped += skipped * count / TILE_ROWS;
  }
  return tally;
}

}  // namespace

#define QUOTE(name) #name
#define NAME_OF(variant) QUOTE(variant)
const mpiinfer::Variant mpiinfer::VARIANT = {
    NAME_OF(VARIANT), TILE_ROWS, MAX_BLOCK, LANES, MAX_ROW_BLOCK, run};
