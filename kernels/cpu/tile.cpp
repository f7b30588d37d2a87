// The fused kernel, compiled once for each instruction set and type.
//
// Rows sit in the vector lanes: a tile is transposed once to [feature][row] and stays in cache
// through every step. Lanes never mix, and each sum runs in input order, so a row's result does
// not depend on its neighbours.
#include "amx.h"
#include "dense.h"
#include "few_rows.h"
#include "float_mode.h"
#include "inputs.h"
#include "operands.h"
#include "outputs.h"
#include "program.h"
#include "row_steps.h"
#include "simd.h"
#include "sparse.h"

namespace {

using namespace mpiinfer;

constexpr int TILES_A_LOOK = 8;  // after these, every dense step looks for zeros again
constexpr int MIN_SPARSE_INPUTS = 32;  // fewer gain nothing from skipping row by row

// Takes one tile after another through the steps.
class TileRunner {
 public:
  TileRunner(const Program& program, const Scratch& scratch)
      : program_(program),
        end_(program.steps + program.step_count),
        scratch_(scratch),
        features_(reinterpret_cast<Feature*>(scratch.features)),
        rooms_{static_cast<Real*>(scratch.rooms[0]), static_cast<Real*>(scratch.rooms[1])} {}

  // A step that finds too few zeros stops looking for them, until this is called.
  void look_for_zeros() { worth_listing_ = ~uint64_t(0), sparse_end_ = end_; }

  // Returns how many multiplications by zero it left out. Every lane has a row's number.
  int64_t run(const Matrix& rows, const int64_t* row_numbers, int count, Prefetcher& prefetcher) {
    step_ = program_.steps, count_ = count, operands_ = nullptr, skipped_ = 0;
    if (count <= FEW_ROWS && program_.can_run_by_row)
      return FewRows(program_, scratch_, count).run(rows, row_numbers);
    if (are_narrow_and_adjoin(rows, row_numbers))
      load_narrow(rows, row_numbers[0], features_);
    else if (is_by_row(rows))
      begin_by_row(rows, row_numbers, prefetcher);
    else
      load_columns(rows, row_numbers, features_);
    for (; step_ < end_; ++step_) {
      if (step_ == program_.derivatives) flush_subnormals(true);
      run_on_tile(prefetcher);
    }
    return skipped_;
  }

 private:
  // Runs the first steps for as long as a row at a time is cheaper, and then fills the tile.
  void begin_by_row(const Matrix& given, const int64_t* row_numbers, Prefetcher& prefetcher) {
    const Real* rows[TILE_ROWS];
    auto fill = [&](int width, Feature* tile) {
      for (int row = count_; row < TILE_ROWS; ++row) rows[row] = rows[0];
      transpose_in(rows, width, tile);
    };
    find_rows(given, row_numbers, count_, rooms_.take(), rows);
    Step made = {};  // the step whose outputs `rows` points to
    made.outputs = program_.inputs;
    while (step_ < end_ && step_->is_only_reader && made.function <= Function::relu) {
      rows_to_operands(rows, count_, step_->inputs, rooms_);
      if (!multiply_by_row(rows, prefetcher)) {
        sparse_end_ = step_;
        operands_ = PER_OPERAND > 1 ? rooms_.take_tile() : features_ + step_->source;
        return fill(operands_for(step_->inputs), operands_);
      }
      made = *step_++;
    }
    Feature* tile = features_ + made.target;
    fill(made.outputs, tile);
    if (made.function > Function::relu) activate(made, tile, tile);
  }

  // Returns false, with nothing done, if the rows have too few zeros to repay it.
  bool multiply_by_row(const Real** rows, Prefetcher& prefetcher) {
    if (PRODUCTS == Products::amx || !step_->packed_by_row) return false;
    if (step_->inputs < MIN_SPARSE_INPUTS || step_ >= sparse_end_) return false;
    const SparseRows marked =
        mark_rows(rows, count_, operands_for(step_->inputs), (Marks*)scratch_.marks);
    const int zeros = count_zero_inputs(marked.values, count_ * step_->inputs);
    if (!zeros || !is_cheaper_by_row(marked, step_->outputs)) return false;
    run_sparse(*step_, marked, rooms_.take(), rows, prefetcher);
    skipped_ += int64_t(zeros) * step_->outputs;
    return true;
  }

  void run_on_tile(Prefetcher& prefetcher) {
    if (step_->operation == Operation::dense)
      multiply_by_tile(prefetcher);
    else
      run_row_step(*step_, static_cast<const Real*>(step_->packed), vectors_for(count_), features_);
  }

