"""Runs a step without compiling it, for `jax.disable_jit`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxopt_fuse._ir import Graph, Value
from jaxopt_fuse._step.call.signature import Arguments
from jaxopt_fuse._step.capture import (
    Capture,
    Part,
    find_layouts,
    flatten_each,
    locate,
    open_argument,
)
from jaxopt_fuse._step.repack import choose_layouts, rebuild


def run_eagerly(fun: Callable[..., Any], call: Arguments) -> Any:
    """Call `fun` on plain trees, and pack its result by structure, since there is no dataflow."""
    plain = call.map(lambda _, tree: open_argument(tree))
    flat = flatten_each(plain, call)
    leaves, treedef = jax.tree.flatten(plain.apply(fun))
    captured = Capture(
        Graph((), (), ()),
        [_describe(leaf) for argument, _ in flat.values() for leaf in argument],
        locate({key: structure for key, (_, structure) in flat.items()}),
        find_layouts(call),
        [_describe(leaf) for leaf in leaves],
        Part(0, treedef),
    )
    return rebuild(captured.result, leaves, choose_layouts(captured, None, {}))


def _describe(leaf: Any) -> Any:
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float | complex)
    return Value(jax.typeof(leaf)) if is_array else leaf
