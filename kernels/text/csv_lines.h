// Results as lines of CSV. In Python this takes ten times as long as computing them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace mpiinfer {

// Cell i is bytes[offsets[i]] up to bytes[offsets[i + 1]].
struct TextColumn {
  const int64_t* offsets;
  const char* bytes;
};

// What comes before each row's result: its number, unless `first_row` is negative, and its cells.
struct Leads {
  int64_t first_row;
  std::vector<TextColumn> columns;
};

// Quoted where CSV needs it, and marked as text where a spreadsheet would run it.
std::string text_cell(std::string_view text);

// `endings` has the rest of the line for each label, and last for an invalid row.
std::string label_lines(const Leads& leads, const int32_t* labels, int64_t count,
                        const std::vector<std::string>& endings);

// Each score has the digits to read back exactly: a float's "%.9g", and a double's fewest.
template <class Score>
std::string score_lines(const Leads& leads, const Score* scores, int64_t count, int width);

// `width` pairs of a label and its score. `cells` has each label's text, and last an invalid row's.
template <class Score>
std::string top_lines(const Leads& leads, const int32_t* labels, const Score* scores, int64_t count,
                      int width, const std::vector<std::string>& cells);

}  // namespace mpiinfer
