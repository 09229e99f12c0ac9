"""The tensor-core kernels of patch models that are chains."""
