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

void Runner::add(const Step& step) {
  steps_.push_back(step);
  scratch_features_ =
      std::max({scratch_features_, step.source + step.inputs, step.target + step.outputs});
}

void Runner::add_dense(int inputs, int outputs, int source, int target, const float* weight,
                       const float* bias, bool relu) {
  std::vector<float>& packed = packed_.emplace_back();
  packed.reserve(size_t(outputs) * (inputs + 1));
  for (int first = 0, block; first < outputs; first += block) {
    block = next_block(outputs - first, variant_.max_block);
    packed.insert(packed.end(), bias + first, bias + first + block);
    for (int k = 0; k < inputs; ++k)
      for (int j = first; j < first + block; ++j) packed.push_back(weight[size_t(j) * inputs + k]);
  }
  multiply_adds_ += packed.size();
  add({relu ? Operation::dense_relu : Operation::dense, inputs, outputs, source, target,
       packed.data()});
}

void Runner::add_softmax(int width, int source, int target) {
  add({Operation::softmax, width, width, source, target, nullptr});
}

Checksum Runner::run(const Work& work, int threads) const {
  if (work.count == 0) return 0;
  const Program program{steps_.data(), int(steps_.size())};
  const int64_t tile_rows = variant_.tile_rows;
  const int64_t piece = (MULTIPLY_ADDS_PER_PIECE / (multiply_adds_ * tile_rows) + 1) * tile_rows;
  const int64_t result_bytes = 4 * int64_t(work.want_scores ? outputs() : 1);
  threads = int(std::clamp<int64_t>(work.count / piece, 1, threads));

  // Allocated here, where running out of memory is an exception and not the end of the process.
  std::vector<Workspace> workspaces;
  for (int i = 0; i < threads; ++i) workspaces.emplace_back(scratch_features_, tile_rows);

  std::atomic<int64_t> next{0};
  std::atomic<Checksum> checksum{0};
  auto take_pieces = [&](Workspace& workspace) {
    const Scratch scratch{workspace.features.get(), workspace.live.data()};
    Checksum sum = 0;
    for (int64_t start; (start = next.fetch_add(piece)) < work.count;) {
      Work part = work;
      part.first = (work.first + start) % work.row_count;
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
