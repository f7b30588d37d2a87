// Every step but a dense one, in fp32 on a warp's registers.

__device__ __forceinline__ float quick_sigmoid(float x) {
  return __fdividef(1.0f, 1.0f + __expf(-x));
}

// The unit's own way of taking off whole turns loses a digit for each power of ten.
__device__ __forceinline__ float within_a_turn(float x) {
  const float turns = rintf(x * 0.159154943f);
  return fmaf(turns, 1.74845560e-7f, fmaf(turns, -6.28318548f, x));
}

// The special-function unit is as exact as fp16, in a fraction of the unrolled code.
// That is not enough for fp16x3.
__device__ __forceinline__ float quick_curve(const Step& step, float x) {
  if (IS_SPLIT) return curve(step.function, x, float(step.a), float(step.b));
  switch (step.function) {
    case Function::elu:
      return x > 0.0f ? x : float(step.a) * (x > -0.01f ? fmaf(0.5f * x, x, x) : __expf(x) - 1.0f);
    case Function::tanh: return quick_tanh(x);
    case Function::sigmoid: return quick_sigmoid(x);
    case Function::gelu_tanh: return x * quick_sigmoid(gelu_tanh_argument(x));
    case Function::silu: return x * quick_sigmoid(x);
    case Function::softplus: {
      const float power = __expf(-fabsf(x));
      const float rest = power < 0.01f ? fmaf(-0.5f * power, power, power) : __logf(1.0f + power);
      return fmaxf(x, 0.0f) + rest;
    }
    case Function::sin: return __sinf(within_a_turn(x));
    case Function::cos: return __cosf(within_a_turn(x));
    default: return curve(step.function, x, float(step.a), float(step.b));
  }
}

template <int INDEX, int WIDTH>
__device__ __forceinline__ auto activate_buffer(const Buffer<WIDTH>& in, Doubts& doubts) {
  doubts.unless_finite(in);
  return make_buffer<WIDTH>([&](int strip, int row, int side) {
    constexpr Step step = STEPS[INDEX];
    return quick_curve(step, in.values[strip][row][side]);
  });
}

template <int INDEX, int WIDTH>
__device__ __forceinline__ auto scale_buffer(const Buffer<WIDTH>& in) {
  return make_buffer<WIDTH>([&](int strip, int row, int side) {
    constexpr Step step = STEPS[INDEX];
    const int column = is_real<WIDTH>(strip, side) ? column_of(strip, side) : 0;
    return scale(step, shared_memory(), column, in.values[strip][row][side]);
  });
}

template <int COLUMN, int WIDTH>
__device__ __forceinline__ float from_column(const Buffer<WIDTH>& in, int row) {
  return __shfl_sync(WHOLE_WARP, in.values[COLUMN / 8][row][COLUMN % 2], COLUMN % 8 / 2, 4);
}

template <int INDEX, int LEFT, int RIGHT>
__device__ __forceinline__ auto combine_buffers(const Buffer<LEFT>& left,
                                                const Buffer<RIGHT>& right) {
  constexpr int WIDTH = STEPS[INDEX].outputs;
  float single[ROWS] = {};  // a buffer that is 1 wide serves every column of the other
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    if constexpr (LEFT < WIDTH) single[row] = from_column<0>(left, row);
    if constexpr (RIGHT < WIDTH) single[row] = from_column<0>(right, row);
  }
  return make_buffer<WIDTH>([&](int strip, int row, int side) {
    constexpr Operation operation = STEPS[INDEX].operation;
    return combine(operation, LEFT < WIDTH ? single[row] : left.values[strip][row][side],
                   RIGHT < WIDTH ? single[row] : right.values[strip][row][side]);
  });
}

template <int INDEX, class... Buffers>
__device__ __forceinline__ auto pick_columns(const Buffers&... buffers) {
  constexpr int WIDTH = STEPS[INDEX].outputs;
  float picked[strips_of(WIDTH)][ROWS][2] = {};
  for_each_constant<0, WIDTH>([&](auto output) {
    constexpr int AT = decltype(output)::VALUE;
    constexpr Cell cell = PICKS[STEPS[INDEX].constants + AT];
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      const float value = from_column<cell.column>(nth<cell.buffer>(buffers...), row);
      if (place() == AT % 8 / 2) picked[AT / 8][row][AT % 2] = value;
    }
  });
  return make_buffer<WIDTH>([&](int strip, int row, int side) { return picked[strip][row][side]; });
}

template <int INDEX, int WIDTH>
__device__ __forceinline__ auto reduce_buffer(const Buffer<WIDTH>& in, Doubts& doubts) {
  constexpr Operation OPERATION = STEPS[INDEX].operation;
  constexpr float EPSILON = float(STEPS[INDEX].a);
  doubts.unless_finite(in);
  float centre[ROWS], factor[ROWS], shift[ROWS];
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    auto sum_of = [&](auto function) {
      auto term = [&](int strip, int side) { return function(in.values[strip][row][side]); };
      return join_quad(join_own<WIDTH>(0.0f, term, Plus{}), Plus{});
    };
    factor[row] = 1.0f, shift[row] = 0.0f;
    if constexpr (OPERATION == Operation::sum) {
      centre[row] = sum_of([](float x) { return x; });
    } else if constexpr (OPERATION == Operation::normalise) {
      const float mean = centre[row] = sum_of([](float x) { return x; }) * (1.0f / WIDTH);
      const float squares = sum_of([&](float x) { return (x - mean) * (x - mean); });
      factor[row] = rsqrtf(squares * (1.0f / WIDTH) + EPSILON);
      doubts.unless_finite(row, squares);
    } else {
      const float top = centre[row] = row_largest(in, row);
      if constexpr (OPERATION != Operation::largest) {
        const float total = sum_of([&](float x) { return __expf(x - top); });
        if constexpr (OPERATION == Operation::softmax) factor[row] = __fdividef(1.0f, total);
        else shift[row] = -logf(total);
      }
    }
  }
  return make_buffer<STEPS[INDEX].outputs>([&](int strip, int row, int side) {
    if (OPERATION == Operation::sum || OPERATION == Operation::largest) return centre[row];
    const float gap = in.values[strip][row][side] - centre[row];
    return fmaf(OPERATION == Operation::softmax ? __expf(gap) : gap, factor[row], shift[row]);
  });
}
