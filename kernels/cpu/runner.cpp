#include "runner.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <new>
#include <thread>

#include "float_mode.h"

namespace mpiinfer {
namespace {

// About 0.1 ms of work: worth starting a thread for, and small enough to even out the end.
constexpr int64_t MULTIPLY_ADDS_PER_PIECE = 8'000'000;
constexpr int MULTIPLY_ADDS_PER_FUNCTION = 16;

constexpr int64_t MAX_WEIGHTS_BY_ROW = 1 << 24;  // more are not worth a second copy

// The calling thread's scratch memory, which is kept for its next call. Unlike a thread_local
// object, it is still there for a call from an exit handler.
char* thread_memory(size_t bytes) {
  static const pthread_key_t key = [] {
    pthread_key_t made;
    if (pthread_key_create(&made, std::free)) throw std::bad_alloc();
    return made;
  }();
  size_t* block = static_cast<size_t*>(pthread_getspecific(key));  // it starts with its size
  if (!block || *block < bytes) {
    size_t* larger = static_cast<size_t*>(std::aligned_alloc(CACHE_LINE, CACHE_LINE + bytes));
    if (!larger || pthread_setspecific(key, larger)) {
      std::free(larger);
      throw std::bad_alloc();
    }
    std::free(block);
    block = static_cast<size_t*>(std::memset(larger, 0, CACHE_LINE + bytes));
    *block = bytes;
  }
  return reinterpret_cast<char*>(block) + CACHE_LINE;
}

size_t constant_count(const Step& step) {
  const size_t each = step.operation == Operation::dense   ? step.inputs + 1
                      : step.operation == Operation::scale ? 3
                                                           : step.operation == Operation::pick;
  return each * step.outputs;
}

}  // namespace

Runner::Runner(const Variant& variant, int inputs, int label_steps,
               const std::vector<bool>& only_readers, const std::vector<Step>& steps,
               const Constants& constants, int score_steps)
    : variant_(variant), inputs_(inputs), label_steps_(label_steps), score_steps_(score_steps) {
  int features = inputs, widest = inputs;
  int64_t weights = 0;
  int64_t cost = 0;  // of a row, in multiply-adds
  std::map<int, size_t> owners;  // by their constants: the dense steps that packed them
  for (size_t index = 0; index < steps.size(); ++index) {
    PackedStep step{steps[index], nullptr, nullptr, only_readers[index]};
    const Constants own = constants.part(step.constants, step.constants + constant_count(step));
    const bool is_dense = step.operation == Operation::dense;
    if (!is_dense) {
      step.packed = keep(pack_in_order(own, variant));
    } else if (const auto [owner, is_new] = owners.emplace(step.constants, index); !is_new) {
      step.packed = steps_[owner->second].packed;
      step.packed_by_row = steps_[owner->second].packed_by_row;
    } else {
      const Layer layer(step, own, variant);
      step.packed = keep(layer.by_tile());
      weights += int64_t(step.inputs) * round_up(step.outputs, variant.lanes);
      if (variant.products != Products::amx && weights <= MAX_WEIGHTS_BY_ROW)
        step.packed_by_row = keep(layer.by_row());
    }
    steps_.push_back(step);
    features = std::max(features, step.target + step.outputs);
    widest = std::max(widest, step.outputs);
    cost += int64_t(step.outputs) * (is_dense ? step.inputs + 1 : 1);
    if (step.function > Function::relu) cost += step.outputs * MULTIPLY_ADDS_PER_FUNCTION;
  }
  features_ = features, can_run_by_row_ = weights <= MAX_WEIGHTS_BY_ROW;
  // Each part is whole cache lines.
  const size_t tile_rows = variant.tile_rows, padded = round_up(widest, AMX_BLOCK);
  const size_t a_feature = tile_rows * value_bytes(real_type(variant));
  feature_bytes_ = round_up(features, 2) * a_feature;
  room_bytes_ = padded * a_feature;
  live_bytes_ = padded * sizeof(uint32_t);
  const size_t mark_bytes = round_up(padded / MARK_BITS + 1, 2) * tile_rows * sizeof(uint64_t);
  scratch_bytes_ = feature_bytes_ + 2 * room_bytes_ + live_bytes_ + mark_bytes;
  piece_ = (MULTIPLY_ADDS_PER_PIECE / (cost * variant.tile_rows) + 1) * variant.tile_rows;
}

const void* Runner::keep(Packed packed) { return constants_.emplace_back(std::move(packed)).get(); }

Scratch Runner::scratch_at(char* memory) const {
  char *rooms = memory + feature_bytes_, *lists = rooms + 2 * room_bytes_;
  return {memory, {rooms, rooms + room_bytes_}, (uint32_t*)lists, (uint64_t*)(lists + live_bytes_)};
}

Tally Runner::run(const Work& work, int threads) const {
  if (work.count == 0) return {};
  const DefaultFloatMode float_mode;
  const int step_count = work.want_scores ? int(steps_.size()) : label_steps_;
  const PackedStep* derivatives = score_steps_ ? steps_.data() + score_steps_ : nullptr;
  const Program program{inputs_, steps_.data(), step_count, features_, can_run_by_row_,
                        derivatives};
  if (threads > 1 && work.count >= 2 * piece_)
    return run_in_pieces(program, work, int(std::min<int64_t>(threads, work.count / piece_)));
  return variant_.run(program, work, scratch_at(thread_memory(scratch_bytes_)));
}

Tally Runner::run_in_pieces(const Program& program, const Work& work, int threads) const {
  // Allocated here, where running out of memory is an exception and not the end of the process.
  char* memory = thread_memory(threads * scratch_bytes_);

  std::atomic<int64_t> next{0}, skipped{0};
  std::atomic<Checksum> checksum{0};
  auto take_pieces = [&](int thread) {
    const Scratch scratch = scratch_at(memory + thread * scratch_bytes_);
    Tally sum = {};
    for (int64_t start; (start = next.fetch_add(piece_)) < work.count;) {
      Work part = work;
      part.first = (work.first + start) % work.rows.rows;
      part.count = std::min(piece_, work.count - start);
      for (Matrix* own : {&part.results, &part.jacobian.first})
        if (own->values) *own = moved(*own, start * own->row_stride);
      const Tally tally = variant_.run(program, part, scratch);
      sum.checksum += tally.checksum, sum.skipped += tally.skipped;
    }
    checksum += sum.checksum, skipped += sum.skipped;
  };

  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  try {
    for (int i = 1; i < threads; ++i) helpers.emplace_back(take_pieces, i);
  } catch (const std::exception&) {
    // The process may start no more threads; those that did start take all the pieces.
  }
  take_pieces(0);
  for (std::thread& helper : helpers) helper.join();
  return {checksum, skipped};
}

}  // namespace mpiinfer
