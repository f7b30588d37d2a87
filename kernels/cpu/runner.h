// Packs a network for one variant of the kernel, and shares work out among threads.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "program.h"

namespace mpiinfer {

struct AlignedDelete {
  void operator()(float* floats) const;
};

using AlignedFloats = std::unique_ptr<float[], AlignedDelete>;

class Runner {
 public:
  // A dense step's constants come as its biases, then its weights [output][input].
  // Labels need only the first `label_steps` steps.
  Runner(const Variant& variant, int inputs, int label_steps, bool is_input_read_once,
         std::vector<Step> steps, const float* constants, size_t constant_count);

  int inputs() const { return inputs_; }
  int outputs() const { return steps_.back().outputs; }
  Tally run(const Work& work, int threads) const;

 private:
  void pack_dense(const Step& step, const float* bias);
  void pack_sparse(const Step& step, const float* bias);

  const Variant& variant_;
  int inputs_, label_steps_;
  std::vector<Step> steps_;
  std::vector<float> constants_;
  AlignedFloats sparse_constants_;
  int scratch_features_;
  int64_t cost_ = 0;  // of a row, in multiply-adds
};

}  // namespace mpiinfer
