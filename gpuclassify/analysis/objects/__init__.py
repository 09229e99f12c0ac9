"""Finds, measures and matches the objects in label images of any size."""
