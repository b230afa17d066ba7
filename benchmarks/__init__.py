"""Benchmarks. Run all the timings with ``python -m benchmarks``."""
