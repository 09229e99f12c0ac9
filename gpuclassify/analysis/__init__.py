"""Numbers from labels and results."""
