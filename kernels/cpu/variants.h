// Which variants of the kernel this processor runs, and which of them to use for bf16.
#pragma once

#include <vector>

#include "program.h"

namespace mpiinfer {

// Fastest first.
std::vector<const Variant*> fp64_variants();
std::vector<const Variant*> fp32_variants();
std::vector<const Variant*> bf16_variants();

struct Bf16Support {
  bool has_vectors;  // AVX512-BF16, with which the AMX variant rounds too
  bool is_amd;
  bool has_amx, may_use_amx;
};

// This asks the system for AMX, after which each of the process's signal frames is 8 KiB larger.
Bf16Support bf16_support();

struct Choice {
  const Variant* variant;
  const char* reason;  // why there is none
};

Choice choose_bf16(const Bf16Support& support);

}  // namespace mpiinfer
