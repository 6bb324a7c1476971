"""The rewrites. Each maps a graph to one that computes the same, and records what it decided."""
