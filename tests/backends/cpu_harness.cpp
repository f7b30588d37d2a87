// Runs one variant of the CPU kernel with no Python, for emulators and sanitizers.
// Standard input: seven numbers (see main), the steps, their flags, the constants and the rows.
// Standard output: the scores, then the labels.
#include <cstdio>
#include <cstdlib>

#include "runner.h"

#if defined(IN_FP64)
typedef double Real;
#else
typedef float Real;
#endif

template <class T>
std::vector<T> take(size_t count) {
  std::vector<T> values(count);
  if (count && std::fread(values.data(), sizeof(T), count, stdin) != count) std::exit(1);
  return values;
}

int main() {
  const std::vector<int> counts = take<int>(7);
  const std::vector<Step> steps = take<Step>(counts[2]);
  const std::vector<char> flags = take<char>(counts[2]);
  const std::vector<Real> constants = take<Real>(counts[3]);
  const mpiinfer::Runner runner(mpiinfer::SYMBOL, counts[0], counts[1],
                                {flags.begin(), flags.end()}, steps,
                                {constants.data(), mpiinfer::TYPE_OF<Real>, constants.size()});
  const int count = counts[4];
  const auto type = mpiinfer::ValueType(counts[5]);
  std::vector<char> values = take<char>(count * runner.inputs() * value_bytes(type));
  const bool is_by_column = counts[6];
  const int inputs = runner.inputs();
  const mpiinfer::Matrix rows{values.data(), type, count, inputs, is_by_column ? 1 : inputs,
                              is_by_column ? count : 1};
  for (bool want_scores : {true, false}) {
    const int width = want_scores ? runner.outputs() : 1;
    const auto kind = want_scores ? mpiinfer::TYPE_OF<Real> : mpiinfer::ValueType::int32;
    std::vector<char> results(count * width * value_bytes(kind));
    runner.run({rows, 0, count, want_scores, true, {results.data(), kind, count, width, width, 1}},
               3);
    std::fwrite(results.data(), 1, results.size(), stdout);
  }
}
