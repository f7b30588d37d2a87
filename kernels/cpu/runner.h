// Packs a network for one variant of the kernel, and shares work out among threads.
#pragma once

#include <vector>

#include "program.h"

namespace mpiinfer {

class Runner {
 public:
  explicit Runner(const Variant& variant) : variant_(variant) {}
  Runner(const Runner&) = delete;  // the steps point into packed_

  // `weight` is row-major (outputs, inputs).
  void add_dense(int inputs, int outputs, int source, int target, const float* weight,
                 const float* bias, bool relu);
  void add_softmax(int width, int source, int target);

  int inputs() const { return steps_.at(0).inputs; }
  int outputs() const { return steps_.at(steps_.size() - 1).outputs; }
  Checksum run(const Work& work, int threads) const;

 private:
  void add(const Step& step);

  const Variant& variant_;
  std::vector<Step> steps_;
  std::vector<std::vector<float>> packed_;
  int scratch_features_ = 0;
  int64_t multiply_adds_ = 0;
};

}  // namespace mpiinfer
