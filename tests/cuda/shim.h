// What a CUDA kernel's source needs to run on the CPU. shim.cpp runs its threads.
// It includes next to nothing, because it is compiled again for every network.
#include <math.h>

#define __device__
#define __global__
#define __noinline__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __syncthreads() shim::wait_for_block(__LINE__)
#define __syncwarp() shim::exchange(__LINE__, nullptr, 0)

struct Index {
  unsigned x, y;
};
extern Index threadIdx, blockIdx, gridDim;

namespace shim {

using Lanes = const unsigned (*)[8];  // the words that each lane of the warp gave

extern float* shared;
[[noreturn]] void fail(const char* message, const char* detail = "");
void wait_for_block(int line);
Lanes exchange(int line, const void* words, int bytes);
void start_copy(float* to, const float* from, int bytes);
void finish_copies();
unsigned rounded(float value, bool is_bf16);
float widened(const unsigned* words, int element, bool is_bf16);
void multiply(float* upper, float* lower, const unsigned* a_and_b, int depth, bool is_bf16);
void* read_array(const char* word, bool is_written);
long long read_number(const char* word);
void check_type(const char* allowed, const char* given);
void run_grid(char** launch, void (*thread_body)(void*), void* call);

// The NumPy type that each kernel parameter must be given as. Results are raw 32-bit words.
template <class T> constexpr const char* numpy_types = nullptr;
template <> constexpr const char* numpy_types<int> = " int32 ";
template <> constexpr const char* numpy_types<long long> = " int64 ";
template <> constexpr const char* numpy_types<const int*> = " int32[] ";
template <> constexpr const char* numpy_types<const float*> = " float32[] ";
template <> constexpr const char* numpy_types<float*> = " float32[] ";
template <> constexpr const char* numpy_types<const double*> = " float64[] ";
template <> constexpr const char* numpy_types<double*> = " float64[] ";
template <> constexpr const char* numpy_types<const unsigned*> = " uint32[] ";
template <> constexpr const char* numpy_types<unsigned*> = " int32[] uint32[] float32[] float64[] ";
template <> constexpr const char* numpy_types<unsigned short*> = " uint16[] ";
template <> constexpr const char* numpy_types<unsigned long long*> = " uint64[] ";

template <class T> T parse(const char* word, T) { return read_number(word); }
template <class T> T* parse(const char* word, T*) { return (T*)read_array(word, true); }
template <class T> T* parse(const char* word, const T*) { return (T*)read_array(word, false); }

// An argument is two words: its type between spaces, and its value or the file that holds it.
template <class T>
T read_argument(char** words) {
  check_type(numpy_types<T>, words[0]);
  return parse(words[1], T{});
}

// `words`: grid x and y, threads, shared bytes, thread order, and then the arguments.
template <class... Parameters>
int launch(void (*kernel)(Parameters...), int word_count, char** words) {
  if (word_count != 5 + 2 * int(sizeof...(Parameters))) fail("wrong number of arguments");
  char** next = words + 3;
  struct WithArguments {  // braces, unlike a call's brackets, are evaluated in order
    WithArguments(void (*kernel)(Parameters...), char** launch, Parameters... arguments) {
      auto call = [&] { kernel(arguments...); };
      run_grid(launch, [](void* it) { (*(decltype(call)*)it)(); }, &call);
    }
  };
  WithArguments{kernel, words, read_argument<Parameters>(next += 2)...};
  return 0;
}

template <class T>
T from_lane(unsigned mask, T value, int lane) {
  if (mask != 0xFFFFFFFFu) fail("only whole warps are modelled");
  __builtin_memcpy(&value, exchange(0, &value, sizeof value)[lane], sizeof value);
  return value;
}

}  // namespace shim

// CUDA's own functions.

template <class T>
T __shfl_sync(unsigned mask, T value, int lane, int width = 32) {
  return shim::from_lane(mask, value, threadIdx.x % 32 / width * width + lane % width);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return shim::from_lane(mask, value, (threadIdx.x ^ bits) % 32);
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
  const shim::Lanes lanes = shim::exchange(0, &vote, sizeof vote);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= unsigned(lanes[lane][0] != 0) << lane;
  return votes & mask;
}

inline void atomicAdd(unsigned long long* sum, unsigned long long term) { *sum += term; }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline float __fdividef(float a, float b) { return a / b; }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }
#define rsqrt(x) (1 / sqrt(x))
#define rsqrtf(x) (1 / sqrtf(x))
#define __expf expf
#define __logf logf
#define __sinf(x) float(sin(2 * M_PI * ((x) * 0.15915494f)))  // a card takes turns, in fp32
#define __cosf(x) float(cos(2 * M_PI * ((x) * 0.15915494f)))

// kernels/cuda/hardware.cuh

inline float* shared_memory() { return shim::shared; }
inline void finish_copies() { shim::finish_copies(); }

template <int BYTES>
void start_copy(float* to, const float* from) {
  shim::start_copy(to, from, BYTES);
}

// kernels/cuda/tensor/mma.cuh

template <bool BF16, bool RELU>
unsigned round_pair(float low, float high) {
  return shim::rounded(RELU && low <= 0 ? 0 : low, BF16) |
         shim::rounded(RELU && high <= 0 ? 0 : high, BF16) << 16;
}

inline void widen_fp16(unsigned pair, float& low, float& high) {
  low = shim::widened(&pair, 0, false), high = shim::widened(&pair, 1, false);
}

inline unsigned multiply_fp16(unsigned pair, unsigned factors) {
  float a, b, x, y;
  widen_fp16(pair, a, b), widen_fp16(factors, x, y);
  return round_pair<false, false>(a * x, b * y);
}

template <bool BF16>
void multiply_16(float (&upper)[2], float (&lower)[2], unsigned a0, unsigned a1, unsigned a2,
                 unsigned a3, unsigned b0, unsigned b1) {
  const unsigned a_and_b[] = {a0, a1, a2, a3, b0, b1};
  shim::multiply(upper, lower, a_and_b, 16, BF16);
}

template <bool BF16>
void multiply_8(float (&upper)[2], float (&lower)[2], unsigned a0, unsigned a1, unsigned b0) {
  const unsigned a_and_b[] = {a0, a1, b0};
  shim::multiply(upper, lower, a_and_b, 8, BF16);
}

// Cut to 12 bits, so that the tests meet an error as large as the card's.
inline float quick_tanh(float x) { return __uint_as_float(__float_as_uint(tanhf(x)) & ~0xFFFu); }
