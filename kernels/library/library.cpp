// libmpiinfer. It checks all that a caller passes, and lets no exception out.
#pragma GCC visibility push(default)
#include "mpiinfer.h"
#pragma GCC visibility pop

#include <fcntl.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cinttypes>
#include <cstdarg>
#include <cstdio>
#include <system_error>

#include "../cpu/float_mode.h"
#include "../cpu/probes.h"
#include "../cpu/variants.h"

using namespace mpiinfer;

struct mpiinfer_model {
  std::unique_ptr<Runner> runner;
  int threads;
  bool has_classes;
  std::vector<std::string> labels;
  std::vector<int32_t> wrt;
  std::unique_ptr<Runner> with_jacobian;
};

namespace {

constexpr int FAILED = 1;
constexpr int MAX_THREADS = 4096;
constexpr int64_t MAX_SPAN = int64_t(1) << 48;  // in values: more than any memory holds

thread_local char last_error[1024];

[[gnu::format(printf, 1, 2), gnu::cold]] int fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(last_error, sizeof last_error, format, arguments);
  va_end(arguments);
  for (char* letter = last_error; *letter; ++letter)  // a caller will print it
    if (uint8_t(*letter) < ' ' || *letter == 0x7F) *letter = '?';
  return FAILED;
}

class InputFile {
 public:
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  explicit InputFile(const char* path) : fd_(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    if (fd_ < 0) throw_unreadable();
  }
  InputFile(const InputFile&) = delete;
  ~InputFile() { close(fd_); }

  size_t size() const {
    struct stat status;
    if (fstat(fd_, &status)) throw_unreadable();
    if (!S_ISREG(status.st_mode))
      throw BadModelFile("not an ordinary file; give the one that `mpiinfer export` wrote");
    return status.st_size;
  }

  std::string first_bytes(size_t most) const {
    std::string bytes(most, '\0');
    size_t count = 0;
    while (count < most) {
      const ssize_t got = pread(fd_, &bytes[count], most - count, count);
      if (got == 0) break;
      if (got > 0) count += got;
      if (got < 0 && errno != EINTR) throw_unreadable();
    }
    bytes.resize(count);
    return bytes;
  }

 private:
  [[noreturn]] static void throw_unreadable() {
    const std::string cause = std::generic_category().message(errno);
    throw BadModelFile("cannot read it (" + cause + "); check the path");
  }

  int fd_;
};

ModelFile read_model_file(const char* path) {
  const InputFile file(path);
  const size_t size = file.size();
  check_model_header(file.first_bytes(MODEL_HEADER_BYTES), size);
  return parse_model_file(file.first_bytes(size));
}

bool is_named(const char* given, const char* name) { return given && !strcasecmp(given, name); }

std::unique_ptr<Runner> runner_for(const ModelFile& file, const char* precision) {
  bool has_dense_step = false;
  for (const Step& step : file.steps) has_dense_step |= step.operation == Operation::dense;
  if (is_named(precision, "bf16") && has_dense_step && !file.with_jacobian) {
    try {
      if (const Variant* variant = choose_bf16(bf16_support()).variant)
        return checked_runner(file, *variant);
    } catch (const BadModelFile&) {
      // The model may not suit bf16. Whether the file and the processor are sound, fp32 will show.
    }
  }
  const bool in_fp64 = is_named(precision, "fp64") || (is_named(precision, "auto") && file.is_fp64);
  return checked_runner(file, *(in_fp64 ? fp64_variants() : fp32_variants()).front());
}

int fail_for_no_model() { return fail("the model is not loaded; check what mpiinfer_load gave"); }

// A tile's rows are all read before its results are written, so those may take their place.
bool is_in_place(const Matrix& rows, const Matrix& results) {
  const bool has_one_column = rows.columns == 1 || results.columns == 1;
  return rows.values == results.values && rows.type == results.type &&
         rows.row_stride == results.row_stride &&
         (has_one_column || rows.column_stride == results.column_stride);
}

