"""The kernels of the `graph` engine."""
