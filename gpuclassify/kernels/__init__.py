"""CUDA sources, each with a launcher that packs its weights and picks its shapes."""