int compute(const Runner& runner, const Work& work, int threads) {
  try {
    runner.run(work, threads);
  } catch (const std::bad_alloc&) {
    return fail("out of memory; free some, or use fewer threads");
  }
  return 0;
}

int run(const mpiinfer_model& model, const Matrix& rows, const Matrix& results) {
  const bool want_scores = results.type != ValueType::int32;
  const char* name = want_scores ? "scores" : "classes";
  if (!want_scores && !model.has_classes)
    return fail("the model has one output, so every row would get the same class; "
                "take its scores, and compare them with your threshold");
  if (rows.rows == 0) return 0;
  if (!rows.values || !results.values)
    return fail("%s is NULL; pass an array", rows.values ? name : "rows");
  if (may_overlap(rows, results) && !is_in_place(rows, results))
    return fail("the %s overlap the rows; give them an array of their own", name);
  return compute(*model.runner, {rows, 0, rows.rows, want_scores, false, results}, model.threads);
}

int check_has_jacobian(const mpiinfer_model* model) {
  if (!model) return fail_for_no_model();
  if (model->with_jacobian) return 0;
  return fail("the model's file has no Jacobian; write it with `mpiinfer export --jacobian`");
}

int run_jacobian(const mpiinfer_model& model, const Matrix& rows, const Matrix& scores,
                 const Jacobians& jacobian) {
  if (rows.rows == 0) return 0;
  if (!rows.values || !scores.values || !jacobian.first.values)
    return fail("%s is NULL; pass an array", !rows.values ? "rows" : scores.values ? "jacobian"
                                                                                   : "scores");
  bool overlaps = may_overlap(rows, scores);
  for (int64_t part = 0; part < jacobian.count; ++part) {
    const Matrix own = moved(jacobian.first, part * jacobian.stride);
    overlaps |= may_overlap(rows, own) || may_overlap(scores, own);
  }
  if (overlaps)
    return fail("the rows, the scores and the Jacobian overlap; give each an array of its own");
  return compute(*model.with_jacobian, {rows, 0, rows.rows, true, false, scores, jacobian},
                 model.threads);
}

template <class Value>
Matrix matrix_of(const Value* values, int order, int64_t rows, int64_t columns, int64_t ld) {
  const bool is_by_row = order == MPIINFER_BY_ROW;
  return {const_cast<Value*>(values), TYPE_OF<Value>, rows, columns, is_by_row ? ld : 1,
          is_by_row ? 1 : ld};
}

int check_leading_dimension(const char* name, int order, int64_t count, int width, int64_t ld) {
  const bool is_by_row = order == MPIINFER_BY_ROW;
  const int64_t least = is_by_row ? width : count, lines = is_by_row ? count : width;
  if (ld < least)
    return fail("%s is %" PRId64 ", but a %s has %" PRId64 " values; give at least that", name, ld,
                is_by_row ? "row" : "column", least);
  int64_t span;
  if (__builtin_mul_overflow(ld, lines, &span) || span > MAX_SPAN || ld > MAX_SPAN)
    return fail("count is %" PRId64 " and %s is %" PRId64 ", which no memory holds; pass both as "
                "int64_t", count, name, ld);
  return 0;
}

int check_rows(const mpiinfer_model* model, int order, int64_t rows_ld, int64_t count) {
  if (!model) return fail_for_no_model();
  if (order != MPIINFER_BY_ROW && order != MPIINFER_BY_COLUMN)
    return fail("order is %d; give MPIINFER_BY_ROW or MPIINFER_BY_COLUMN", order);
  if (count < 0) return fail("count is %" PRId64 "; give the number of rows", count);
  return check_leading_dimension("rows_ld", order, count, model->runner->inputs(), rows_ld);
}

