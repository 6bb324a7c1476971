"""Benchmarks: `python -m examples.benchmarks --help`."""
