#include "variants.h"

#if defined(BUILDS_BF16) && defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace mpiinfer {

static std::vector<const Variant*> variants_in(bool fp64) {
  std::vector<const Variant*> variants;
#if defined(__x86_64__)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __builtin_cpu_supports("bmi");
  if (has_avx2 && __builtin_cpu_supports("avx512f"))
    variants.push_back(fp64 ? &avx512_fp64 : &avx512);
  if (has_avx2) variants.push_back(fp64 ? &avx2_fp64 : &avx2);
#elif defined(__aarch64__)
  variants.push_back(fp64 ? &neon_fp64 : &neon);
#endif
  variants.push_back(fp64 ? &baseline_fp64 : &baseline);
  return variants;
}

std::vector<const Variant*> fp64_variants() { return variants_in(true); }
std::vector<const Variant*> fp32_variants() { return variants_in(false); }

Bf16Support bf16_support() {
  Bf16Support support = {};
#if defined(BUILDS_BF16) && defined(__x86_64__)
  if (fp32_variants().front() != &avx512 || !__builtin_cpu_supports("avx512bw")) return support;
  constexpr unsigned AVX512_BF16 = 1 << 5, AMX_BF16_AND_TILE = 1 << 22 | 1 << 24;
  constexpr int REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;
  unsigned eax, ebx, ecx, edx;
  __cpuid_count(7, 1, eax, ebx, ecx, edx);
  support.has_vectors = eax & AVX512_BF16;
  support.is_amd = __builtin_cpu_is("amd");
  __cpuid_count(7, 0, eax, ebx, ecx, edx);
  support.has_amx = support.has_vectors && (edx & AMX_BF16_AND_TILE) == AMX_BF16_AND_TILE;
  support.may_use_amx = support.has_amx && !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
#endif
  return support;
}

#if defined(BUILDS_BF16)

std::vector<const Variant*> bf16_variants() {
  const Bf16Support support = bf16_support();
  std::vector<const Variant*> variants;
  if (support.may_use_amx) variants.push_back(&amx);
  if (support.has_vectors) variants.push_back(&avx512bf16);
  return variants;
}

// By the maker and not by a timing, so that ranks on like processors always choose alike.
Choice choose_bf16(const Bf16Support& support) {
  if (support.may_use_amx) return {&amx, nullptr};
  if (support.has_vectors && support.is_amd) return {&avx512bf16, nullptr};
  if (support.has_amx)
    return {nullptr, "the system refused AMX, which needs Linux 5.16 or later, and which a "
                     "hypervisor or sandbox may withhold"};
  if (support.has_vectors)
    return {nullptr, "this processor has no AMX, and its AVX512-BF16 is no faster than fp32"};
  return {nullptr, "bf16 needs a GPU's tensor cores, or a CPU with AMX or AMD's AVX512-BF16"};
}

#else

std::vector<const Variant*> bf16_variants() { return {}; }

Choice choose_bf16(const Bf16Support&) {
  return {nullptr, "on a CPU, bf16 needs a build for x86-64 Linux by GCC 11, Clang 12 or later"};
}

#endif

}  // namespace mpiinfer