template <class Value>
int jacobian_in_order(const mpiinfer_model* model, int order, const Value* rows, int64_t rows_ld,
                      int64_t count, Value* scores, int64_t scores_ld, Value* jacobian,
                      int64_t jacobian_ld) {
  if (check_has_jacobian(model) || check_rows(model, order, rows_ld, count)) return FAILED;
  const int inputs = model->runner->inputs(), outputs = model->runner->outputs();
  const int size = outputs * int(model->wrt.size());
  if (check_leading_dimension("scores_ld", order, count, outputs, scores_ld) ||
      check_leading_dimension("jacobian_ld", order, count, size, jacobian_ld))
    return FAILED;
  return run_jacobian(*model, matrix_of(rows, order, count, inputs, rows_ld),
                      matrix_of(scores, order, count, outputs, scores_ld),
                      {matrix_of(jacobian, order, count, size, jacobian_ld), 1, 0, false});
}

template <class Value, class Result>
int run_in_order(const mpiinfer_model* model, int order, const Value* rows, int64_t rows_ld,
                 int64_t count, Result* results, int64_t scores_ld) {
  if (check_rows(model, order, rows_ld, count)) return FAILED;
  const int inputs = model->runner->inputs(), outputs = model->runner->outputs();
  const Matrix given = matrix_of(rows, order, count, inputs, rows_ld);
  if (TYPE_OF<Result> == ValueType::int32)
    return run(*model, given, matrix_of(results, MPIINFER_BY_ROW, count, 1, 1));
  if (check_leading_dimension("scores_ld", order, count, outputs, scores_ld)) return FAILED;
  return run(*model, given, matrix_of(results, order, count, outputs, scores_ld));
}

}  // namespace

int mpiinfer_load(const char* path, mpiinfer_model** model) {
  return mpiinfer_load_with(path, "auto", 1, model);
}

int mpiinfer_load_with(const char* path, const char* precision, int threads,
                       mpiinfer_model** model) {
  if (!model) return fail("model is NULL; pass the address of a pointer");
  *model = nullptr;
  if (!path || !*path) return fail("the path is empty; name a .mpiinfer file");
  bool is_known = false;
  for (const char* name : {"auto", "fp64", "fp32", "bf16"}) is_known |= is_named(precision, name);
  if (!is_known)
    return fail("precision is '%.40s'; on a CPU, use 'auto', 'fp64', 'fp32' or 'bf16'",
                precision ? precision : "");
  if (threads < 1 || threads > MAX_THREADS)
    return fail("threads is %d; use 1 to %d", threads, MAX_THREADS);
  const DefaultFloatMode float_mode;
  try {
    ModelFile file = read_model_file(path);
    const bool has_classes = file.is_classifier || file.steps.back().outputs > 1;
    std::unique_ptr<Runner> runner = runner_for(file, precision), larger;
    if (file.with_jacobian) larger = checked_runner(*file.with_jacobian, runner->variant());
    *model = new mpiinfer_model{std::move(runner),      threads,             has_classes,
                                std::move(file.labels), std::move(file.wrt), std::move(larger)};
  } catch (const std::bad_alloc&) {
    return fail("%.700s: out of memory; free some, or use a smaller model", path);
  } catch (const std::exception& error) {
    return fail("%.700s: %s", path, error.what());
  }
  return 0;
}

void mpiinfer_free(mpiinfer_model* model) { delete model; }

int mpiinfer_inputs(const mpiinfer_model* model) { return model ? model->runner->inputs() : 0; }
int mpiinfer_outputs(const mpiinfer_model* model) { return model ? model->runner->outputs() : 0; }

const char* mpiinfer_precision(const mpiinfer_model* model) {
  if (!model) return "";
  const Variant& variant = model->runner->variant();
  return is_in_bf16(variant) ? "bf16" : variant.products == Products::fp64 ? "fp64" : "fp32";
}

const char* mpiinfer_label(const mpiinfer_model* model, int index) {
  return model && size_t(index) < model->labels.size() ? model->labels[index].c_str() : "";
}

int mpiinfer_scores(const mpiinfer_model* model, const float* rows, int64_t count, float* scores) {
  return run_in_order(model, MPIINFER_BY_ROW, rows, mpiinfer_inputs(model), count, scores,
                      mpiinfer_outputs(model));
}

