#include "probes.h"

#include <cmath>

namespace mpiinfer {
namespace {

// `count` copies of the row: one takes the kernel's path for few rows, and a tile the other.
bool answers_rightly(const Runner& runner, const Probe& probe, int count) {
  const int outputs = runner.outputs();
  const Probe::Allowed& allowed = is_in_bf16(runner.variant())                  ? probe.in_bf16
                                  : runner.variant().products == Products::fp32 ? probe.in_fp32
                                                                                : probe.in_fp64;
  std::vector<float> row = probe.row;
  std::vector<double> scores(size_t(count) * outputs);
  std::vector<int32_t> labels(count);
  const Matrix rows = {row.data(), ValueType::float32, 1, runner.inputs(), runner.inputs(), 1};
  const Matrix for_scores = {scores.data(), ValueType::float64, count, outputs, outputs, 1};
  const Matrix for_labels = {labels.data(), ValueType::int32, count, 1, 1, 1};
  runner.run({rows, 0, count, true, false, for_scores}, 1);
  runner.run({rows, 0, count, false, false, for_labels}, 1);

  for (size_t at = 0; at < scores.size(); ++at) {
    const double most = allowed.errors[at % outputs];
    const double error = std::fabs(scores[at] - probe.scores[at % outputs]);
    if (!(error <= most) && !std::isinf(most)) return false;
  }
  for (const int32_t label : labels)
    if (allowed.label >= 0 && label != allowed.label) return false;
  return true;
}

}  // namespace

std::unique_ptr<Runner> checked_runner(const ModelFile& file, const Variant& variant) {
  if (variant.products != Products::fp64 && !file.fits_fp32)
    throw BadModelFile("its constants are beyond the range of fp32; load it in 'fp64'");
  const Constants constants = {file.constants.data(), ValueType::float64, file.constants.size()};
  auto runner = std::make_unique<Runner>(variant, file.inputs, file.label_steps, file.only_readers,
                                         file.steps, constants, file.score_steps);
  for (size_t index = 0; index < file.probes.size(); ++index) {
    for (const int count : {1, variant.tile_rows}) {
      if (answers_rightly(*runner, file.probes[index], count)) continue;
      throw BadModelFile("the " + std::string(variant.name) + " kernel's answer to probe row " +
                         std::to_string(index + 1) + " is far from the file's float64 answer; "
                         "export the model again, and if that fails too, try another machine");
    }
  }
  return runner;
}

}  // namespace mpiinfer
