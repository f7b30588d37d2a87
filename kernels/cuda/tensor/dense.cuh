// A dense step on the tensor cores.
//
// Its constants in shared memory are the biases, as [strip][place][4], and then the weights in
// pieces. A piece is its 8 x 8 blocks in the order of their use, as [block / 4][lane][block % 4].

__device__ constexpr int piece_words(int in_strips, int out_strips) {
  return (in_strips * out_strips + 3) / 4 * 128;
}

template <int INDEX>
__device__ __forceinline__ const unsigned* weights_of() {
  constexpr int START = STEPS[INDEX].constants + 16 * strips_of(STEPS[INDEX].outputs);
  return (const unsigned*)shared_memory() + START;
}

template <int INDEX, int STRIPS>
__device__ __forceinline__ void start_sums(int first, float (&sums)[STRIPS][ROWS][2]) {
  constexpr int START = STEPS[INDEX].constants;
  const auto* biases = (const Vector<float, 4>*)(shared_memory() + START) + place();
#pragma unroll
  for (int strip = 0; strip < STRIPS; ++strip) {
    const Vector<float, 4> twice = biases[4 * (first + strip)];  // as mma wants them
#pragma unroll
    for (int at = 0; at < 2 * ROWS; ++at) sums[strip][at / 2][at % 2] = twice.at[at % 4];
  }
}

template <int INS, int OUTS>
__device__ __forceinline__ void add_piece(const unsigned* piece, const unsigned (&x)[INS][ROWS],
                                          float (&sums)[OUTS][ROWS][2]) {
  Vector<unsigned, 4> blocks;
  auto block = [&](int number) {
    if (number % 4 == 0) blocks = ((const Vector<unsigned, 4>*)piece)[8 * number + lane()];
    return blocks.at[number % 4];
  };
#pragma unroll
  for (int k = 0; k + 1 < INS; k += 2) {
#pragma unroll
    for (int n = 0; n < OUTS; ++n) {
      const unsigned b0 = block(k * OUTS + 2 * n), b1 = block(k * OUTS + 2 * n + 1);
#pragma unroll
      for (int r = 0; r < ROWS; r += 2)
        multiply_16<IS_BF16>(sums[n][r], sums[n][r + 1], x[k][r], x[k][r + 1], x[k + 1][r],
                             x[k + 1][r + 1], b0, b1);
    }
  }
#pragma unroll
  for (int n = 0; n < OUTS * (INS % 2); ++n) {
    const unsigned b0 = block((INS - 1) * OUTS + n);
#pragma unroll
    for (int r = 0; r < ROWS; r += 2)
      multiply_8<IS_BF16>(sums[n][r], sums[n][r + 1], x[INS - 1][r], x[INS - 1][r + 1], b0);
  }
}

template <int INDEX, int STRIPS, int WIDTH>
__device__ __forceinline__ void finish_sums(int first, const float (&sums)[STRIPS][ROWS][2],
                                            Buffer<WIDTH>& out, Doubts& doubts) {
  // One operand that is not finite spoils every sum of its row, so any one of them shows it.
  // Only bf16 is large enough for a sum to overflow by itself.
#pragma unroll
  for (int at = 0; at < (IS_BF16 ? 2 * STRIPS : first == 0); ++at) {
#pragma unroll
    for (int row = 0; row < ROWS; ++row) doubts.unless_finite(row, sums[at / 2][row][at % 2]);
  }
#pragma unroll
  for (int strip = 0; strip < STRIPS; ++strip) {
    out.fill_strip(first + strip, [&](int, int row, int side) {
      constexpr Step step = STEPS[INDEX];
      return quick_curve(step, sums[strip][row][side]);
    });
    if constexpr (STEPS[INDEX].function == Function::relu) {  // rounding does it for nothing
#pragma unroll
      for (int row = 0; row < ROWS; ++row)
        out.operands[first + strip][row] =
            round_pair<IS_BF16, true>(sums[strip][row][0], sums[strip][row][1]);
    }
  }
}

// A piece is all the inputs of a few outputs, so few sums are held at once.
template <int INDEX, int INS>
__device__ __forceinline__ auto run_dense(const Buffer<INS>& in, Doubts& doubts) {
  if constexpr (MINDS_TINY_ROWS[INDEX]) {
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      auto size = [&](int strip, int side) { return fabsf(in.values[strip][row][side]); };
      doubts.if_tiny(row, join_own<INS>(0.0f, size, Larger{}));
    }
  }
  using Out = Buffer<STEPS[INDEX].outputs>;
  Out out;
  for_each_constant<0, (Out::STRIPS + PIECE_STRIPS - 1) / PIECE_STRIPS>([&](auto piece) {
    constexpr int NUMBER = decltype(piece)::VALUE, FIRST = NUMBER * PIECE_STRIPS;
    constexpr int LEFT = Out::STRIPS - FIRST;
    float sums[LEFT < PIECE_STRIPS ? LEFT : PIECE_STRIPS][ROWS][2];
    start_sums<INDEX>(FIRST, sums);
    add_piece(weights_of<INDEX>() + NUMBER * piece_words(strips_of(INS), PIECE_STRIPS),
              in.operands, sums);
    finish_sums<INDEX>(FIRST, sums, out, doubts);
  });
  return out;
}
