// The kernel computes with infinities and NaN on purpose, and its bits depend on how it rounds.
#pragma once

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

}  // namespace mpiinfer
