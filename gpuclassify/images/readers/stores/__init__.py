"""Arrays in chunks, which tensorstore reads from a folder, an archive or a URL: Zarr, N5 and precomputed."""
