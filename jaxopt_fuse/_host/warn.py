"""Warnings that point at the user's line, however deep inside JAX they arise."""

import inspect
import warnings

_LIBRARIES = "jax", "jaxlib", "jaxopt_fuse"


def warn_caller(message: str) -> None:
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").split(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
