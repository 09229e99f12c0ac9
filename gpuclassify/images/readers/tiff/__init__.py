"""Reads TIFF and its dialects."""
