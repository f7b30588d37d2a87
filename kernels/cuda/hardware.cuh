// Everything that only a GPU can do. The tests' CPU shim brings its own version of each.
#ifdef __CUDACC__

__device__ __forceinline__ float* shared_memory() {
  extern __shared__ __align__(16) float shared_floats[];
  return shared_floats;
}

// Starts a copy of 4 or 16 aligned bytes from global to shared memory.
template <int BYTES>
__device__ __forceinline__ void start_copy(float* to, const float* from) {
#if __CUDA_ARCH__ >= 800
  const unsigned shared = (unsigned)__cvta_generic_to_shared(to);
  const size_t global = __cvta_generic_to_global(from);
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(global) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared), "l"(global) : "memory");
#else
  if constexpr (BYTES == 16)
    *(float4*)to = *(const float4*)from;
  else
    *to = *from;
#endif
}

// Waits for this thread's copies. Other threads see them after the next barrier.
__device__ __forceinline__ void finish_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

#endif