int mpiinfer_classify(const mpiinfer_model* model, const float* rows, int64_t count,
                      int32_t* classes) {
  return run_in_order(model, MPIINFER_BY_ROW, rows, mpiinfer_inputs(model), count, classes, 0);
}

int mpiinfer_scores_float(const mpiinfer_model* model, int order, const float* rows,
                          int64_t rows_ld, int64_t count, float* scores, int64_t scores_ld) {
  return run_in_order(model, order, rows, rows_ld, count, scores, scores_ld);
}

int mpiinfer_scores_double(const mpiinfer_model* model, int order, const double* rows,
                           int64_t rows_ld, int64_t count, double* scores, int64_t scores_ld) {
  return run_in_order(model, order, rows, rows_ld, count, scores, scores_ld);
}

int mpiinfer_classify_float(const mpiinfer_model* model, int order, const float* rows,
                            int64_t rows_ld, int64_t count, int32_t* classes) {
  return run_in_order(model, order, rows, rows_ld, count, classes, 0);
}

int mpiinfer_classify_double(const mpiinfer_model* model, int order, const double* rows,
                             int64_t rows_ld, int64_t count, int32_t* classes) {
  return run_in_order(model, order, rows, rows_ld, count, classes, 0);
}

int mpiinfer_jacobian(const mpiinfer_model* model, const float* rows, int64_t count, float* scores,
                      float* jacobian) {
  const int outputs = mpiinfer_outputs(model);
  return jacobian_in_order(model, MPIINFER_BY_ROW, rows, mpiinfer_inputs(model), count, scores,
                           outputs, jacobian, outputs * mpiinfer_wrt_count(model));
}

int mpiinfer_jacobian_float(const mpiinfer_model* model, int order, const float* rows,
                            int64_t rows_ld, int64_t count, float* scores, int64_t scores_ld,
                            float* jacobian, int64_t jacobian_ld) {
  return jacobian_in_order(model, order, rows, rows_ld, count, scores, scores_ld, jacobian,
                           jacobian_ld);
}

int mpiinfer_jacobian_double(const mpiinfer_model* model, int order, const double* rows,
                             int64_t rows_ld, int64_t count, double* scores, int64_t scores_ld,
                             double* jacobian, int64_t jacobian_ld) {
  return jacobian_in_order(model, order, rows, rows_ld, count, scores, scores_ld, jacobian,
                           jacobian_ld);
}

int mpiinfer_wrt_count(const mpiinfer_model* model) { return model ? int(model->wrt.size()) : 0; }

int mpiinfer_wrt(const mpiinfer_model* model, int k) {
  return model && size_t(k) < model->wrt.size() ? model->wrt[k] : -1;
}

const char* mpiinfer_last_error(void) { return last_error; }

// The rest is for mpiinfer.f90 alone. Users compile their own copy of that, so it cannot change.

enum { FEATURES_FIRST = 1, FEATURES_LAST = 2 };

struct FortranArray {
  char* first;    // a(1, 1)
  char* next[2];  // a(2, 1) and a(1, 2), where they exist
  int64_t extents[2];
  int32_t rank;
  int32_t type;  // a ValueType, or -1 for reals of another size
};

// Returns false if the values are not a whole number of values apart, as in a packed record.
static bool describe(const FortranArray& array, int row_axis, Matrix& matrix) {
  const int64_t size = value_bytes(ValueType(array.type));
  int64_t bytes[2] = {0, 0};
  for (int axis : {0, 1})
    if (array.first && array.extents[axis] > 1) bytes[axis] = array.next[axis] - array.first;
  matrix = {array.first,          ValueType(array.type),  array.extents[row_axis],
            array.extents[!row_axis], bytes[row_axis] / size, bytes[!row_axis] / size};
  return bytes[0] % size == 0 && bytes[1] % size == 0;
}

