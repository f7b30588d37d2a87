/* mpiinfer for C and C++: runs a network from `mpiinfer export` on the CPU.
 *
 * A function that can fail returns 0 on success. With any other value it has left a message for
 * mpiinfer_last_error, and written no result. None prints, aborts, or changes the floating-point
 * settings and flags. Any number of threads may use one model at once.
 */
#ifndef MPIINFER_H
#define MPIINFER_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct mpiinfer_model mpiinfer_model;

/* Reads a .mpiinfer file and checks the kernel against its probe rows. The model computes on the
 * calling thread, in its own precision: fp64 if it is a float64 model, and else fp32. After a
 * failure *model is NULL. */
int mpiinfer_load(const char* path, mpiinfer_model** model);

/* `precision` is "auto" for the model's own, "fp64", "fp32" or "bf16". Where bf16 cannot be used,
 * as with a Jacobian, the model computes in fp32, which mpiinfer_precision shows. A call with
 * enough rows shares them among up to `threads` threads. */
int mpiinfer_load_with(const char* path, const char* precision, int threads,
                       mpiinfer_model** model);

/* No other thread may still be using the model. NULL is allowed. */
void mpiinfer_free(mpiinfer_model* model);

/* The number of values in a row, and in its scores. For NULL they give 0. */
int mpiinfer_inputs(const mpiinfer_model* model);
int mpiinfer_outputs(const mpiinfer_model* model);

/* "fp64", "fp32" or "bf16". For NULL it gives "". */
const char* mpiinfer_precision(const mpiinfer_model* model);

/* The name of a class in UTF-8, or "" if there is no such class. It lasts as long as the model. */
const char* mpiinfer_label(const mpiinfer_model* model, int index);

/* rows[count][inputs] gives scores[count][outputs]. If a row or its scores hold NaN or an infinity,
 * all its scores are NaN; that is no failure. */
int mpiinfer_scores(const mpiinfer_model* model, const float* rows, int64_t count, float* scores);

/* Each row's class, counted from 0. It is -1 if the row, or the values that decide the class, hold
 * NaN or an infinity. */
int mpiinfer_classify(const mpiinfer_model* model, const float* rows, int64_t count,
                      int32_t* classes);

/* Where value j of row i lies, given a leading dimension `ld`. */
enum {
  MPIINFER_BY_ROW = 1,   /* at [i * ld + j] */
  MPIINFER_BY_COLUMN = 2 /* at [j * ld + i] */
};

/* The same for rows and scores in either order. Only fp64 keeps all the digits of doubles.
 * The scores may take the place of their rows, or lie in the gaps between them. */
int mpiinfer_scores_float(const mpiinfer_model* model, int order, const float* rows,
                          int64_t rows_ld, int64_t count, float* scores, int64_t scores_ld);
int mpiinfer_scores_double(const mpiinfer_model* model, int order, const double* rows,
                           int64_t rows_ld, int64_t count, double* scores, int64_t scores_ld);
int mpiinfer_classify_float(const mpiinfer_model* model, int order, const float* rows,
                            int64_t rows_ld, int64_t count, int32_t* classes);
int mpiinfer_classify_double(const mpiinfer_model* model, int order, const double* rows,
                             int64_t rows_ld, int64_t count, int32_t* classes);

/* For a file from `mpiinfer export --jacobian`: the scores, and their derivatives with respect to
 * the inputs of --wrt. jacobian[count][outputs][wrt_count] is written; in general, value
 * j = output * wrt_count + k of each row. A row with a derivative that is not finite is NaN
 * throughout. Neither result may overlap the rows or the other. */
int mpiinfer_jacobian(const mpiinfer_model* model, const float* rows, int64_t count, float* scores,
                      float* jacobian);
int mpiinfer_jacobian_float(const mpiinfer_model* model, int order, const float* rows,
                            int64_t rows_ld, int64_t count, float* scores, int64_t scores_ld,
                            float* jacobian, int64_t jacobian_ld);
int mpiinfer_jacobian_double(const mpiinfer_model* model, int order, const double* rows,
                             int64_t rows_ld, int64_t count, double* scores, int64_t scores_ld,
                             double* jacobian, int64_t jacobian_ld);

/* How many inputs the Jacobian has, or 0 with none; and the position of input k in a row, or -1. */
int mpiinfer_wrt_count(const mpiinfer_model* model);
int mpiinfer_wrt(const mpiinfer_model* model, int k);

/* Why the calling thread's latest failure happened, or "" if it has had none. */
const char* mpiinfer_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
