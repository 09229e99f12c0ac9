"""Reads HDF5."""
