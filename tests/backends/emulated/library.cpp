// The emulated bf16 variants, and the choice between them, for ctypes.
#include <cstring>

#include "runner.h"
#include "variants.h"

using namespace mpiinfer;

const Variant mpiinfer::avx512{}, mpiinfer::avx2{}, mpiinfer::neon{}, mpiinfer::baseline{};
const Variant mpiinfer::avx512_fp64{}, mpiinfer::avx2_fp64{}, mpiinfer::neon_fp64{},
    mpiinfer::baseline_fp64{};

extern "C" {

Runner* make(const char* name, int inputs, int label_steps, const bool* only_readers,
             const Step* steps, int step_count, const float* constants, int constant_count) {
  return new Runner(std::strcmp(name, "amx") ? avx512bf16 : amx, inputs, label_steps,
                    std::vector(only_readers, only_readers + step_count),
                    std::vector(steps, steps + step_count),
                    {constants, ValueType::float32, size_t(constant_count)});
}

void destroy(Runner* runner) { delete runner; }

// `numbers` are the fields of Work, in their order, and then the threads.
void run(const Runner* runner, const int64_t* numbers, Tally* tally) {
  auto matrix = [](const int64_t* n) {
    return Matrix{(void*)n[0], ValueType(n[1]), n[2], n[3], n[4], n[5]};
  };
  *tally = runner->run({matrix(numbers), numbers[6], numbers[7], bool(numbers[8]), true,
                        matrix(numbers + 9)}, numbers[15]);
}

const char* choose(bool has_vectors, bool is_amd, bool has_amx, bool may_use_amx) {
  const Choice choice = choose_bf16({has_vectors, is_amd, has_amx, may_use_amx});
  return choice.variant ? choice.variant->name : choice.reason;
}
}
