#include "runner.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>
#include <system_error>
#include <thread>

namespace mpiinfer {
namespace {

// About 0.1 ms of work: worth starting a thread for, and small enough to even out the end.
constexpr int64_t MULTIPLY_ADDS_PER_PIECE = 8'000'000;
constexpr int MULTIPLY_ADDS_PER_FUNCTION = 16;
constexpr std::align_val_t CACHE_LINE{64};

struct AlignedDelete {
  void operator()(float* floats) const { ::operator delete(floats, CACHE_LINE); }
};

struct Workspace {
  Workspace(size_t feature_count, int tile_rows)
      : features(static_cast<float*>(
            ::operator new(feature_count * tile_rows * sizeof(float), CACHE_LINE))),
        live(feature_count) {}

  std::unique_ptr<float, AlignedDelete> features;
  std::vector<uint32_t> live;
};

}  // namespace

Runner::Runner(const Variant& variant, int inputs, int label_steps, std::vector<Step> steps,
               const float* constants, size_t constant_count)
    : variant_(variant),
      inputs_(inputs),
      label_steps_(label_steps),
      steps_(std::move(steps)),
      constants_(constants, constants + constant_count),
      scratch_features_(inputs) {
  for (const Step& step : steps_) {
    scratch_features_ = std::max(scratch_features_, step.target + step.outputs);
    const bool is_dense = step.operation == Operation::dense;
    if (is_dense) pack_dense(step, constants + step.constants);
    cost_ += int64_t(step.outputs) * (is_dense ? step.inputs + 1 : 1);
    if (step.function > Function::relu) cost_ += step.outputs * MULTIPLY_ADDS_PER_FUNCTION;
  }
}

void Runner::pack_dense(const Step& step, const float* bias) {
  const float* weight = bias + step.outputs;
  float* packed = constants_.data() + step.constants;
  int first = 0;
  for (const Blocks& blocks : split_outputs(step.outputs, variant_.max_block).runs) {
    for (int block = 0; block < blocks.count; ++block, first += blocks.size) {
      packed = std::copy_n(bias + first, blocks.size, packed);
      for (int k = 0; k < step.inputs; ++k)
        for (int j = first; j < first + blocks.size; ++j)
          *packed++ = weight[size_t(j) * step.inputs + k];
    }
  }
}

Checksum Runner::run(const Work& work, int threads) const {
  if (work.count == 0) return 0;
  const int step_count = work.want_scores ? int(steps_.size()) : label_steps_;
  const Program program{inputs_, steps_.data(), step_count, constants_.data()};
  const int64_t tile_rows = variant_.tile_rows;
  const int64_t piece = (MULTIPLY_ADDS_PER_PIECE / (cost_ * tile_rows) + 1) * tile_rows;
  const int64_t result_bytes = 4 * int64_t(work.want_scores ? outputs() : 1);
  threads = int(std::clamp<int64_t>(work.count / piece, 1, threads));

  // Allocated here, where running out of memory is an exception and not the end of the process.
  std::vector<Workspace> workspaces;
  const size_t features = scratch_features_ + inputs_;  // the last ones are for widening
  for (int i = 0; i < threads; ++i) workspaces.emplace_back(features, tile_rows);

  std::atomic<int64_t> next{0};
  std::atomic<Checksum> checksum{0};
  auto take_pieces = [&](Workspace& workspace) {
    float* tile = workspace.features.get();
    const Scratch scratch{tile, tile + scratch_features_ * tile_rows, workspace.live.data()};
    Checksum sum = 0;
    for (int64_t start; (start = next.fetch_add(piece)) < work.count;) {
      Work part = work;
      part.first = (work.first + start) % work.rows.count;
      part.count = std::min(piece, work.count - start);
      if (work.results) part.results = static_cast<char*>(work.results) + start * result_bytes;
      sum += variant_.run(program, part, scratch);
    }
    checksum += sum;
  };

  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  try {
    for (int i = 1; i < threads; ++i) helpers.emplace_back(take_pieces, std::ref(workspaces[i]));
  } catch (const std::system_error&) {
    // The process may start no more threads; those that did start take all the pieces.
  }
  take_pieces(workspaces[0]);
  for (std::thread& helper : helpers) helper.join();
  return checksum;
}

}  // namespace mpiinfer
