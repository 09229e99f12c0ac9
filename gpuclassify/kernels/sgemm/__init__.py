"""The kernels around cuBLAS."""
