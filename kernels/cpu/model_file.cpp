#include "model_file.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <map>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the file's numbers are read as they lie");

namespace mpiinfer {
namespace {

constexpr std::string_view MAGIC = "\x89MPIINF\n";
constexpr uint32_t VERSION = 2;  // for fp64, Jacobians and the later functions

constexpr uint64_t MAX_FILE_MIB = 512;  // and twice that in format 2
constexpr int MAX_WIDTH = 1 << 16, MAX_STEPS = 1 << 13, MAX_LAYERS = 256, MAX_PROBES = 64;
constexpr int64_t MAX_WEIGHTS = 1 << 26, MAX_VALUES = 1 << 23, MAX_MULTIPLY_ADDS = 1 << 30;

uint32_t crc32(std::string_view bytes) {
  std::array<uint32_t, 256> table;
  for (uint32_t byte = 0; byte < table.size(); ++byte) {
    uint32_t rest = byte;
    for (int bit = 0; bit < 8; ++bit) rest = rest >> 1 ^ (rest & 1 ? 0xEDB88320 : 0);
    table[byte] = rest;
  }
  uint32_t crc = ~0u;
  for (const uint8_t byte : bytes) crc = crc >> 8 ^ table[uint8_t(crc) ^ byte];
  return ~crc;
}

void require_within(int64_t count, int64_t limit, const char* what) {
  if (count <= limit) return;
  throw BadModelFile(std::to_string(count) + " " + what + " is past the limit of " +
                     std::to_string(limit) + "; use a smaller model");
}

class Cursor {
 public:
  explicit Cursor(std::string_view bytes, size_t at) : bytes_(bytes), at_(at) {}

  void require(bool holds, const char* fault) const {
    if (holds) return;
    throw BadModelFile("it is damaged: " + std::string(fault) + ", before byte " +
                       std::to_string(at_) + "; export the model again");
  }

  std::string_view take_bytes(size_t count) {
    require(count <= bytes_.size() - at_, "its parts do not fit in it");
    at_ += count;
    return bytes_.substr(at_ - count, count);
  }

  template <class Value>
  Value take() {
    Value value;
    std::memcpy(&value, take_bytes(sizeof value).data(), sizeof value);
    return value;
  }

  template <class Stored, class Value>
  void append(std::vector<Value>& values, size_t count) {
    const char* bytes = take_bytes(count * sizeof(Stored)).data();
    for (Stored value; count > 0; --count, bytes += sizeof value) {
      std::memcpy(&value, bytes, sizeof value);
      values.push_back(value);
    }
  }

  int take_int(int least, int most, const char* fault) {
    const int32_t value = take<int32_t>();
    require(value >= least && value <= most, fault);
    return value;
  }

  int take_count(int limit, const char* what) {
    const int count = take_int(1, INT32_MAX, "a size is below 1");
    require_within(count, limit, what);
    return count;
  }

  std::string_view take_text() { return take_bytes(take<uint32_t>()); }
  bool is_at_end() const { return at_ == bytes_.size(); }

 private:
  std::string_view bytes_;
  size_t at_;
};

// A step names buffers by number until they have their places in the tile.
struct StepReads {
  std::vector<int32_t> buffers;  // for a pick, each output's; else the source and the other
  std::vector<int32_t> columns;  // for a pick
};

bool has_sound_widths(const Step& step) {
  const Operation operation = step.operation;
  if (operation == Operation::dense || operation == Operation::pick) return true;
  if (operation == Operation::sum || operation == Operation::largest) return step.outputs == 1;
  if (operation < Operation::add || operation > Operation::mask) return step.outputs == step.inputs;
  const auto [narrower, wider] = std::minmax(step.inputs, step.other_inputs);
  return wider == step.outputs && (narrower == 1 || narrower == wider);
}

bool is_below_float(double value) { return value != 0 && std::fabs(value) < FLT_MIN; }

class Parser {
 public:
  Parser(Cursor& cursor, bool is_format_1) : cursor_(cursor), is_format_1_(is_format_1) {
    file_.fits_fp32 = true;
  }

  ModelFile parse() {
    file_.inputs = cursor_.take_count(MAX_WIDTH, "values in a row");
    read_counts();
    file_.is_fp64 = !is_format_1_ && cursor_.take_int(0, 1, "an unknown precision");
    read_program();
    for (int label = 0; label < widths_[file_.label_steps]; ++label)
      file_.labels.emplace_back(cursor_.take_text());
    cursor_.take_text();  // names and notes, for Python alone
    if (!is_format_1_ && !cursor_.is_at_end()) read_jacobian();
    cursor_.require(cursor_.is_at_end(), "its parts do not fill it");
    return std::move(file_);
  }

 private:
  void read_counts() {
    step_count_ = cursor_.take_count(MAX_STEPS, "steps");
    const int class_buffer = cursor_.take_int(0, step_count_, "its classes come from no step");
    probe_count_ = cursor_.take_int(0, MAX_PROBES, "it has too many probe rows");
    file_.is_classifier = class_buffer != 0;
    file_.label_steps = class_buffer ? class_buffer : step_count_;
  }

