// The whole network in one kernel, for a tile of rows at a time.
//
// A tile's activations sit in shared memory as [feature][row]. The eight warps split a layer's
// outputs, and a lane holds ROWS_PER_LANE rows of its warp's outputs in registers, so each layer
// can overwrite its own input. Weights, and the first layer's inputs, stream through two stages:
// the next chunk is copied while this one is used.
//
// mpiinfer/engines/cuda/plan.py packs the weights, and defines ROWS_PER_LANE, STAGE_FLOATS,
// MIN_BLOCKS, OUTPUTS, SOFTMAX and LAYERS above this text.
#include "hardware.cuh"
#include "rows.cuh"

constexpr int WARPS = THREADS / 32;
constexpr int TILE_ROWS = 32 * ROWS_PER_LANE;
constexpr int PITCH = TILE_ROWS + 4;  // eight features of four rows then fill all 32 banks

template <int COUNT>
struct alignas(4 * COUNT) Floats {
  float at[COUNT];
};

// Packed weights are one line for each input, then a line of biases. A line has a slot for each
// warp, padded to 16 bytes. The last chunk is the lines left over, and the biases.
template <int INPUTS_, int OUTPUTS_, bool RELU_, int CHUNK_>
struct Layer {
  static constexpr int IN = INPUTS_, OUT = OUTPUTS_, CHUNK = CHUNK_;
  static constexpr bool RELU = RELU_;
  static constexpr int PER_WARP = (OUT + WARPS - 1) / WARPS;
  static constexpr int SLOT = (PER_WARP + 3) / 4 * 4;
  static constexpr int LINE = SLOT * WARPS;
  static constexpr int FULL_CHUNKS = IN / CHUNK, LEFT_OVER = IN % CHUNK;
  static_assert(CHUNK * LINE <= STAGE_FLOATS, "a chunk must fit its stage");
};

struct Tile {
  float* stages;
  float* activations;
  const float* next_weights;
  int stage;                             // holds the chunk that is used next
  const float* own_rows[ROWS_PER_LANE];  // the input rows that this thread copies from
};

template <class L>
__device__ __forceinline__ void copy_weights(Tile& tile, int chunk, int stage) {
  const int floats = (chunk < L::FULL_CHUNKS ? L::CHUNK : L::LEFT_OVER + 1) * L::LINE;
#pragma unroll
  for (int start = 0; start < L::CHUNK * L::LINE; start += 4 * THREADS) {
    const int at = start + 4 * threadIdx.x;
    if (at < floats)
      start_copy<16>(tile.stages + stage * STAGE_FLOATS + at, tile.next_weights + at);
  }
  tile.next_weights += floats;
}

// The activations are free until the first layer ends, so its inputs take turns in two parts.
template <class L>
__device__ __forceinline__ float* input_chunk(const Tile& tile, int chunk) {
  return tile.activations + (chunk & 1) * L::CHUNK * PITCH;
}

template <class L>
__device__ __forceinline__ void copy_inputs(const Tile& tile, int chunk) {
  const int columns = chunk < L::FULL_CHUNKS ? L::CHUNK : L::LEFT_OVER;
#pragma unroll
  for (int start = 0; start < L::CHUNK; start += 8) {
    const int column = start + threadIdx.x % 8;
    if (column < columns) {
#pragma unroll
      for (int r = 0; r < ROWS_PER_LANE; ++r)
        start_copy<4>(input_chunk<L>(tile, chunk) + column * PITCH + 32 * r + threadIdx.x / 8,
                      tile.own_rows[r] + chunk * L::CHUNK + column);
    }
  }
}

template <class L>
__device__ __forceinline__ void add_line(const float* line, const Floats<ROWS_PER_LANE>& x,
                                         float (&sums)[L::PER_WARP][ROWS_PER_LANE]) {
#pragma unroll
  for (int quad = 0; quad < L::SLOT; quad += 4) {
    const Floats<4> weights = *(const Floats<4>*)(line + quad);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (quad + j < L::PER_WARP) {
#pragma unroll
        for (int r = 0; r < ROWS_PER_LANE; ++r)
          sums[quad + j][r] = fmaf(x.at[r], weights.at[j], sums[quad + j][r]);
      }
    }
  }
}

