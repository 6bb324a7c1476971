"""Warnings that point at the user's line, however deep inside JAX they arise."""

import sys
import traceback
import warnings
from types import FrameType

_PLUMBING = "jax", "jaxlib", "jaxopt_fuse"


def warn_caller(message: str) -> None:
    packages = _callers()
    inside = (package in (*_PLUMBING, "optax", "equinox") for package in packages)
    level = next((depth for depth, is_inside in enumerate(inside) if not is_inside), len(packages))
    warnings.warn(message, RuntimeWarning, stacklevel=level + 1)


def is_called_by(package: str) -> bool:
    """Whether the nearest caller outside JAX and this library belongs to `package`."""
    return next((name for name in _callers() if name not in _PLUMBING), None) == package


def package_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _callers() -> list[str]:
    """The package of each frame, from that of the function which calls this one outwards."""
    return [package_of(frame) for frame, _ in traceback.walk_stack(sys._getframe(1))]
