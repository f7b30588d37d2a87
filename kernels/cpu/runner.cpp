#include "runner.h"

#include <algorithm>
#include <atomic>
#include <new>
#include <system_error>
#include <thread>

namespace mpiinfer {
namespace {

// About 0.1 ms of work: worth starting a thread for, and small enough to even out the end.
constexpr int64_t MULTIPLY_ADDS_PER_PIECE = 8'000'000;
constexpr int MULTIPLY_ADDS_PER_FUNCTION = 16;
constexpr std::align_val_t CACHE_LINE{64};

// Fewer inputs gain nothing from skipping row by row; more weights are not worth a second copy.
constexpr int MIN_SPARSE_INPUTS = 32;
constexpr int64_t MAX_SPARSE_WEIGHTS = 1 << 24;

AlignedFloats aligned_floats(size_t count) {
  return AlignedFloats(static_cast<float*>(::operator new(count * sizeof(float), CACHE_LINE)));
}

struct Workspace {
  Workspace(size_t feature_count, int inputs, int tile_rows)
      : features(aligned_floats(feature_count * tile_rows)),
        live(feature_count),
        marks(size_t(inputs / MARK_BITS + 1) * tile_rows) {}

  AlignedFloats features;
  std::vector<uint32_t> live;
  std::vector<uint64_t> marks;
};

// Each block of `split` holds `unit` outputs for each of its size. Outputs past the last are zeros.
void pack(const Step& step, const float* bias, const Split& split, int unit, float* packed) {
  const float* weight = bias + step.outputs;
  int first = 0;
  for (const Blocks& blocks : split.runs) {
    for (int block = 0; block < blocks.count; ++block, first += blocks.size * unit) {
      const int stop = first + blocks.size * unit;
      for (int j = first; j < stop; ++j) *packed++ = j < step.outputs ? bias[j] : 0;
      for (int k = 0; k < step.inputs; ++k)
        for (int j = first; j < stop; ++j)
          *packed++ = j < step.outputs ? weight[size_t(j) * step.inputs + k] : 0;
    }
  }
}

}  // namespace

void AlignedDelete::operator()(float* floats) const { ::operator delete(floats, CACHE_LINE); }

Runner::Runner(const Variant& variant, int inputs, int label_steps, bool is_input_read_once,
               std::vector<Step> steps, const float* constants, size_t constant_count)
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
  const Step& first = steps_.front();
  if (is_input_read_once && first.operation == Operation::dense && inputs >= MIN_SPARSE_INPUTS &&
      int64_t(inputs) * first.outputs <= MAX_SPARSE_WEIGHTS)
    pack_sparse(first, constants + first.constants);
}

void Runner::pack_dense(const Step& step, const float* bias) {
  const Split split = split_outputs(step.outputs, variant_.max_block);
  pack(step, bias, split, 1, constants_.data() + step.constants);
}

void Runner::pack_sparse(const Step& step, const float* bias) {
  const int lanes = variant_.lanes, vectors = (step.outputs + lanes - 1) / lanes;
  sparse_constants_ = aligned_floats(size_t(step.inputs + 1) * vectors * lanes);
  const Split split = split_outputs(vectors, variant_.max_row_block);
  pack(step, bias, split, lanes, sparse_constants_.get());
}

Tally Runner::run(const Work& work, int threads) const {
  if (work.count == 0) return {};
  const int step_count = work.want_scores ? int(steps_.size()) : label_steps_;
  const Program program{inputs_, steps_.data(), step_count, constants_.data(),
                        sparse_constants_.get()};
  const int64_t tile_rows = variant_.tile_rows;
  const int64_t piece = (MULTIPLY_ADDS_PER_PIECE / (cost_ * tile_rows) + 1) * tile_rows;
  const int64_t result_bytes = 4 * int64_t(work.want_scores ? outputs() : 1);
  threads = int(std::clamp<int64_t>(work.count / piece, 1, threads));

  // Allocated here, where running out of memory is an exception and not the end of the process.
  std::vector<Workspace> workspaces;
  const size_t features = scratch_features_ + inputs_;  // the last ones are for widening
  for (int i = 0; i < threads; ++i) workspaces.emplace_back(features, inputs_, tile_rows);

  std::atomic<int64_t> next{0}, skipped{0};
  std::atomic<Checksum> checksum{0};
  auto take_pieces = [&](Workspace& workspace) {
    float* tile = workspace.features.get();
    const Scratch scratch{tile, tile + scratch_features_ * tile_rows, workspace.live.data(),
                          workspace.marks.data()};
    Tally sum = {};
    for (int64_t start; (start = next.fetch_add(piece)) < work.count;) {
      Work part = work;
      part.first = (work.first + start) % work.rows.count;
      part.count = std::min(piece, work.count - start);
      if (work.results) part.results = static_cast<char*>(work.results) + start * result_bytes;
      const Tally tally = variant_.run(program, part, scratch);
      sum.checksum += tally.checksum, sum.skipped += tally.skipped;
    }
    checksum += sum.checksum, skipped += sum.skipped;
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
  return {checksum, skipped};
}

}  // namespace mpiinfer
