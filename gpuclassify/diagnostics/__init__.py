"""Benchmarks, the doctor and the demo's sample."""
