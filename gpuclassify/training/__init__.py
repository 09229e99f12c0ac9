"""Trains a model on images and their labels. No other package imports PyTorch."""
