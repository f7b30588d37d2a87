// Reads a .mpiinfer file. mpiinfer/importers/exported.py writes it, and docs/formats.md has
// its layout.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "program.h"

namespace mpiinfer {

constexpr size_t MODEL_HEADER_BYTES = 24;

// Its text gives the cause and the remedy, but not the file's name.
struct BadModelFile : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A row, and what a sound kernel makes of it.
struct Probe {
  struct Allowed {
    std::vector<double> errors;  // for each score; infinite where the row proves nothing
    int32_t label;               // -1 where rounding may decide it
  };

  std::vector<float> row;
  std::vector<double> scores;
  Allowed in_fp32, in_bf16, in_fp64;
};

// The first six members are what a Runner is made from.
struct ModelFile {
  int inputs, label_steps;
  std::vector<bool> only_readers;
  std::vector<Step> steps;
  std::vector<double> constants;
  int score_steps;
  bool is_fp64;    // the model's own precision
  bool fits_fp32;  // whether a float can hold each constant
  bool is_classifier;
  std::vector<std::string> labels;
  std::vector<Probe> probes;
  // With a Jacobian: its inputs, and the network that gives the scores and then that.
  std::vector<int32_t> wrt;
  std::unique_ptr<ModelFile> with_jacobian;
};

// Judges a file by its first bytes and its size, before the rest is read.
void check_model_header(std::string_view header, uint64_t file_bytes);

// Whatever the bytes, it either throws or gives steps that keep within their memory.
ModelFile parse_model_file(std::string_view bytes);

}  // namespace mpiinfer
