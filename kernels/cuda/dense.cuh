// A dense step of the fused kernel.
//
// The threads form GROUPS groups, which split the outputs. A thread holds ROWS rows of its group's
// outputs in registers, so a layer can overwrite its own input. Weights stream through two stages:
// the next chunk is copied while this one is used.

template <int COUNT>
using Floats = Vector<float, COUNT>;

// Packed weights are one line for each input, then a line of biases. A line is [quad][group][4].
// The last chunk is the lines left over, and the biases.
template <int INDEX>
struct Layer {
  static constexpr int IN = STEPS[INDEX].inputs, OUT = STEPS[INDEX].outputs;
  static constexpr int SOURCE = STEPS[INDEX].source, CONSTANTS = STEPS[INDEX].constants;
  static constexpr int GROUPS = PLANS[INDEX].groups, CHUNK = PLANS[INDEX].chunk;
  static constexpr bool IS_STREAMED = INDEX + 1 == STREAMED_STEPS;  // it reads the rows themselves
  static constexpr int MEMBERS = THREADS / GROUPS, ROWS = TILE_ROWS / MEMBERS;
  static constexpr int RUN = ROWS < 4 ? ROWS : 4;  // rows that lie side by side
  static constexpr int EACH = (OUT + GROUPS - 1) / GROUPS;
  static constexpr int LINE = (EACH + 3) / 4 * 4 * GROUPS;
  static constexpr int FULL_CHUNKS = IN / CHUNK, LEFT_OVER = IN % CHUNK;
  static_assert(CHUNK * LINE <= STAGE_FLOATS, "a chunk must fit its stage");

  // Neighbours share their rows, and next-but-one neighbours their weights. Either lets a warp's
  // 16-byte load take two cycles of shared memory, not four.
  static constexpr int PAIR = GROUPS > 1 ? 2 : 1;
  static __device__ __forceinline__ int group() {
    return threadIdx.x / (PAIR * MEMBERS) * PAIR + threadIdx.x % PAIR;
  }
  static __device__ __forceinline__ int first_row() { return threadIdx.x / PAIR % MEMBERS * RUN; }
  static __device__ __forceinline__ int columns(int chunk) {
    return chunk < FULL_CHUNKS ? CHUNK : LEFT_OVER;
  }
  // Nothing else is held while the rows stream in, so they take turns in two parts of the tile.
  static __device__ __forceinline__ int input_offset(int chunk) {
    return IS_STREAMED ? (chunk & 1) * CHUNK : SOURCE + chunk * CHUNK;
  }
};

template <class L>
__device__ __forceinline__ void copy_chunk(const Tile& tile, int chunk, int stage) {
  const int floats = (chunk < L::FULL_CHUNKS ? L::CHUNK : L::LEFT_OVER + 1) * L::LINE;
  const float* weights = tile.constants + L::CONSTANTS + chunk * L::CHUNK * L::LINE;
#pragma unroll
  for (int start = 0; start < L::CHUNK * L::LINE; start += 4 * THREADS) {
    const int at = start + 4 * threadIdx.x;
    if (at < floats) start_copy<16>(stage_at(stage) + at, weights + at);
  }
  if constexpr (L::IS_STREAMED)
    copy_inputs<L::CHUNK>(tile, chunk * L::CHUNK, L::columns(chunk), L::input_offset(chunk));
}

template <class L>
__device__ __forceinline__ void await_chunk(const Tile& tile, int chunk) {
  finish_copies();  // this thread's part of the chunk
  if constexpr (L::IS_STREAMED && STREAMED_STEPS == 2) {
    constexpr Step scaling = STEPS[0];
    scale_inputs<L::CHUNK>(tile, scaling, chunk * L::CHUNK, L::columns(chunk),
                           L::input_offset(chunk));
  }
  __syncthreads();  // this chunk has landed, and the chunk or step before it is done with
}

