"""The CUDA kernels' host side. CuPy is imported only by the modules that launch."""
