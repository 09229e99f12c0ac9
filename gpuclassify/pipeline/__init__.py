"""Plan the work, then read, normalise, classify and write it."""
