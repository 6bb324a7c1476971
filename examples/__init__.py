"""Runnable examples, the models they train, and the benchmarks."""