// Returns the line after the last one used.
template <class L, bool FIRST, int LINES>
__device__ __forceinline__ const float* add_chunk(const Tile& tile, int chunk,
                                                  float (&sums)[L::PER_WARP][ROWS_PER_LANE]) {
  const float* line = tile.stages + tile.stage * STAGE_FLOATS + threadIdx.x / 32 * L::SLOT;
  const float* x =
      FIRST ? input_chunk<L>(tile, chunk) : tile.activations + chunk * L::CHUNK * PITCH;
  x += threadIdx.x % 32 * ROWS_PER_LANE;
#pragma unroll 4
  for (int k = 0; k < LINES; ++k)
    add_line<L>(line + k * L::LINE, *(const Floats<ROWS_PER_LANE>*)(x + k * PITCH), sums);
  return line + LINES * L::LINE;
}

template <class Next, class... Later>
__device__ __forceinline__ void copy_first_weights(Tile& tile, int stage) {
  copy_weights<Next>(tile, 0, stage);
}

// Runs layer L, whose first chunk is already on its way, and then the layers after it.
template <bool FIRST, class L, class... Later>
__device__ __forceinline__ void run_layers(Tile& tile) {
  float sums[L::PER_WARP][ROWS_PER_LANE] = {};
#pragma unroll 1
  for (int chunk = 0; chunk < L::FULL_CHUNKS; ++chunk) {
    finish_copies();
    __syncthreads();  // this chunk has landed, and the one before it is done with
    copy_weights<L>(tile, chunk + 1, tile.stage ^ 1);
    if constexpr (FIRST) copy_inputs<L>(tile, chunk + 1);
    add_chunk<L, FIRST, L::CHUNK>(tile, chunk, sums);
    tile.stage ^= 1;
  }
  finish_copies();
  __syncthreads();  // the same, for the last chunk
  if constexpr (sizeof...(Later) > 0) copy_first_weights<Later...>(tile, tile.stage ^ 1);
  const float* biases = add_chunk<L, FIRST, L::LEFT_OVER>(tile, L::FULL_CHUNKS, sums);
  Floats<ROWS_PER_LANE> values;
#pragma unroll
  for (int r = 0; r < ROWS_PER_LANE; ++r) values.at[r] = 1.0f;
  add_line<L>(biases, values, sums);
  tile.stage ^= 1;

  __syncthreads();  // no warp still reads what is overwritten next
#pragma unroll
  for (int j = 0; j < L::PER_WARP; ++j) {
    const int output = threadIdx.x / 32 * L::PER_WARP + j;
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) values.at[r] = L::RELU ? relu(sums[j][r]) : sums[j][r];
    if (output < L::OUT)
      ((Floats<ROWS_PER_LANE>*)(tile.activations + output * PITCH))[threadIdx.x % 32] = values;
  }
  if constexpr (sizeof...(Later) > 0) run_layers<false, Later...>(tile);
}

// Lanes past the end of the work go round to real rows too, and their results are dropped.
template <class L, class... Later>
__device__ __forceinline__ void run_tile(const float* weights, const float* rows,
                                         long long row_count, long long first) {
  Tile tile = {shared_memory(), shared_memory() + 2 * STAGE_FLOATS, weights, 0, {}};
#pragma unroll
  for (int r = 0; r < ROWS_PER_LANE; ++r)
    tile.own_rows[r] = rows + (first + 32 * r + threadIdx.x / 8) % row_count * L::IN;
  copy_weights<L>(tile, 0, 0);
  copy_inputs<L>(tile, 0);
  run_layers<true, L, Later...>(tile);
}

// Inference i reads row (first + i) % row_count. Its term is added to one of THREADS `checksums`.
extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    fused(const float* weights, const float* rows, long long row_count, long long first,
          long long count, int want_scores, int store, unsigned* results, Checksum* checksums) {
  Checksum checksum = 0;
  for (long long start = (long long)blockIdx.x * TILE_ROWS; start < count;
       start += (long long)gridDim.x * TILE_ROWS) {
    run_tile<LAYERS>(weights, rows, row_count, first + start);
    __syncthreads();  // the outputs are all there
    const long long index = start + threadIdx.x;
    if (threadIdx.x < TILE_ROWS && index < count) {
      float* outputs = shared_memory() + 2 * STAGE_FLOATS + threadIdx.x;
      const Checksum digest = finish_row(outputs, PITCH, OUTPUTS, SOFTMAX, want_scores,
                                         store ? results : nullptr, index);
      checksum += checksum_term((first + index) % row_count, digest);
    }
    __syncthreads();  // the outputs are done with, so the next inputs may land on them
  }
  if (threadIdx.x < TILE_ROWS) atomicAdd(checksums + threadIdx.x, checksum);
}
