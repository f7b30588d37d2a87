// A network's steps as the CPU and CUDA kernels get them. mpiinfer/backends/program.py writes
// them, and mpiinfer/model/steps.py says what each one computes.
//
// Every step turns a NaN or an infinity in its input into one in its output, so that one check
// at the end finds a bad input or an overflow. Where a function could hide one, `x - x` or
// `0 * x` is added: that is 0 for a finite x, and NaN for any other. `saturate` alone takes in an
// infinity, as the model that has it does.
#ifndef MPIINFER_STEPS_H
#define MPIINFER_STEPS_H

// .mpiinfer files store these numbers, so a new member goes last.
enum class Operation : int {
  dense, activate, scale, pick,
  add, subtract, multiply, divide, maximum, minimum, mask,
  sum, largest, softmax, log_softmax, normalise,  // these need the whole row
};

enum class Function : int {
  none, relu, leaky_relu, elu, clip, tanh, sigmoid, gelu, gelu_tanh, silu, softplus,
  sin, cos, exp, log, erf, sqrt, abs, reciprocal, positive, to_float16, to_bfloat16,
  to_float32, saturate,
};

// `source`, `other` and `target` are offsets into a tile, counted in features.
struct Step {
  Operation operation;
  Function function;
  int inputs, source;
  int other_inputs, other;  // the second operand; one of 1 input serves every output
  int outputs, target;
  // Where its constants start. Scale: centres, factors, shifts. Pick: each output's offset, which
  // even a float holds exactly. Dense: whatever layout that kernel packs.
  int constants;
  double a, b;  // a function's parameters, or the epsilon of normalise
};

#endif
