"""The host side of the tensor-core kernel, for fp16 and bf16. None of it needs CuPy."""
