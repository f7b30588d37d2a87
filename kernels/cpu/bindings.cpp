// The Python module. It checks the sizes of rows and results, because the kernel checks none.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <optional>
#include <stdexcept>

#include "float_mode.h"
#include "probes.h"
#include "runner.h"
#include "variants.h"

namespace nb = nanobind;
using namespace mpiinfer;

namespace {

template <class Real>
using Reals = nb::ndarray<const Real, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

std::vector<std::string> names_of(const std::vector<const Variant*>& variants) {
  std::vector<std::string> names;
  for (const Variant* variant : variants) names.push_back(variant->name);
  return names;
}

// The variant's name, or else "" and the reason.
std::pair<std::string, std::string> bf16_choice() {
  const Choice choice = choose_bf16(bf16_support());
  if (!choice.variant) return {"", choice.reason};
  return {choice.variant->name, ""};
}

const Variant& variant_named(const std::string& name, bool in_fp64) {
  // Only the second list asks for AMX.
  for (const auto list : {in_fp64 ? fp64_variants : fp32_variants, bf16_variants})
    for (const Variant* variant : list())
      if (name == variant->name) return *variant;
  throw std::invalid_argument("this processor cannot run the " + name + " kernel");
}

// It computes in the type of its constants.
template <class Real>
void construct(Runner* runner, const std::string& name, int inputs, int label_steps,
               const std::vector<bool>& only_readers, nb::bytes records, Reals<Real> constants,
               int score_steps) {
  std::vector<Step> steps(only_readers.size());
  require(records.size() == steps.size() * sizeof(Step), "the steps are of another release");
  require(label_steps >= 1 && size_t(label_steps) <= steps.size(), "label_steps is out of range");
  require(size_t(score_steps) < steps.size(), "score_steps is out of range");
  std::memcpy(steps.data(), records.c_str(), records.size());
  new (runner) Runner(variant_named(name, TYPE_OF<Real> == ValueType::float64), inputs, label_steps,
                      only_readers, steps, {constants.data(), TYPE_OF<Real>, constants.size()},
                      score_steps);
}

// An array's memory through Python's buffer protocol, which is cheap enough for a one-row call.
class Buffer {
 public:
  Buffer(nb::handle array, int flags) {
    is_held_ = !PyObject_GetBuffer(array.ptr(), &view_, flags);
    if (!is_held_) PyErr_Clear();
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() {
    if (is_held_) PyBuffer_Release(&view_);
  }

  // Empty unless the array has `axes` axes, and aligned values of a type that the kernel knows.
  std::optional<Matrix> matrix(int axes) const {
    if (!is_held_ || view_.ndim != axes) return {};
    constexpr std::string_view CODES = "fdeBi";  // in the order of ValueType
    const char* code = view_.format + std::strspn(view_.format, "@=<");
    const size_t type = std::strlen(code) == 1 ? CODES.find(*code) : CODES.npos;
    if (type == CODES.npos) return {};
    const int64_t size = view_.itemsize, columns = axes > 1 ? view_.shape[1] : 1;
    const int64_t row_bytes = view_.strides[0], column_bytes = view_.strides[axes - 1];
    if ((intptr_t(view_.buf) | row_bytes | column_bytes) & (size - 1)) return {};
    return Matrix{view_.buf, ValueType(type), view_.shape[0],
                  columns,   row_bytes / size, column_bytes / size};
  }

 private:
  Py_buffer view_;
  bool is_held_;
};

std::optional<Matrix> rows_in(const Buffer& buffer, const Runner& runner) {
  const std::optional<Matrix> rows = buffer.matrix(2);
  if (rows && rows->type != ValueType::int32 && rows->columns == runner.inputs()) return rows;
  return {};
}

std::optional<Matrix> results_in(const Buffer& buffer, const Runner& runner, int64_t count,
                                 bool want_scores) {
  const std::optional<Matrix> results = buffer.matrix(want_scores ? 2 : 1);
  const ValueType type = want_scores ? real_type(runner.variant()) : ValueType::int32;
  const int columns = want_scores ? runner.outputs() : 1;
  if (results && results->type == type && results->rows == count && results->columns == columns)
    return results;
  return {};
}

// Goes round the rows from `first`. Returns the checksum, and the multiplications left out.
std::pair<Checksum, int64_t> run(const Runner& runner, nb::handle row_array, int64_t first,
                                 int64_t count, bool want_scores, nb::handle result_array,
                                 int threads) {
  const Buffer in(row_array, PyBUF_RECORDS_RO), out(result_array, PyBUF_RECORDS);
  const std::optional<Matrix> rows = rows_in(in, runner);
  const std::optional<Matrix> results = results_in(out, runner, count, want_scores);
  require(rows.has_value(), "rows have the wrong type or width");
  require(results || result_array.is_none(), "results have the wrong type or shape");
  require(first >= 0 && first < rows->rows && count >= 0, "a count is out of range");
  nb::gil_scoped_release released;
  const Work work{*rows, first, count, want_scores, true, results.value_or(Matrix{})};
  const Tally tally = runner.run(work, threads);
  return {tally.checksum, tally.skipped};
}

// Returns the multiplications left out, or -1 if it cannot take these arrays as they are.
int64_t predict(const Runner& runner, nb::handle row_array, bool want_scores,
                nb::handle result_array, int threads) {
  const Buffer in(row_array, PyBUF_RECORDS_RO), out(result_array, PyBUF_RECORDS);
  const std::optional<Matrix> rows = rows_in(in, runner);
  if (!rows || rows->rows == 0) return -1;
  const std::optional<Matrix> results = results_in(out, runner, rows->rows, want_scores);
  if (!results || may_overlap(*rows, *results)) return -1;
  nb::gil_scoped_release released;
  return runner.run({*rows, 0, rows->rows, want_scores, false, *results}, threads).skipped;
}

// Why libmpiinfer would refuse this .mpiinfer file, or "".
std::string model_file_problem(nb::bytes content) {
  const DefaultFloatMode float_mode;
  try {
    const ModelFile file = parse_model_file({content.c_str(), content.size()});
    const Variant& variant = *(file.is_fp64 ? fp64_variants() : fp32_variants()).front();
    checked_runner(file, variant);
    if (file.with_jacobian) checked_runner(*file.with_jacobian, variant);
  } catch (const BadModelFile& error) {
    return error.what();
  }
  return "";
}

}  // namespace

void bind_csv_lines(nb::module_& module);

NB_MODULE(_mpiinfer_cpu, module) {
  nb::set_leak_warnings(false);  // the command does not collect its objects at exit
  bind_csv_lines(module);
  module.def("variants", [] { return names_of(fp32_variants()); });
  module.def("bf16_variants", [] { return names_of(bf16_variants()); });
  module.def("bf16_choice", bf16_choice);
  module.def("model_file_problem", model_file_problem);
  nb::class_<Runner>(module, "Runner")
      .def("__init__", construct<float>)
      .def("__init__", construct<double>)
      .def("run", run, nb::arg("rows"), nb::arg("first"), nb::arg("count"), nb::arg("want_scores"),
           nb::arg("results").none(), nb::arg("threads"))
      .def("predict", predict);
}
