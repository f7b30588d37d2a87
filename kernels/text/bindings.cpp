#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <stdexcept>

#include "csv_lines.h"

namespace nb = nanobind;
using namespace mpiinfer;

namespace {

template <class Value, int DIMENSIONS = 1>
using Array = nb::ndarray<const Value, nb::ndim<DIMENSIONS>, nb::c_contig, nb::device::cpu>;
using Columns = std::vector<std::pair<Array<int64_t>, Array<uint8_t>>>;

Leads checked_leads(int64_t first_row, const Columns& columns, size_t count) {
  Leads leads{first_row, {}};
  for (const auto& [offsets, bytes] : columns) {
    const int64_t* edges = offsets.data();
    if (offsets.size() != count + 1 || edges[0] < 0 || size_t(edges[count]) > bytes.size() ||
        !std::is_sorted(edges, edges + count + 1))
      throw std::invalid_argument("a column's offsets do not fit it");
    leads.columns.push_back({edges, reinterpret_cast<const char*>(bytes.data())});
  }
  return leads;
}

template <class Format>
nb::bytes beside_other_threads(Format format) {
  const std::string lines = (nb::gil_scoped_release(), format());
  return nb::bytes(lines.data(), lines.size());
}

nb::bytes labels_as_csv(int64_t first_row, const Columns& columns, Array<int32_t> labels,
                        const std::vector<std::string>& endings) {
  if (endings.empty()) throw std::invalid_argument("there are no endings");
  const Leads leads = checked_leads(first_row, columns, labels.size());
  return beside_other_threads(
      [&] { return label_lines(leads, labels.data(), labels.size(), endings); });
}

template <class Score>
nb::bytes scores_as_csv(int64_t first_row, const Columns& columns, Array<Score, 2> scores) {
  const Leads leads = checked_leads(first_row, columns, scores.shape(0));
  return beside_other_threads(
      [&] { return score_lines(leads, scores.data(), scores.shape(0), scores.shape(1)); });
}

template <class Score>
nb::bytes top_as_csv(int64_t first_row, const Columns& columns, Array<int32_t, 2> labels,
                     Array<Score, 2> scores, const std::vector<std::string>& cells) {
  const size_t count = scores.shape(0), width = scores.shape(1);
  if (cells.empty() || labels.shape(0) != count || labels.shape(1) != width)
    throw std::invalid_argument("the labels do not fit the scores");
  const Leads leads = checked_leads(first_row, columns, count);
  return beside_other_threads(
      [&] { return top_lines(leads, labels.data(), scores.data(), count, width, cells); });
}

}  // namespace

void bind_csv_lines(nb::module_& module) {
  module.def("text_cell", [](const std::string& text) { return text_cell(text); });
  module.def("label_lines", labels_as_csv);
  // Doubles come first, so that an array that has to be converted is never rounded.
  module.def("score_lines", scores_as_csv<double>);
  module.def("score_lines", scores_as_csv<float>);
  module.def("top_lines", top_as_csv<double>);
  module.def("top_lines", top_as_csv<float>);
}
