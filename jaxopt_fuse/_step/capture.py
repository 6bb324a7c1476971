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
from jaxopt_fuse._step.call.signature import Arguments, Key, Signature
from jaxopt_fuse._step.call.static import find_statics, is_static, show_statics
from jaxopt_fuse._step.mutation import call_guarded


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
      jaxpr: What `graph` was read from. Its first outputs are those of `graph`.
    """

    graph: Graph
    inputs: Sequence[Any]
    arguments: dict[Key, Part]
    layouts: dict[int, Layout]
    outputs: Sequence[Any]
    result: Part
    jaxpr: Any = None

    def same_types(self, argument: Part, start: int) -> bool:
        """Whether the result's leaves from `start` on are typed like those of `argument`."""
        return self._agree(argument, start, lambda leaf: (leaf.shape, leaf.dtype))

    def same_shapes(self, argument: Part, start: int) -> bool:
        return self._agree(argument, start, lambda leaf: leaf.shape)

    def _agree(self, argument: Part, start: int, describe: Callable[[Value], Any]) -> bool:
        olds = self.inputs[argument.start : argument.leaves.stop]
        news = self.outputs[start : start + len(olds)]
        old, new = ([isinstance(x, Value) and describe(x) for x in xs] for xs in (olds, news))
        return old == new


def name_of(fun: Callable[..., Any]) -> str:
    while isinstance(fun, functools.partial) and not hasattr(fun, "__name__"):
        fun = fun.func
    return getattr(fun, "__name__", fun.__class__.__name__)


def mimic(fun: Callable[..., Any]) -> Callable[[Any], Any]:
    """`functools.wraps`, so that JAX's messages name the user's function and arguments."""

    def rename(wrapper: Any) -> Any:
        wrapper.__name__ = wrapper.__qualname__ = name_of(fun)
        return functools.update_wrapper(wrapper, fun, updated=())

    return rename


def capture(fun: Callable[..., Any], call: Arguments, signature: Signature) -> Capture:
    """Trace `fun`. Whatever is static in `call` must be hidden in a `Static`."""
    calls: list[_Call] = []

    @mimic(fun)
    def traced(*args: Any, **kwargs: Any) -> list[Any]:
        given = Arguments(args, kwargs)
        calls.append(_call_on_plain_trees(fun, given, signature))
        return calls[0].number_tracers(jax.tree.leaves(given.values()))

    jaxpr = jax.make_jaxpr(traced)(*call.args, **call.kwargs)
    graph = read(jaxpr)
    values = (*graph.inputs, *graph.outputs)
    (seen,) = calls
    inputs, outputs = (
        [values[leaf.number] if isinstance(leaf, _Numbered) else leaf for leaf in leaves]
        for leaves in (seen.inputs, seen.outputs)
    )
    results = [leaf for leaf in outputs if isinstance(leaf, Value)]
    return Capture(
        Graph(graph.inputs, graph.nodes, results),
        inputs,
        locate(seen.arguments),
        find_layouts(call),
        outputs,
        Part(0, seen.result),
        jaxpr,
    )


@dataclasses.dataclass(frozen=True)
class _Numbered:
    """A position among the inputs of the trace, followed by its outputs."""

    number: int


@dataclasses.dataclass
class _Call:
    """The leaves and structures that the user's function took and returned."""

    inputs: list[Any]
    arguments: dict[Key, PyTreeDef]
    outputs: list[Any]
    result: PyTreeDef

    def number_tracers(self, given: Sequence[Any]) -> list[Any]:
        """Swap each tracer for its number, and return those that the trace is to output.

        A leaf that was cut from a bucket is among them, which is how we find it in the graph.
        """
        numbers = {id(leaf): _Numbered(number) for number, leaf in enumerate(given)}
        returned: list[Any] = []

        def output(leaf: Any) -> _Numbered:
            returned.append(leaf)
            return _Numbered(len(given) + len(returned) - 1)

        statics = find_statics(self.outputs, self.result)
        self.outputs = [
            x if flag or isinstance(x, jax.ShapeDtypeStruct) else output(x)
            for x, flag in zip(self.outputs, statics, strict=True)
        ]
        self.inputs = [
            numbers.get(id(leaf)) or (output(leaf) if isinstance(leaf, jax.Array) else leaf)
            for leaf in self.inputs
        ]
        return returned


def _call_on_plain_trees(fun: Callable[..., Any], given: Arguments, signature: Signature) -> _Call:
    plain = given.map(lambda _, tree: open_argument(tree))
    before = flatten_each(plain, given)
    watched = {
        signature.name(key): tree for key, tree in plain.items() if not is_static(given[key])
    }
    outputs, result = jax.tree.flatten(call_guarded(fun, plain, watched))
    inputs = [leaf for leaves, _ in before.values() for leaf in leaves]
    return _Call(inputs, {key: treedef for key, (_, treedef) in before.items()}, outputs, result)


def open_argument(tree: Any) -> Any:
    """An argument as the user's function is to see it."""
    return tree.value if is_static(tree) else open_tree(show_statics(tree))


def flatten_each(plain: Arguments, given: Arguments) -> dict[Key, tuple[list[Any], PyTreeDef]]:
    """An argument that is static as a whole counts as one leaf, whatever it is made of."""
    return {
        key: jax.tree.flatten(hidden.kind if is_static(hidden) else tree)
        for (key, tree), hidden in zip(plain.items(), given.values(), strict=True)
    }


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
