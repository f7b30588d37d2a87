// Runs one variant of the CPU kernel with no Python, for emulators and sanitizers.
// Standard input: counts, then for each layer its sizes, offsets and values, then the rows.
// Standard output: the scores, then the labels.
#include <cstdio>
#include <cstdlib>

#include "runner.h"

template <class T>
std::vector<T> take(size_t count) {
  std::vector<T> values(count);
  if (std::fread(values.data(), sizeof(T), count, stdin) != count) std::exit(1);
  return values;
}

int main() {
  mpiinfer::Runner runner(mpiinfer::VARIANT);
  const std::vector<int> counts = take<int>(2);
  for (int step = 0; step < counts[0]; ++step) {
    const std::vector<int> sizes = take<int>(5);
    const int inputs = sizes[0], outputs = sizes[1], source = sizes[2], target = sizes[3];
    if (inputs == 0) {
      runner.add_softmax(outputs, source, target);
      continue;
    }
    const std::vector<float> weight = take<float>(inputs * outputs), bias = take<float>(outputs);
    runner.add_dense(inputs, outputs, source, target, weight.data(), bias.data(), sizes[4]);
  }
  const int count = counts[1];
  const std::vector<float> rows = take<float>(count * runner.inputs());
  for (bool want_scores : {true, false}) {
    std::vector<int> results(count * (want_scores ? runner.outputs() : 1));
    runner.run({rows.data(), count, 0, count, want_scores, results.data()}, 3);
    std::fwrite(results.data(), sizeof(int), results.size(), stdout);
  }
}
