/* Labels the rows on standard input, whose values have commas or spaces between them. */
#include <mpiinfer.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char** argv) {
  mpiinfer_model* model;
  if (mpiinfer_load(argc > 1 ? argv[1] : "model.mpiinfer", &model)) {
    fprintf(stderr, "%s\n", mpiinfer_last_error());
    return 1;
  }
  const int inputs = mpiinfer_inputs(model);
  float* row = malloc(inputs * sizeof(float));
  int filled = 0, status = !row;

  while (!status && scanf("%f ,", &row[filled]) == 1) {
    if (++filled < inputs) continue;
    filled = 0;
    int32_t best;
    if ((status = mpiinfer_classify(model, row, 1, &best)))
      fprintf(stderr, "%s\n", mpiinfer_last_error());
    else
      puts(best < 0 ? "invalid" : mpiinfer_label(model, best));
  }
  if (!status && (status = filled || !feof(stdin)))
    fprintf(stderr, "each row must have %d numbers\n", inputs);
  free(row);
  mpiinfer_free(model);
  return status;
}
