// From a warp's last buffer to labels or scores. The lane in place t answers for its row t.

struct Outcome {
  Checksum digest;  // of a label, the label itself
  bool is_in_doubt;
};

template <int WIDTH>
__device__ __forceinline__ Outcome choose_labels(const Buffer<WIDTH>& buffer, Doubts doubts) {
  doubts.unless_finite(buffer);
  int own = 0;
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    const float best = row_largest(buffer, row);
    int label = WIDTH;
#pragma unroll
    for (int at = 2 * strips_of(WIDTH) - 1; at >= 0; --at)  // a tie goes to the first
      if (is_real<WIDTH>(at / 2, at % 2) && buffer.values[at / 2][row][at % 2] == best)
        label = at / 2 * 8 + at % 2;
    label = doubts.marks[row] != 0.0f ? -1 : label + 2 * place();
    label = join_quad(label, [](int a, int b) { return a < b ? a : b; });
    if (place() == row) own = label;
  }
  return {digest_word(0, own), own < 0};
}

// DIGEST_BASE is odd, so a negative power of it exists, and is the power 2^64 higher.
__device__ constexpr Checksum digest_power(long long exponent) {
  Checksum power = 1, square = DIGEST_BASE;
  for (Checksum bits = exponent; bits; bits /= 2, square *= square)
    if (bits % 2) power *= square;
  return power;
}

// `results` is where the warp's first row goes. Only its first `stored` rows are written.
template <int WIDTH>
__device__ __forceinline__ Outcome store_scores(const Buffer<WIDTH>& buffer, Doubts doubts,
                                                unsigned* results, int stored) {
  // A digest is a polynomial in the words, so each lane can add up its own terms.
  constexpr int AFTER = WIDTH - 8 * strips_of(WIDTH) + 6;  // real columns after place 0's last
  constexpr Checksum GAP = digest_power(6), LAST_0 = digest_power(AFTER),
                     LAST_1 = digest_power(AFTER - 2), LAST_2 = digest_power(AFTER - 4),
                     LAST_3 = digest_power(AFTER - 6);
  const Checksum last = place() < 2 ? (place() ? LAST_1 : LAST_0) : place() < 3 ? LAST_2 : LAST_3;
  doubts.unless_finite(buffer);
  Outcome own = {};
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    const int in_warp = lane() / 4 + 8 * row;
    const bool is_in_doubt = doubts.has(row), is_stored = in_warp < stored && !is_in_doubt;
    Checksum digest = 0;
#pragma unroll
    for (int at = 0; at < 2 * strips_of(WIDTH); ++at) {
      const bool has_word = is_real<WIDTH>(at / 2, at % 2);
      const unsigned word = has_word ? __float_as_uint(buffer.values[at / 2][row][at % 2]) : 0;
      digest = digest_word(at % 2 ? digest : digest * GAP, word);
      if (has_word && is_stored) results[in_warp * WIDTH + column_of(at / 2, at % 2)] = word;
    }
    digest = join_quad(digest * last, Plus{});
    if (place() == row) own = {digest, is_in_doubt};
  }
  return own;
}
