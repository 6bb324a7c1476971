"""`explain`, and what it reads from compiled programs."""
