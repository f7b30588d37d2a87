// A tile of rows in shared memory, as [feature][row], and how the inputs get there.

constexpr int PITCH = TILE_ROWS + 4;  // eight features of four rows then fill all 32 banks
constexpr int ROWS_A_COPY = THREADS / 8;

struct Tile {
  const float* constants;
  const float *rows, *rows_end;
  const float* own_row;  // the first of the input rows that this thread copies from
  int row_step;          // floats from one of those to the next, before going round
  int stage;             // holds the chunk of weights that is used next
};

__device__ __forceinline__ float* stage_at(int stage) {
  return shared_memory() + stage * STAGE_FLOATS;
}

__device__ __forceinline__ float* feature_at(int offset) { return stage_at(2) + offset * PITCH; }

// Calls `action(place, column)` on this thread's share of a few input columns, in one row.
template <int MOST, class Action>
__device__ __forceinline__ void each_own_column(int offset, int columns, int pass, Action action) {
  float* places = feature_at(offset + threadIdx.x % 8) + pass * ROWS_A_COPY + threadIdx.x / 8;
#pragma unroll
  for (int start = 0; start < MOST; start += 8)
    if (start + threadIdx.x % 8 < columns) action(places + start * PITCH, start + threadIdx.x % 8);
}

// Starts to copy `columns` input columns, from `first` on, to the features from `offset` on.
template <int MOST>
__device__ __forceinline__ void copy_inputs(const Tile& tile, int first, int columns, int offset) {
  const float* row = tile.own_row;
#pragma unroll 8
  for (int pass = 0; pass < TILE_ROWS / ROWS_A_COPY; ++pass) {
    each_own_column<MOST>(offset, columns, pass, [&](float* place, int column) {
      start_copy<4>(place, row + first + column);
    });
    row += tile.row_step;
    if (row >= tile.rows_end) row -= tile.rows_end - tile.rows;
  }
}

// A thread scales what it copied itself, and so needs no barrier first.
template <int MOST>
__device__ __forceinline__ void scale_inputs(const Tile& tile, const Step& step, int first,
                                             int columns, int offset) {
  each_own_column<MOST>(offset, columns, 0, [&](float* place, int column) {
    float values[TILE_ROWS / ROWS_A_COPY];
#pragma unroll
    for (int pass = 0; pass < TILE_ROWS / ROWS_A_COPY; ++pass)
      values[pass] = scale(step, tile.constants, first + column, place[pass * ROWS_A_COPY]);
#pragma unroll
    for (int pass = 0; pass < TILE_ROWS / ROWS_A_COPY; ++pass)
      place[pass * ROWS_A_COPY] = values[pass];
  });
}
