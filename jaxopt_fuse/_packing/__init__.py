"""Flat buffers that hold many leaves, and the rules for which leaf goes where."""
