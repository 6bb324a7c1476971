"""From a Python call to a compiled program: signatures, static leaves, shardings and the cache."""
