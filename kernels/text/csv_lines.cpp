#include "csv_lines.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <cstring>

namespace mpiinfer {
namespace {

constexpr int DIGITS = 9;
constexpr int SCORE_ROOM = 32;  // a double takes 24 at most, and a float is written in whole words

bool skip_digits(std::string_view& text) {
  const size_t count = std::min(text.find_first_not_of("0123456789"), text.size());
  text.remove_prefix(count);
  return count > 0;
}

bool skip_one_of(std::string_view& text, std::string_view marks) {
  const bool is_there = !text.empty() && marks.find(text[0]) != marks.npos;
  text.remove_prefix(is_there);
  return is_there;
}

bool is_signed_number(std::string_view text) {
  if (text == "-inf") return true;
  if (!skip_one_of(text, "+-") || !skip_digits(text)) return false;
  if (skip_one_of(text, ".") && !skip_digits(text)) return false;
  if (skip_one_of(text, "eE") && !(skip_one_of(text, "+-"), skip_digits(text))) return false;
  return text.empty();
}

void add_cell(std::string& line, std::string_view text) {
  const bool needs_quotes = std::any_of(text.begin(), text.end(), [](char mark) {
    return mark == ',' || mark == ';' || mark == '"' || mark == '\t' || mark == '\r' || mark == '\n';
  });
  if (needs_quotes) line += '"';
  if (auto rest = text; skip_one_of(rest, "=+-@\t\r") && !is_signed_number(text)) line += '\'';
  if (!needs_quotes) {
    line += text;
    return;
  }
  for (char mark : text) line.append(mark == '"' ? 2 : 1, mark);
  line += '"';
}

void add_leads(std::string& line, const Leads& leads, int64_t row) {
  bool is_first = leads.first_row < 0;
  if (!is_first) {
    char digits[20];
    line.append(digits, std::to_chars(digits, digits + 20, leads.first_row + row).ptr - digits);
  }
  for (const auto& [offsets, bytes] : leads.columns) {
    if (!is_first) line += ',';
    add_cell(line, {bytes + offsets[row], size_t(offsets[row + 1] - offsets[row])});
    is_first = false;
  }
}

// Of ten: from 10^-31, which leaves the largest float nine digits, to 10^54 for the smallest.
constexpr int LEAST_POWER = -31;
const std::array<double, 86> POWERS = [] {
  std::array<double, 86> powers;
  for (int i = 0; i < 86; ++i) powers[i] = std::pow(10.0, LEAST_POWER + i);
  return powers;
}();

char* put_exponent(char* out, int exponent) {
  *out++ = 'e';
  *out++ = exponent < 0 ? '-' : '+';
  *out++ = '0' + std::abs(exponent) / 10;
  *out++ = '0' + std::abs(exponent) % 10;
  return out;
}

char* put_score(char* out, float score) {
  if (std::isnan(score)) return std::copy_n("nan", 3, out);
  if (std::signbit(score)) *out++ = '-';
  const double size = std::fabs(score);
  if (size == 0) return std::copy_n("0", 1, out);
  if (std::isinf(size)) return std::copy_n("inf", 3, out);

  uint64_t bits;
  std::memcpy(&bits, &size, sizeof bits);
  int exponent = (int(bits >> 52) - 1023) * 1233 >> 12;  // right, or one too low
  exponent += size * POWERS[DIGITS - 1 - exponent - LEAST_POWER] >= 1e9;
  const double scaled = size * POWERS[DIGITS - 1 - exponent - LEAST_POWER];
  uint32_t number = uint32_t(scaled + 0.5);
  // `scaled` is off by under 1e-6, so only a near tie can round the wrong way.
  if (std::fabs(scaled - number) > 0.49999 || number < 100'000'000 || number > 999'999'999)
    return out + std::snprintf(out, SCORE_ROOM - 1, "%.9g", size);

  char digits[2 * DIGITS] = {};
  for (int i = DIGITS - 1; i >= 0; --i, number /= 10) digits[i] = '0' + number % 10;
  int count = DIGITS;
  while (digits[count - 1] == '0') --count;
  const bool is_plain = exponent >= -4 && exponent < DIGITS;
  if (is_plain && exponent < 0) {
    std::memcpy(out, "0.000", 5);
    std::memcpy(out + 1 - exponent, digits, DIGITS);
    return out + 1 - exponent + count;
  }
  const int whole = is_plain ? exponent + 1 : 1;
  std::memcpy(out, digits, DIGITS);
  out[whole] = '.';
  std::memcpy(out + whole + 1, digits + whole, DIGITS - 1);
  out += count > whole ? count + 1 : whole;
  return is_plain ? out : put_exponent(out, exponent);
}

char* put_score(char* out, double score) {
  if (std::isnan(score)) return std::copy_n("nan", 3, out);
#if defined(__cpp_lib_to_chars)
  return std::to_chars(out, out + SCORE_ROOM - 1, score, std::chars_format::general).ptr;
#else  // before GCC 11
  return out + std::snprintf(out, SCORE_ROOM - 1, "%.17g", score);
#endif
}

}  // namespace

std::string text_cell(std::string_view text) {
  std::string cell;
  add_cell(cell, text);
  return cell;
}

std::string label_lines(const Leads& leads, const int32_t* labels, int64_t count,
                        const std::vector<std::string>& endings) {
  std::string lines;
  for (int64_t row = 0; row < count; ++row) {
    add_leads(lines, leads, row);
    lines += labels[row] < 0 ? endings.back() : endings.at(labels[row]);
  }
  return lines;
}

template <class Score>
std::string score_lines(const Leads& leads, const Score* scores, int64_t count, int width) {
  std::string lines;
  lines.reserve(count * (4 * sizeof(Score) * width + 16));
  std::vector<char> ending(size_t(width) * SCORE_ROOM + 1);
  for (int64_t row = 0; row < count; ++row) {
    add_leads(lines, leads, row);
    char* out = ending.data();
    for (int column = 0; column < width; ++column) {
      *out++ = ',';
      out = put_score(out, *scores++);
    }
    *out++ = '\n';
    lines.append(ending.data(), out - ending.data());
  }
  return lines;
}

template <class Score>
std::string top_lines(const Leads& leads, const int32_t* labels, const Score* scores, int64_t count,
                      int width, const std::vector<std::string>& cells) {
  std::string lines;
  char score[SCORE_ROOM];
  for (int64_t row = 0; row < count; ++row) {
    add_leads(lines, leads, row);
    for (int place = 0; place < width; ++place, ++labels) {
      lines += ',';
      lines += *labels < 0 ? cells.back() : cells.at(*labels);
      lines += ',';
      lines.append(score, put_score(score, *scores++) - score);
    }
    lines += '\n';
  }
  return lines;
}

template decltype(score_lines<float>) score_lines<float>;
template decltype(score_lines<double>) score_lines<double>;
template decltype(top_lines<float>) top_lines<float>;
template decltype(top_lines<double>) top_lines<double>;

}  // namespace mpiinfer
