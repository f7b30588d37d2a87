// What the fused and the layer-by-layer kernels both do to one row.
#include "../checksum.h"

constexpr int THREADS = 256;

// 0 * x turns an infinity into NaN, so neither a bad input nor an overflow can hide behind
// the clamp: the row's outputs are then NaN, and one check at the end finds it.
__device__ __forceinline__ float relu(float x) { return fmaf(x, 0.0f, fmaxf(x, 0.0f)); }

// Turns the last layer's values, `stride` floats apart, into the row's label or scores. Stores
// them as result number `index` unless `results` is null, and returns their digest.
__device__ __forceinline__ Checksum finish_row(float* values, long long stride, int width,
                                               bool softmax, bool want_scores, unsigned* results,
                                               long long index) {
  int label = 0;
  float best = values[0], poison = 0.0f;
  for (int j = 0; j < width; ++j) {
    const float value = values[j * stride];
    poison = fmaf(value, 0.0f, poison);
    if (value > best) best = value, label = j;
  }
  const bool valid = poison == 0.0f;
  if (!want_scores) {  // softmax keeps the order of its inputs, so a label does not need it
    const unsigned word = valid ? label : -1;
    if (results) results[index] = word;
    return digest_word(0, word);
  }

  float scale = 1.0f;
  if (softmax) {
    float total = 0.0f, lost = 0.0f;  // compensated: a wide layer has many terms far below 1
    for (int j = 0; j < width; ++j) {
      const float power = expf(values[j * stride] - best);
      values[j * stride] = power;
      const float term = power - lost, sum = total + term;
      lost = (sum - total) - term;
      total = sum;
    }
    scale = __fdividef(1.0f, total);
  }
  Checksum digest = 0;
  for (int j = 0; j < width; ++j) {
    const unsigned word = valid ? __float_as_uint(values[j * stride] * scale) : 0x7FC00000u;
    if (results) results[index * width + j] = word;
    digest = digest_word(digest, word);
  }
  return digest;
}
