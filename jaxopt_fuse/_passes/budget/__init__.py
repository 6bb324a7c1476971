"""The `budget` pass: keep checkpoints of a differentiated loop instead of every step."""
