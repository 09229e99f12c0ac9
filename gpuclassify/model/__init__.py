"""The network as frozen dataclasses, and one reader for each file format."""
