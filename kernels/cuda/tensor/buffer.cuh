// A buffer of one warp's rows, held in its registers.
//
// Four neighbouring lanes, a quad, share rows. Lane 4g + t has rows g, g + 8 and so on, and of
// every 8 columns, which make a strip, it has columns 2t and 2t + 1. The tensor cores both give
// sums and take operands in that layout, so nothing moves between one layer and the next.

constexpr unsigned WHOLE_WARP = 0xFFFFFFFFu;
constexpr int WARP_ROWS = TILE_ROWS / (THREADS / 32), ROWS = WARP_ROWS / 8;  // a lane's
static_assert(ROWS == 2 || ROWS == 4, "each lane of a quad finishes one row at most");

__device__ __forceinline__ int lane() { return threadIdx.x % 32; }
__device__ __forceinline__ int place() { return threadIdx.x % 4; }
__device__ constexpr int strips_of(int width) { return (width + 7) / 8; }

// A warp's own part of shared memory, for rows on their way in and for a row that it redoes.
__device__ __forceinline__ float* warp_room() {
  return shared_memory() + SHARED_FLOATS + threadIdx.x / 32 * WARP_FLOATS;
}

__device__ __forceinline__ int column_of(int strip, int side) {
  return 8 * strip + 2 * place() + side;
}

template <int WIDTH>
__device__ __forceinline__ bool is_real(int strip, int side) {
  return 8 * strip + 8 <= WIDTH || column_of(strip, side) < WIDTH;
}

// Two neighbouring values in 16 bits. Only fp16x3 has `rest`: what rounding took off them, times
// 2^11, so that it is no more often subnormal than `main` is.
struct Operand {
  unsigned main, rest;
};

__device__ __forceinline__ Operand operand_of(float low, float high) {
  const unsigned main = round_pair<IS_BF16, false>(low, high);
  if (!IS_SPLIT) return {main};
  float main_low, main_high;
  widen_fp16(main, main_low, main_high);
  return {main, round_pair<false, false>((low - main_low) * 0x1p11f, (high - main_high) * 0x1p11f)};
}

// A step fills in both forms, and the compiler drops whichever no later step reads.
// Past the width, `values` may hold anything, and `operands` hold 0.
template <int WIDTH_>
struct Buffer {
  static constexpr int WIDTH = WIDTH_, STRIPS = strips_of(WIDTH);
  float values[STRIPS][ROWS][2];
  Operand operands[STRIPS][ROWS];

  template <class Value>
  __device__ __forceinline__ void fill_strip(int strip, Value value) {
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      const float low = values[strip][row][0] = value(strip, row, 0);
      const float high = values[strip][row][1] = value(strip, row, 1);
      operands[strip][row] = operand_of(is_real<WIDTH>(strip, 0) ? low : 0.0f,
                                        is_real<WIDTH>(strip, 1) ? high : 0.0f);
    }
  }
};

template <int WIDTH, class Value>
__device__ __forceinline__ Buffer<WIDTH> make_buffer(Value value) {
  Buffer<WIDTH> buffer;
#pragma unroll
  for (int strip = 0; strip < strips_of(WIDTH); ++strip) buffer.fill_strip(strip, value);
  return buffer;
}

// Every lane of the quad gets the same bits.
template <class T, class Join>
__device__ __forceinline__ T join_quad(T value, Join join) {
  value = join(value, __shfl_xor_sync(WHOLE_WARP, value, 1));
  return join(value, __shfl_xor_sync(WHOLE_WARP, value, 2));
}

// Folds `term(strip, side)` over this lane's real columns.
template <int WIDTH, class T, class Term, class Join>
__device__ __forceinline__ T join_own(T total, Term term, Join join) {
#pragma unroll
  for (int strip = 0; strip < strips_of(WIDTH); ++strip) {
#pragma unroll
    for (int side = 0; side < 2; ++side)
      if (is_real<WIDTH>(strip, side)) total = join(total, term(strip, side));
  }
  return total;
}

struct Plus {
  template <class T>
  __device__ __forceinline__ T operator()(T a, T b) const { return a + b; }
};

struct Larger {  // skips a NaN
  __device__ __forceinline__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

template <int WIDTH>
__device__ __forceinline__ float row_largest(const Buffer<WIDTH>& buffer, int row) {
  auto value = [&](int strip, int side) { return buffer.values[strip][row][side]; };
  return join_quad(join_own<WIDTH>(-3.40282347e38f, value, Larger{}), Larger{});
}

template <int NUMBER>
struct Constant {
  static constexpr int VALUE = NUMBER;
};

// Calls `action(Constant<i>{})` for each i from FIRST up to END.
template <int FIRST, int END, class Action>
__device__ __forceinline__ void for_each_constant(Action action) {
  if constexpr (END - FIRST == 1) action(Constant<FIRST>{});
  if constexpr (END - FIRST > 1) {
    for_each_constant<FIRST, (FIRST + END) / 2>(action);
    for_each_constant<(FIRST + END) / 2, END>(action);
  }
}

template <int NUMBER, class First, class... Rest>
__device__ __forceinline__ const auto& nth(const First& first, const Rest&... rest) {
  if constexpr (NUMBER == 0) return first;
  else return nth<NUMBER - 1>(rest...);
}