template <class L>
__device__ __forceinline__ void add_line(const float* line, const float (&x)[L::ROWS],
                                         float (&sums)[L::EACH][L::ROWS]) {
#pragma unroll
  for (int quad = 0; quad < L::EACH; quad += 4) {
    const Floats<4> weights = *(const Floats<4>*)(line + quad * L::GROUPS);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (quad + j < L::EACH) {
#pragma unroll
        for (int r = 0; r < L::ROWS; ++r)
          sums[quad + j][r] = fmaf(x[r], weights.at[j], sums[quad + j][r]);
      }
    }
  }
}

// Returns the line after the last one used.
template <class L, int LINES>
__device__ __forceinline__ const float* add_chunk(const Tile& tile, int chunk,
                                                  float (&sums)[L::EACH][L::ROWS]) {
  const float* line = stage_at(tile.stage) + 4 * L::group();
  const float* inputs = feature_at(L::input_offset(chunk)) + L::first_row();
#pragma unroll 4
  for (int k = 0; k < LINES; ++k) {
    float x[L::ROWS];
#pragma unroll
    for (int r = 0; r < L::ROWS; r += L::RUN) {
      const auto run = *(const Floats<L::RUN>*)(inputs + k * PITCH + r * L::MEMBERS);
#pragma unroll
      for (int i = 0; i < L::RUN; ++i) x[r + i] = run.at[i];
    }
    add_line<L>(line + k * L::LINE, x, sums);
  }
  return line + LINES * L::LINE;
}

template <class L>
__device__ __forceinline__ void store_outputs(const Step& step,
                                              const float (&sums)[L::EACH][L::ROWS]) {
  // A long function is applied in a loop afterwards: unrolled, it would flood the code cache.
  const bool is_short = step.function <= Function::leaky_relu;
  const int first = L::group() * L::EACH, count = L::OUT - first;
  float* outputs = feature_at(step.target + first) + L::first_row();
  auto run_at = [&](int j, int r) {
    return (Floats<L::RUN>*)(outputs + j * PITCH + r * L::MEMBERS);
  };
#pragma unroll
  for (int j = 0; j < L::EACH; ++j) {
#pragma unroll
    for (int r = 0; r < L::ROWS; r += L::RUN) {
      Floats<L::RUN> run;
#pragma unroll
      for (int i = 0; i < L::RUN; ++i)
        run.at[i] = is_short ? activate(step, sums[j][r + i]) : sums[j][r + i];
      if (j < count) *run_at(j, r) = run;
    }
  }
#pragma unroll 1
  for (int j = 0; !is_short && j < L::EACH && j < count; ++j) {
#pragma unroll
    for (int r = 0; r < L::ROWS; r += L::RUN) {
      Floats<L::RUN> run = *run_at(j, r);
#pragma unroll
      for (int i = 0; i < L::RUN; ++i) run.at[i] = activate(step, run.at[i]);
      *run_at(j, r) = run;
    }
  }
}

// Its first chunk is already on its way.
template <int INDEX>
__device__ __forceinline__ void run_dense(Tile& tile) {
  using L = Layer<INDEX>;
  float sums[L::EACH][L::ROWS] = {};
#pragma unroll 1
  for (int chunk = 0; chunk < L::FULL_CHUNKS; ++chunk) {
    await_chunk<L>(tile, chunk);
    copy_chunk<L>(tile, chunk + 1, tile.stage ^ 1);
    add_chunk<L, L::CHUNK>(tile, chunk, sums);
    tile.stage ^= 1;
  }
  await_chunk<L>(tile, L::FULL_CHUNKS);
  constexpr int NEXT = PLANS[INDEX].next_dense;
  if constexpr (NEXT > 0) copy_chunk<Layer<NEXT>>(tile, 0, tile.stage ^ 1);
  const float* biases = add_chunk<L, L::LEFT_OVER>(tile, L::FULL_CHUNKS, sums);
  float ones[L::ROWS];
#pragma unroll
  for (int r = 0; r < L::ROWS; ++r) ones[r] = 1.0f;
  add_line<L>(biases, ones, sums);
  tile.stage ^= 1;

  __syncthreads();  // no thread still reads what is overwritten next
  constexpr Step step = STEPS[INDEX];
  store_outputs<L>(step, sums);
}
