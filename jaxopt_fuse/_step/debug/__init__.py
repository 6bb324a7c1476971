"""Running a step without compiling it, for `debug=True` and `jax.disable_jit`."""
