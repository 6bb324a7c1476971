"""Arguments and results that are more than pytrees of arrays: flax nnx and equinox objects."""
