"""Which line of the user's code a node came from."""

import os
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jaxopt_fuse._ir.graph import Node

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_JAX = os.path.dirname(jax.__file__) + os.sep
_INSTALLED = f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}"


def source_line(node: Node) -> str:
    """`file:line` of the innermost frame that is not in a library, or "" if there is none."""
    for frame in _frames(node):
        if not _is_installed(name := frame.file_name):
            return f"{_notebook_cell(name) or name}:{frame.line_num}"
    return ""


def is_written_by_user(node: Node) -> bool:
    """Whether the user's own code asked JAX for `node`, with no other library between them."""
    names = (frame.file_name for frame in _frames(node))
    caller = next((name for name in names if not name.startswith(_JAX)), None)
    return caller is not None and not _is_installed(caller)


def _frames(node: Node) -> Iterator[Any]:
    """From the innermost outwards, without ours and Python's own."""
    traceback = node.origin.source.traceback
    standard_library = sysconfig.get_path("stdlib")
    frames: Sequence[Any] = () if traceback is None else traceback.frames
    for frame in frames:
        name = frame.file_name
        is_pythons = name.startswith((standard_library, "<frozen ")) and not _is_installed(name)
        if not (is_pythons or name.startswith(_OURS)):
            yield frame


def _is_installed(file: str) -> bool:
    return any(folder in file for folder in _INSTALLED)


def _notebook_cell(file: str) -> str | None:
    """IPython runs each cell under a made-up file name. Its tracebacks say `In[3]` instead."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    describe = getattr(getattr(shell, "compile", None), "format_code_name", None)
    label = describe(file) if describe else None
    return label[1] if label else None
