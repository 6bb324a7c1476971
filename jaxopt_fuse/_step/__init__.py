"""The `jit` wrapper: arguments, packed state, donation and debug mode."""