  void read_program() {
    widths_ = {file_.inputs};
    for (int step = 0; step < step_count_; ++step) read_step();
    for (int probe = 0; probe < probe_count_; ++probe) read_probe();
    place_buffers();
  }

  void read_jacobian() {
    const int count = cursor_.take_int(1, file_.inputs, "its Jacobian has too many inputs");
    for (int k = 0; k < count; ++k)
      file_.wrt.push_back(cursor_.take_int(0, file_.inputs - 1, "its Jacobian has an odd input"));
    Parser larger(cursor_, false);
    larger.file_.inputs = file_.inputs, larger.file_.is_fp64 = file_.is_fp64;
    larger.is_jacobian_ = true;
    larger.read_counts();
    larger.read_program();
    cursor_.require(larger.widths_.back() == int64_t(widths_.back()) * (1 + count),
                    "its Jacobian has the wrong size");
    larger.file_.score_steps = larger.reads_.back().buffers[0];  // it picks the scores first
    file_.with_jacobian = std::make_unique<ModelFile>(std::move(larger.file_));
  }

  void read_weights(Step& step) {
    weights_ += int64_t(step.inputs) * step.outputs;
    if (is_jacobian_) {
      require_within(weights_, MAX_MULTIPLY_ADDS, "multiply-adds");
      const int index = int(file_.steps.size());
      if (const int first = cursor_.take_int(0, index, "a step shares a later one's weights");
          first < index) {
        const Step& owner = file_.steps[first];
        cursor_.require(owner.operation == Operation::dense && owner.inputs == step.inputs &&
                            owner.outputs == step.outputs,
                        "a step shares weights of another shape");
        step.constants = owner.constants;
        return;
      }
    } else {
      require_within(++layers_, MAX_LAYERS, "dense layers");
      require_within(weights_, MAX_WEIGHTS, "weights");
    }
    read_constants(size_t(step.inputs + 1) * step.outputs);
  }

  void read_step() {
    Step step = {};
    const int last_buffer = int(widths_.size()) - 1;
    step.operation = Operation(cursor_.take_int(0, int(Operation::normalise), "an unknown step"));
    const bool is_dense = step.operation == Operation::dense;
    const bool has_function = is_dense || step.operation == Operation::activate;
    const Function last = is_format_1_ ? Function::to_bfloat16 : Function::saturate;
    const int least = has_function && !is_dense, most = has_function * int(last);
    step.function = Function(cursor_.take_int(least, most, "an unknown function"));
    step.source = cursor_.take_int(0, last_buffer, "a step reads a later one");
    step.other = cursor_.take_int(0, last_buffer, "a step reads a later one");
    step.outputs = cursor_.take_count(MAX_WIDTH, "values in one step");
    step.inputs = widths_[step.source], step.other_inputs = widths_[step.other];
    step.a = cursor_.take<double>(), step.b = cursor_.take<double>();
    cursor_.require(has_sound_widths(step), "a step's widths disagree");
    require_within(values_ += step.outputs, MAX_VALUES, "values over all steps");

    std::vector<double>& constants = file_.constants;
    const size_t first_new = constants.size();
    step.constants = int(first_new);
    StepReads reads = {{step.source, step.other}, {}};
    if (is_dense) {
      read_weights(step);
    } else if (step.operation == Operation::scale) {
      read_constants(3 * step.outputs);
      const auto factors = constants.end() - 2 * step.outputs;
      if (file_.is_fp64 && std::any_of(factors, factors + step.outputs, is_below_float))
        file_.fits_fp32 = false;
    } else if (step.operation == Operation::pick) {
      reads = read_picks(step.outputs);
      constants.resize(constants.size() + step.outputs);
    }
    double largest = file_.is_fp64 ? DBL_MAX : FLT_MAX;
    if (step.function == Function::saturate) largest = HUGE_VAL;
    bool is_finite = std::fabs(step.a) <= largest && std::fabs(step.b) <= largest;
    for (size_t at = first_new; at < constants.size(); ++at) {
      is_finite &= std::isfinite(constants[at]);
      file_.fits_fp32 &= std::fabs(constants[at]) <= FLT_MAX;
    }
    cursor_.require(is_finite, "a constant is not finite");
    file_.steps.push_back(step), reads_.push_back(std::move(reads));
    widths_.push_back(step.outputs);
  }

  void read_constants(size_t count) {
    if (file_.is_fp64) return cursor_.append<double>(file_.constants, count);
    cursor_.append<float>(file_.constants, count);
  }

  StepReads read_picks(int outputs) {
    StepReads reads;
    cursor_.append<int32_t>(reads.buffers, outputs);
    cursor_.append<int32_t>(reads.columns, outputs);
    for (int j = 0; j < outputs; ++j) {
      const uint32_t buffer = reads.buffers[j], column = reads.columns[j];
      cursor_.require(buffer < widths_.size() && column < uint32_t(widths_[buffer]),
                      "a step picks a value that does not exist");
    }
    return reads;
  }

