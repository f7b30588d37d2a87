// The kernel computes with infinities and NaN on purpose, and its bits depend on how it rounds.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace mpiinfer {

// While one lives, this thread and any that it starts trap on nothing, round to nearest and keep
// subnormals. The caller then gets its own settings back, and its own exception flags.
class DefaultFloatMode {
 public:
  DefaultFloatMode(const DefaultFloatMode&) = delete;

#if defined(__x86_64__)
  // <cfenv> would save the x87 unit too, which is slow and which nothing here uses.
  DefaultFloatMode() : saved_(_mm_getcsr()) {
    constexpr unsigned DEFAULT = 0x1F80, FLAGS = 0x3F;
    if ((saved_ & ~FLAGS) != DEFAULT) _mm_setcsr(DEFAULT);
  }
  ~DefaultFloatMode() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#else
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
#endif
};

// A sure classifier's derivatives are products of tiny shares, and some processors take twenty
// times as long over subnormal ones. So they count as 0 there, while the scores keep their bits.
static inline void flush_subnormals(bool is_on) {
#if defined(__x86_64__)
  constexpr uint32_t FLUSH = 0x8000;
  uint32_t mode;
  asm volatile("stmxcsr %0" : "=m"(mode));
  mode = is_on ? mode | FLUSH : mode & ~FLUSH;
  asm volatile("ldmxcsr %0" : : "m"(mode) : "memory");
#elif defined(__aarch64__)
  constexpr uint64_t FLUSH = 1 << 24;
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  asm volatile("msr fpcr, %0" : : "r"(is_on ? mode | FLUSH : mode & ~FLUSH) : "memory");
#else
  (void)is_on;
#endif
}

}  // namespace mpiinfer
