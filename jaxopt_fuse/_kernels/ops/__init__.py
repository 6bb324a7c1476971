"""Each operation of a step, as C expressions for one element of its result."""