  void read_probe() {
    Probe& probe = file_.probes.emplace_back();
    cursor_.append<float>(probe.row, file_.inputs);
    cursor_.append<double>(probe.scores, widths_.back());
    probe.in_fp32 = read_allowed();
    probe.in_bf16 = read_allowed();
    probe.in_fp64 = file_.is_fp64 ? read_allowed() : probe.in_fp32;
  }

  Probe::Allowed read_allowed() {
    Probe::Allowed allowed;
    cursor_.append<double>(allowed.errors, widths_.back());
    allowed.label = cursor_.take<int32_t>();
    return allowed;
  }

  // As buffer_offsets and only_readers do in mpiinfer/backends/program.py. The file holds no
  // places, so that none has to be trusted.
  void place_buffers() {
    const int step_count = int(file_.steps.size());
    std::vector<int> last_reader(step_count + 1, -1);
    for (int index = 0; index < step_count; ++index)
      for (const int buffer : reads_[index].buffers) last_reader[buffer] = index;

    std::vector<int> offsets = {0};
    std::map<int, int> live = {{0, 0}};  // buffers, by offset
    for (int index = 0; index < step_count; ++index) {
      Step& step = file_.steps[index];
      const bool is_dense = step.operation == Operation::dense;
      const bool is_pick = step.operation == Operation::pick;
      file_.only_readers.push_back(is_dense && step.source == index &&
                                   last_reader[index] == index && index != file_.label_steps);
      const bool is_in_place = !is_dense && !is_pick && last_reader[step.source] == index &&
                               step.inputs == step.outputs;
      step.target = is_in_place ? offsets[step.source] : lowest_gap(live, step.outputs);
      step.source = offsets[step.source], step.other = offsets[step.other];
      const StepReads& reads = reads_[index];
      for (size_t j = 0; j < reads.columns.size(); ++j)
        file_.constants[step.constants + j] = offsets[reads.buffers[j]] + reads.columns[j];
      for (auto each = live.begin(); each != live.end();)
        each = last_reader[each->second] > index ? std::next(each) : live.erase(each);
      live[step.target] = index + 1;
      offsets.push_back(step.target);
    }
  }

  int lowest_gap(const std::map<int, int>& live, int width) const {
    int start = 0;
    for (const auto& [offset, buffer] : live) {
      if (start + width <= offset) break;
      start = offset + widths_[buffer];
    }
    return start;
  }

  Cursor& cursor_;
  bool is_format_1_, is_jacobian_ = false;
  int step_count_ = 0, probe_count_ = 0;
  ModelFile file_ = {};
  std::vector<int> widths_;  // by buffer: the row, and then each step's outputs
  std::vector<StepReads> reads_;
  int64_t layers_ = 0, weights_ = 0, values_ = 0;
};

}  // namespace

void check_model_header(std::string_view header, uint64_t file_bytes) {
  const std::string again = "; copy or export it again";
  if (header.substr(0, MAGIC.size()) != MAGIC.substr(0, header.size()))
    throw BadModelFile("it is not an exported network; make one with "
                       "`mpiinfer export MODEL -o FILE.mpiinfer`");
  const std::string has = "it has " + std::to_string(file_bytes) + " bytes";
  if (header.size() < MODEL_HEADER_BYTES) throw BadModelFile("it is cut short: " + has + again);
  Cursor cursor(header, MAGIC.size());
  const uint32_t version = cursor.take<uint32_t>();
  cursor.require(version != 0, "it has no version");
  if (version > VERSION)
    throw BadModelFile("it is in format " + std::to_string(version) + ", and this release reads " +
                       std::to_string(VERSION) + "; upgrade mpiinfer, or export it with this one");
  cursor.take<uint32_t>();  // the checksum
  const uint64_t stated = cursor.take<uint64_t>();
  const uint64_t max_mib = version == 2 ? 2 * MAX_FILE_MIB : MAX_FILE_MIB;
  if (file_bytes > max_mib << 20)
    throw BadModelFile("it is larger than the limit of " + std::to_string(max_mib) +
                       " MiB; use a smaller model");
  if (file_bytes != stated)
    throw BadModelFile((file_bytes < stated ? "it is cut short: " : "it is too long: ") + has +
                       ", and should have " + std::to_string(stated) + again);
}

ModelFile parse_model_file(std::string_view bytes) {
  check_model_header(bytes.substr(0, MODEL_HEADER_BYTES), bytes.size());
  constexpr size_t CHECKSUM_AT = 12;
  if (Cursor(bytes, CHECKSUM_AT).take<uint32_t>() != crc32(bytes.substr(CHECKSUM_AT + 4)))
    throw BadModelFile("it is corrupt: its checksum is wrong; copy or export it again");
  Cursor cursor(bytes, MODEL_HEADER_BYTES);
  return Parser(cursor, Cursor(bytes, MAGIC.size()).take<uint32_t>() == 1).parse();
}

}  // namespace mpiinfer
