"""The headers that generated kernels include, and the compiler."""
