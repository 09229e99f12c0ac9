"""Engines turn a tile of pixels into class probabilities. `choose` says which one suits a model."""
