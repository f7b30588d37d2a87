// All the steps for a few rows, with features in the lanes. The bits are those of a tile.
//
// The tile's memory holds the rows one after another, each with its buffers at their usual offsets.
#pragma once

#include "float_mode.h"
#include "operands.h"
#include "row_steps.h"
#include "sparse.h"

namespace {

// Up to so many rows cost less one at a time than in half a tile. AMX would round them differently.
constexpr int FEW_ROWS = PRODUCTS == Products::amx ? 0 : TILE_ROWS / 4;

// `vector_at` may read past the end of its buffers, but nothing is written past `width`.
template <class VectorAt>
INLINE void fill_row(Real* out, int width, VectorAt vector_at) {
  int j = 0;
  for (; j + LANES <= width; j += LANES) {
    const Floats values = vector_at(j);
    std::memcpy(out + j, &values, sizeof values);
  }
  if (j == width) return;
  const Floats rest = vector_at(j);
  std::memcpy(out + j, &rest, (width - j) * sizeof(Real));
}

class FewRows {
 public:
  FewRows(const mpiinfer::Program& program, const mpiinfer::Scratch& scratch, int count)
      : program_(program),
        scratch_(scratch),
        rooms_{static_cast<Real*>(scratch.rooms[0]), static_cast<Real*>(scratch.rooms[1])},
        count_(count) {}

  // Leaves the last buffer in the tile. Returns how many multiplications by zero it left out.
  int64_t run(const Matrix& given, const int64_t* row_numbers) {
    find_rows(given, row_numbers, count_, rooms_.take(), rows_);
    held_ = {0, program_.inputs};
    const mpiinfer::PackedStep* const end = program_.steps + program_.step_count;
    for (const mpiinfer::PackedStep* step = program_.steps; step < end; ++step) {
      if (step == program_.derivatives) mpiinfer::flush_subnormals(true);
      if (!step->is_only_reader) put_away();
      if (step->operation == Operation::dense)
        multiply(*step);
      else if (step->operation == Operation::activate)
        activate_alone(*step);
      else if (step->operation >= Operation::sum)
        run_as_a_tile(*step);
      else
        for (int row = 0; row < count_; ++row) run_by_value(*step, buffer(row, 0));
    }
    const Step& last = end[-1];
    if (!held_.width) copy_to_room(last.target, last.outputs);
    spread_in(rows_, count_, last.outputs, static_cast<Feature*>(scratch_.features) + last.target);
    return skipped_;
  }

 private:
  Real* buffer(int row, int offset) const {
    return static_cast<Real*>(scratch_.features) + size_t(row) * program_.features + offset;
  }

  void point_at(int offset) {
    for (int row = 0; row < count_; ++row) rows_[row] = buffer(row, offset);
  }

  void put_away() {
    for (int row = 0; held_.width && row < count_; ++row)
      std::memcpy(buffer(row, held_.offset), rows_[row], held_.width * sizeof(Real));
    held_.width = 0;
  }

  Real* copy_to_room(int offset, int width) {
    Real* room = rooms_.take();
    const int padded = vectors_for(width) * LANES;
    for (int row = 0; row < count_; ++row) {
      fill_row(room + row * padded, padded, [&](int j) { return load(buffer(row, offset + j)); });
      rows_[row] = room + row * padded;
    }
    return room;
  }

  void multiply(const mpiinfer::PackedStep& step) {
    if (!held_.width) point_at(step.source);
    rows_to_operands(rows_, count_, step.inputs, rooms_);
    const SparseRows marked =
        mark_rows(rows_, count_, operands_for(step.inputs), (Marks*)scratch_.marks);
    Real* room = rooms_.take();
    Prefetcher nothing;
    run_sparse(step, marked, room, rows_, nothing);
    skipped_ += int64_t(count_zero_inputs(marked.values, count_ * step.inputs)) * step.outputs;
    if (step.function > Function::relu) activate_room(step, room);
    held_ = {step.target, step.outputs};
  }

  void activate_alone(const Step& step) {
    activate_room(step, copy_to_room(step.source, step.outputs));
    held_ = {step.target, step.outputs};
  }

  // A function is elementwise, so it can run over the rows as if they were a short tile.
  void activate_room(Step step, Real* room) const {
    const int vectors = count_ * vectors_for(step.outputs);
    step.outputs = (vectors + VECTORS - 1) / VECTORS;
    for (int v = vectors; v % VECTORS; ++v) reinterpret_cast<Floats*>(room)[v] = Floats{};
    activate(step, reinterpret_cast<Feature*>(room), reinterpret_cast<Feature*>(room));
  }

  // A sum must keep its order, so it has rows in the lanes.
  void run_as_a_tile(Step step) {
    Feature* tile = rooms_.take_tile();
    point_at(step.source);
    spread_in(rows_, count_, step.inputs, tile);
    const int target = step.target;
    step.source = step.target = 0;
    run_row_step(step, nullptr, vectors_for(count_), tile);
    const Real* lanes = reinterpret_cast<const Real*>(tile);
    for (int row = 0; row < count_; ++row)
      for (int j = 0; j < step.outputs; ++j) *buffer(row, target + j) = lanes[j * TILE_ROWS + row];
  }

  static void run_by_value(const mpiinfer::PackedStep& step, Real* row) {
    const Real *constants = static_cast<const Real*>(step.packed), *in = row + step.source;
    Real* out = row + step.target;
    const int width = step.outputs;
    if (step.operation == Operation::pick) {
      for (int j = 0; j < width; ++j) out[j] = row[int(constants[j])];
    } else if (step.operation == Operation::scale) {
      fill_row(out, width, [=](int j) {
        const Real* own = constants + j;
        return multiply_add(load(in + j) - load(own), load(own + width), load(own + 2 * width));
      });
    } else {
      const Real* other = row + step.other;
      with_combination(step.operation, [&](auto combination) {
        fill_row(out, width, [&](int j) {
          return combination(step.inputs > 1 ? load(in + j) : splat(*in),
                             step.other_inputs > 1 ? load(other + j) : splat(*other));
        });
      });
    }
  }

  struct Held {
    int offset, width;
  };

  const mpiinfer::Program& program_;
  const mpiinfer::Scratch& scratch_;
  Rooms rooms_;
  const int count_;
  const Real* rows_[TILE_ROWS];
  Held held_ = {};  // the buffer that `rows_` points to, if it is not yet in its place
  int64_t skipped_ = 0;
};

}  // namespace
