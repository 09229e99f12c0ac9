"""Benchmarks, the doctor, the demo's sample and a package's own test."""
