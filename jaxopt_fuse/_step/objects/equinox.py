"""Equinox modules, which keep settings such as a dropout rate as plain leaves."""

import functools
import sys
from collections.abc import Sequence

from jax.tree_util import PyTreeDef

from jaxopt_fuse._packing.packed import Packed


def inside_modules(treedef: PyTreeDef) -> Sequence[bool]:
    """For each leaf, whether it is part of a module."""
    equinox = sys.modules.get("equinox")
    return _inside(treedef, equinox.Module) if equinox else [False] * treedef.num_leaves


@functools.lru_cache(maxsize=32)
def _inside(treedef: PyTreeDef, container: type) -> Sequence[bool]:
    """For each leaf, whether a node of type `container` is above it."""
    flags: list[bool] = []
    pending = [treedef]
    while pending:
        part = pending.pop()
        kind, data = part.node_data() or (object, None)
        if kind is Packed and data is not None:
            plain = _inside(data.treedef, container)
            loose = [plain[index] for index in data.loose]
            is_flat = part.num_leaves == len(data.buckets) + len(loose)
            flags += [False] * len(data.buckets) + loose if is_flat else [False] * part.num_leaves
        elif kind is object or issubclass(kind, container):
            flags += [kind is not object] * part.num_leaves
        else:
            pending += reversed(part.children())
    return flags
