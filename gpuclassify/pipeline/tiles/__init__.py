"""From an open image to tiles of results."""
