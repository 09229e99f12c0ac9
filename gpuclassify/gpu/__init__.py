"""The two drivers, and the compile cache."""
