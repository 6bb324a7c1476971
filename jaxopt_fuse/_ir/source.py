"""Which line of the user's code a node came from."""

import os
import sys
import sysconfig
from collections.abc import Sequence
from typing import Any

from jaxopt_fuse._ir.graph import Node

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSTALLED = f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}"


def source_line(node: Node) -> str:
    """`file:line` of the innermost frame that is not in a library, or "" if there is none."""
    traceback = node.origin.source.traceback
    standard_library = sysconfig.get_path("stdlib")
    frames: Sequence[Any] = () if traceback is None else traceback.frames
    for frame in frames:
        name = frame.file_name
        if name.startswith((_OURS, standard_library, "<frozen ")):
            continue
        if not any(folder in name for folder in _INSTALLED):
            return f"{_notebook_cell(name) or name}:{frame.line_num}"
    return ""


def _notebook_cell(file: str) -> str | None:
    """IPython runs each cell under a made-up file name. Its tracebacks say `In[3]` instead."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    describe = getattr(getattr(shell, "compile", None), "format_code_name", None)
    label = describe(file) if describe else None
    return label[1] if label else None