  void multiply_by_tile(Prefetcher& prefetcher) {
    Feature* in = operands_;
    if (!in) in = tile_to_operands(features_ + step_->source, step_->inputs, rooms_);
#if defined(VARIANT_amx)
    const bool feeds_next_step =
        step_ + 1 < end_ && step_[1].is_only_reader && step_->function <= Function::relu;
    operands_ = feeds_next_step ? rooms_.take_tile() : nullptr;
    run_amx(*step_, in, features_, operands_, prefetcher);
#else
    const uint64_t bit = uint64_t(1) << (step_ - program_.steps) % 64;
    uint32_t* live = worth_listing_ & bit ? scratch_.live : nullptr;
    const auto multiply = count_ > TILE_ROWS / 2 ? run_dense<VECTORS> : run_dense<VECTORS / 2>;
    const Zeros zeros = multiply(*step_, in, features_, live, prefetcher);
    if (!zeros.found) worth_listing_ &= ~bit;
    skipped_ += int64_t(zeros.skipped) * step_->outputs * count_;
    operands_ = nullptr;
#endif
  }

  const Program& program_;
  const PackedStep* const end_;
  const Scratch& scratch_;
  Feature* const features_;
  Rooms rooms_;
  uint64_t worth_listing_ = 0;              // a bit for each step
  const PackedStep* sparse_end_ = nullptr;  // from this step on, no row is run alone

  const PackedStep* step_ = nullptr;  // the next to run
  int count_ = 0;                     // of rows in the tile
  Feature* operands_ = nullptr;       // the next step's, if they have been made already
  int64_t skipped_ = 0;
};

Tally run(const Program& program, const Work& work, const Scratch& scratch) {
#if defined(VARIANT_amx)
  const TileRegisters tile_registers;
#endif
  const Step* last = program.steps + program.step_count - 1;
  Feature* output = reinterpret_cast<Feature*>(scratch.features) + last->target;
  const int width = last->outputs;

  Tally tally = {};
  int64_t next_row = work.first;
  TileRunner tiles(program, scratch);
  for (int64_t done = 0; done < work.count; done += TILE_ROWS) {
    const int count = work.count - done < TILE_ROWS ? int(work.count - done) : TILE_ROWS;
    int64_t row_numbers[TILE_ROWS];
    if (count == TILE_ROWS && next_row + TILE_ROWS < work.rows.rows) {
      for (int row = 0; row < TILE_ROWS; ++row) row_numbers[row] = next_row + row;
      next_row += TILE_ROWS;
    } else {
      for (int row = 0; row < count; ++row) {
        row_numbers[row] = next_row;
        if (++next_row == work.rows.rows) next_row = 0;
      }
    }
    for (int row = count; row < TILE_ROWS; ++row) row_numbers[row] = row_numbers[0];
    if (done % (TILES_A_LOOK * TILE_ROWS) == 0) tiles.look_for_zeros();
    Prefetcher prefetcher = next_row ? Prefetcher(work.rows, next_row) : Prefetcher();
    prefetcher.then(work.jacobian.count ? work.jacobian.first : work.results, done, count);
    tally.skipped += tiles.run(work.rows, row_numbers, count, prefetcher);
    if (program.derivatives) flush_subnormals(false);

    if (work.want_scores) {
      if (REAL_TYPE == ValueType::float64 && work.results.values &&
          work.results.type == ValueType::float32)  // a score that a float cannot hold is no answer
        map_features(output, width, output, [](Floats x) { return to_float32(x); });
      settle_scores(output, width, vectors_for(count));
      if (work.results.values) store_scores(output, work.results, done, count);
      if (const int scores = int(work.results.columns); work.jacobian.count)
        store_jacobians(output + scores, scores, work.jacobian, done, count,
                        static_cast<Feature*>(scratch.rooms[0]));
      if (work.want_checksum)
        tally.checksum += checksum_of<sizeof(Real)>(output, width, row_numbers, count);
    } else {
      Labels labels;
      find_labels(output, width, labels);
      if (work.results.values) store_labels(labels, work.results, done, count);
      if (work.want_checksum) tally.checksum += checksum_of<4>(labels, 1, row_numbers, count);
    }
  }
  return tally;
}

}  // namespace

#define JOIN(name, ending) name##ending
#define IN_TYPE(name) BY_TYPE(name, JOIN(name, _fp64))
#define QUOTE(name) #name
#define NAME_OF(variant) QUOTE(variant)
const mpiinfer::Variant mpiinfer::IN_TYPE(VARIANT) = {
    NAME_OF(VARIANT), PRODUCTS, TILE_ROWS, MAX_BLOCK, LANES, MAX_ROW_BLOCK, run};
