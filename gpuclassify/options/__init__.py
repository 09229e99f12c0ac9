"""The options that the command line and Python share, as one table. It is free of NumPy, so `--help` is quick."""
