"""Trains a model on images and their labels. It needs PyTorch."""
