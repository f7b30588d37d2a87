// Holds a network for one variant of the kernel, and shares work out among threads.
#pragma once

#include <cstddef>
#include <vector>

#include "packing.h"
#include "program.h"

namespace mpiinfer {

class Runner {
 public:
  // A dense step's constants come as its biases, then its weights [output][input]. Dense steps
  // of one shape may share them.
  // Labels need only the first `label_steps` steps. `only_readers` has a flag for each step, as
  // in PackedStep. With a Jacobian, the steps after the first `score_steps` give that.
  Runner(const Variant& variant, int inputs, int label_steps, const std::vector<bool>& only_readers,
         const std::vector<Step>& steps, const Constants& constants, int score_steps = 0);
  Runner(const Runner&) = delete;

  int inputs() const { return inputs_; }
  int outputs() const { return steps_.back().outputs; }
  const Variant& variant() const { return variant_; }

  // Any number of threads may call this at once. With `threads` at 1 it allocates only while the
  // calling thread's scratch memory has to grow.
  Tally run(const Work& work, int threads) const;

 private:
  Tally run_in_pieces(const Program& program, const Work& work, int threads) const;
  Scratch scratch_at(char* memory) const;
  const void* keep(Packed packed);

  const Variant& variant_;
  int inputs_, label_steps_, score_steps_, features_;
  bool can_run_by_row_;
  std::vector<PackedStep> steps_;
  std::vector<Packed> constants_;
  size_t feature_bytes_, room_bytes_, live_bytes_, scratch_bytes_;  // Scratch's parts, and all
  int64_t piece_;  // how many rows a thread takes at once
};

}  // namespace mpiinfer
