// The Python module. It checks every size, because the kernel checks none.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "runner.h"

namespace nb = nanobind;
using namespace mpiinfer;

namespace {

template <int DIMENSIONS>
using FloatArray = nb::ndarray<const float, nb::ndim<DIMENSIONS>, nb::c_contig, nb::device::cpu>;
using ResultArray = nb::ndarray<nb::c_contig, nb::device::cpu>;

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

// Fastest first.
std::vector<const Variant*> supported_variants() {
  std::vector<const Variant*> variants;
#if defined(__x86_64__)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512f")) variants.push_back(&avx512);
  if (has_avx2) variants.push_back(&avx2);
#elif defined(__aarch64__)
  variants.push_back(&neon);
#endif
  variants.push_back(&baseline);
  return variants;
}

std::vector<std::string> variant_names() {
  std::vector<std::string> names;
  for (const Variant* variant : supported_variants()) names.push_back(variant->name);
  return names;
}

void construct(Runner* runner, const std::string& name) {
  for (const Variant* variant : supported_variants())
    if (name == variant->name) {
      new (runner) Runner(*variant);
      return;
    }
  throw std::invalid_argument("this processor cannot run the " + name + " kernel");
}

void add_dense(Runner& runner, int source, int target, FloatArray<2> weight, FloatArray<1> bias,
               bool relu) {
  require(weight.size() > 0 && weight.shape(0) == bias.shape(0), "weight and bias do not match");
  runner.add_dense(weight.shape(1), weight.shape(0), source, target, weight.data(), bias.data(),
                   relu);
}

Checksum run(const Runner& runner, FloatArray<2> rows, int64_t first, int64_t count,
             bool want_scores, ResultArray results, int threads) {
  const int64_t row_count = rows.shape(0);
  require(rows.shape(1) == size_t(runner.inputs()), "rows have the wrong width");
  require(first >= 0 && first < row_count && count >= 0 && threads >= 1, "a count is out of range");
  if (results.is_valid()) {
    require(results.dtype() == (want_scores ? nb::dtype<float>() : nb::dtype<int32_t>()),
            "results have the wrong type");
    require(results.size() == size_t(count) * (want_scores ? runner.outputs() : 1),
            "results have the wrong size");
  }
  const Work work{rows.data(), row_count,   first,
                  count,       want_scores, results.is_valid() ? results.data() : nullptr};
  nb::gil_scoped_release released;
  return runner.run(work, threads);
}

}  // namespace

NB_MODULE(_mpiinfer_cpu, module) {
  module.def("variants", variant_names);
  nb::class_<Runner>(module, "Runner")
      .def("__init__", construct)
      .def("add_dense", add_dense)
      .def("add_softmax", &Runner::add_softmax)
      .def("run", run, nb::arg("rows").noconvert(), nb::arg("first"), nb::arg("count"),
           nb::arg("want_scores"), nb::arg("results").noconvert().none(), nb::arg("threads"));
}
