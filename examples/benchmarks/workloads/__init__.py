"""One module per workload, each with a function `cases(tiny)` that yields `Case` objects."""
