"""Traces the user's function on plain trees, and keeps track of which value is which leaf."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.tree_util import PyTreeDef

from jaxopt_fuse._ir import Graph, Value, read
from jaxopt_fuse._packing.api import open_tree
from jaxopt_fuse._packing.layout import Layout
from jaxopt_fuse._packing.packed import is_packed
from jaxopt_fuse._step.mutation import require_no_lost_changes
from jaxopt_fuse._step.signature import Arguments, Key, Signature
from jaxopt_fuse._step.static import find_statics, is_static, show_statics


class Part(NamedTuple):
    """A subtree: its structure, and the position of its first leaf in the whole."""

    start: int
    treedef: PyTreeDef

    @property
    def leaves(self) -> range:
        return range(self.start, self.start + self.treedef.num_leaves)

    def children(self) -> Iterator["Part"]:
        """Those that have leaves."""
        start = self.start
        for child in self.treedef.children():
            if child.num_leaves:
                yield Part(start, child)
            start += child.num_leaves

    def walk(self) -> Iterator[tuple[int, "Part"]]:
        """This part and all inside it, each with its depth, outermost first."""
        parts = [(0, self)]
        for depth, part in parts:
            yield depth, part
            parts += ((depth + 1, child) for child in part.children())


@dataclasses.dataclass(frozen=True)
class Capture:
    """A traced call. A leaf is a `Value` of `graph`, or the object itself if it is static.

    Attributes:
      graph: From the leaves of the arguments, as they were passed, to those of the result.
      inputs: The leaves of all arguments, unpacked.
      arguments: Where each argument is among `inputs`.
      layouts: The layout of each `Packed` argument, by the position of its first leaf in `inputs`.
    """

    graph: Graph
    inputs: Sequence[Any]
    arguments: dict[Key, Part]
    layouts: dict[int, Layout]
    outputs: Sequence[Any]
    result: Part

    def same_types(self, argument: Part, start: int) -> bool:
        """Whether the result's leaves from `start` on are typed like those of `argument`."""
        pairs = enumerate(argument.leaves, start)
        return all(_type(self.outputs[out]) == _type(self.inputs[index]) for out, index in pairs)


def _type(leaf: Any) -> Any:
    return (leaf.shape, leaf.dtype) if isinstance(leaf, Value) else None


def mimic(fun: Callable[..., Any]) -> Callable[[Any], Any]:
    """`functools.wraps`, so that JAX's messages name the user's function and arguments."""
    return functools.wraps(fun, updated=())


def capture(fun: Callable[..., Any], call: Arguments, signature: Signature) -> Capture:
    """Trace `fun`. Whatever is static in `call` must be hidden in a `Static`."""
    seen: dict[str, Any] = {}

    @mimic(fun)
    def traced(*args: Any, **kwargs: Any) -> list[Any]:
        given = Arguments(args, kwargs)
        plain = given.map(lambda _, tree: open_argument(tree))
        before = {key: _flatten(tree, given_tree) for key, tree, given_tree in _zip(plain, given)}
        result = fun(*plain.args, **plain.kwargs)
        outputs, treedef = jax.tree.flatten(result)
        for key, tree, given_tree in _zip(plain, given):
            if not is_static(given_tree):
                require_no_lost_changes(signature.name(key), tree, before[key][0], outputs)
        inputs = [leaf for leaves, _ in before.values() for leaf in leaves]
        positions = {id(leaf): index for index, leaf in enumerate(jax.tree.leaves(given.values()))}
        # A leaf that was cut from a bucket is returned too, which tells us its value in the graph.
        returned: list[Any] = []

        def note(leaf: Any, is_traced: bool) -> Any:
            if not is_traced:
                return leaf
            returned.append(leaf)
            return _Result(len(returned) - 1)

        statics = find_statics(outputs, treedef)
        seen["outputs"] = [note(x, not flag) for x, flag in zip(outputs, statics, strict=True)]
        seen["count"] = len(returned)
        seen["inputs"] = [
            _Input(positions[id(x)]) if id(x) in positions else note(x, isinstance(x, jax.Array))
            for x in inputs
        ]
        seen["arguments"] = {key: structure for key, (_, structure) in before.items()}
        seen["result"] = treedef
        return returned

    graph = read(jax.make_jaxpr(traced)(*call.args, **call.kwargs))

    def look_up(leaf: Any) -> Any:
        if isinstance(leaf, _Input | _Result):
            return (graph.inputs if isinstance(leaf, _Input) else graph.outputs)[leaf.position]
        return leaf

    return Capture(
        Graph(graph.inputs, graph.nodes, graph.outputs[: seen["count"]]),
        [look_up(leaf) for leaf in seen["inputs"]],
        locate(seen["arguments"]),
        find_layouts(call),
        [look_up(leaf) for leaf in seen["outputs"]],
        Part(0, seen["result"]),
    )


@dataclasses.dataclass(frozen=True)
class _Input:
    position: int


@dataclasses.dataclass(frozen=True)
class _Result:
    position: int


def open_argument(tree: Any) -> Any:
    """An argument as the user's function is to see it."""
    return tree.value if is_static(tree) else open_tree(show_statics(tree))


def _zip(plain: Arguments, given: Arguments) -> Iterator[tuple[Key, Any, Any]]:
    for (key, tree), given_tree in zip(plain.items(), given.values(), strict=True):
        yield key, tree, given_tree


def _flatten(tree: Any, given: Any) -> tuple[list[Any], PyTreeDef]:
    """An argument that is static as a whole counts as one leaf, whatever it is made of."""
    return jax.tree.flatten(given.kind if is_static(given) else tree)


def locate(structures: dict[Key, PyTreeDef]) -> dict[Key, Part]:
    """Where each argument lies among the leaves of all of them."""
    parts, start = {}, 0
    for key, treedef in structures.items():
        parts[key] = Part(start, treedef)
        start += treedef.num_leaves
    return parts


def find_layouts(call: Arguments) -> dict[int, Layout]:
    layouts, start = {}, 0
    for node in jax.tree.leaves(call.values(), is_leaf=lambda x: is_packed(x) or is_static(x)):
        if is_packed(node) and node._layout.shapes:
            layouts[start] = node._layout
        start += len(node._layout.shapes) if is_packed(node) else 1
    return layouts
