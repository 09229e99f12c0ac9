"""One module for each subcommand: parse, call, print.

These modules import NumPy and the rest of the package inside their functions, so that `--help` stays quick.
"""