static int describe_both(const mpiinfer_model* model, int layout, const FortranArray* features,
                         const FortranArray* results, Matrix& in, Matrix& out) {
  if (!model) return fail_for_no_model();
  if (layout != FEATURES_FIRST && layout != FEATURES_LAST)
    return fail("layout is %d; give MPIINFER_FEATURES_FIRST or MPIINFER_FEATURES_LAST", layout);
  if (features->type < 0 || results->type < 0)
    return fail("the arrays hold reals of neither 32 nor 64 bits; pass a copy in real64");
  const bool is_first = layout == FEATURES_FIRST;
  const bool want_scores = ValueType(results->type) != ValueType::int32;
  if (!describe(*features, is_first, in) || !describe(*results, is_first && want_scores, out))
    return fail("an array's values are not aligned; pass a copy");

  auto wrong_shape = [&](const char* name, const FortranArray& array, int64_t width) {
    if (array.rank == 1)
      return fail("%s has size %" PRId64 ", but the model needs %" PRId64 "; check its bounds",
                  name, array.extents[0], width);
    return fail("%s has shape (%" PRId64 ", %" PRId64 "), but with %s the model needs (%" PRId64
                ", %" PRId64 "); check the layout and the array's bounds",
                name, array.extents[0], array.extents[1],
                is_first ? "MPIINFER_FEATURES_FIRST" : "MPIINFER_FEATURES_LAST",
                is_first ? width : in.rows, is_first ? in.rows : width);
  };
  const int inputs = model->runner->inputs(), outputs = model->runner->outputs();
  if (in.columns != inputs) return wrong_shape("features", *features, inputs);
  if (want_scores && (out.rows != in.rows || out.columns != outputs))
    return wrong_shape("scores", *results, outputs);
  if (out.rows != in.rows)
    return fail("classes has size %" PRId64 ", but there are %" PRId64 " columns; "
                "give one for each", out.rows, in.rows);
  return 0;
}

extern "C" [[gnu::visibility("default")]] int mpiinfer_fortran_run(const mpiinfer_model* model,
                                                                   int layout,
                                                                   const FortranArray* features,
                                                                   const FortranArray* results) {
  Matrix in, out;
  return describe_both(model, layout, features, results, in, out) ? FAILED : run(*model, in, out);
}

// `plane` is the Jacobian's first two axes. Its third has `depth` planes, the second at `next`.
extern "C" [[gnu::visibility("default")]] int mpiinfer_fortran_jacobian(
    const mpiinfer_model* model, int layout, const FortranArray* features,
    const FortranArray* scores, const FortranArray* plane, int64_t depth, const char* next) {
  Matrix in, out, front;
  if (check_has_jacobian(model) || describe_both(model, layout, features, scores, in, out))
    return FAILED;
  const int64_t size = value_bytes(out.type), bytes = next ? next - plane->first : 0;
  if (!describe(*plane, 0, front) || bytes % size)
    return fail("an array's values are not aligned; pass a copy");
  const int64_t shape[] = {front.rows, front.columns, depth};
  const int64_t strides[] = {front.row_stride, front.column_stride, bytes / size};
  const int by_row = layout == FEATURES_FIRST ? 2 : 0;
  const int by_output = (by_row + 1) % 3, by_input = (by_row + 2) % 3;
  int64_t wanted[3];
  wanted[by_row] = in.rows, wanted[by_output] = out.columns, wanted[by_input] = model->wrt.size();
  if (!std::equal(shape, shape + 3, wanted)) {
    auto text = [&](const int64_t* sizes) {
      const std::string two = std::to_string(sizes[0]) + ", " + std::to_string(sizes[1]);
      return features->rank == 1 ? two : two + ", " + std::to_string(sizes[2]);
    };
    return fail("jacobian has shape (%s), but the model needs (%s); check the array's bounds",
                text(shape).c_str(), text(wanted).c_str());
  }
  Jacobians jacobian = {{front.values, out.type, in.rows, out.columns, strides[by_row],
                         strides[by_output]}, shape[by_input], strides[by_input], true};
  if (jacobian.stride == out.columns * jacobian.first.column_stride)  // they make one matrix
    jacobian.first.columns *= jacobian.count, jacobian.count = 1;
  return run_jacobian(*model, in, out, jacobian);
}
