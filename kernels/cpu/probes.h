// Makes a runner from a model file, and holds it to the float64 answers that the file carries.
#pragma once

#include <memory>

#include "model_file.h"
#include "runner.h"

namespace mpiinfer {

// Throws BadModelFile if the variant cannot hold the model, or answers a probe row wrongly.
std::unique_ptr<Runner> checked_runner(const ModelFile& file, const Variant& variant);

}  // namespace mpiinfer
