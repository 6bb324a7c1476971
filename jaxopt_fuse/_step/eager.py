"""Runs a step without compiling it, for `jax.disable_jit`."""

from collections.abc import Callable
from typing import Any

import jax

from jaxopt_fuse._ir import Graph, Value
from jaxopt_fuse._step.capture import Capture, Part, find_layouts, locate, open_argument
from jaxopt_fuse._step.repack import choose_layouts, rebuild
from jaxopt_fuse._step.signature import Arguments
from jaxopt_fuse._step.static import is_static


def run_eagerly(fun: Callable[..., Any], call: Arguments) -> Any:
    """Call `fun` on plain trees, and pack its result by structure, since there is no dataflow."""
    plain = call.map(lambda _, tree: open_argument(tree))
    trees = [
        given if is_static(given) else tree
        for tree, given in zip(plain.values(), call.values(), strict=True)
    ]
    flat = [jax.tree.flatten(tree, is_leaf=is_static) for tree in trees]
    leaves, treedef = jax.tree.flatten(fun(*plain.args, **plain.kwargs))
    captured = Capture(
        Graph((), (), ()),
        [_describe(leaf) for argument, _ in flat for leaf in argument],
        locate({key: pair[1] for (key, _), pair in zip(call.items(), flat, strict=True)}),
        find_layouts(call),
        [_describe(leaf) for leaf in leaves],
        Part(0, treedef),
    )
    return rebuild(captured.result, leaves, choose_layouts(captured, {}))


def _describe(leaf: Any) -> Any:
    is_array = hasattr(leaf, "dtype") or isinstance(leaf, int | float | complex)
    return Value(jax.typeof(leaf)) if is_array else leaf
