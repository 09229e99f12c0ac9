"""Run a patch classifier over every pixel of microscopy images."""

__version__ = "0.1.0"
