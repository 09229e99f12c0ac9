"""Where files lie, and how they land there whole."""
