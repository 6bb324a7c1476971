"""What `measure` and `publish` share: the sections of docs/benchmarks.md, and their results."""
