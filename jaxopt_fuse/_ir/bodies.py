"""Nodes that hold other functions: loops, branches and calls."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import jax
from jax import lax

from jaxopt_fuse._ir import versions
from jaxopt_fuse._ir.editor import Editor
from jaxopt_fuse._ir.emit import emit
from jaxopt_fuse._ir.graph import Constant, Graph, Node, Value
from jaxopt_fuse._ir.primitives import PURE
from jaxopt_fuse._ir.trace import read

_graphs: weakref.WeakKeyDictionary[Any, Graph] = weakref.WeakKeyDictionary()


def body(jaxpr: Any) -> Graph:
    """The graph of a jaxpr found in a node's parameters."""
    if jaxpr not in _graphs:
        _graphs[jaxpr] = read(jaxpr)
    return _graphs[jaxpr]


def bodies(node: Node) -> list[Graph]:
    """Every function that `node` holds."""
    if node.op in PURE:
        return []
    return [
        body(item)
        for param in node.params.values()
        for item in (param if isinstance(param, tuple) else (param,))
        if versions.is_jaxpr(item)
    ]


def walk(graph: Graph) -> Iterator[Node]:
    """The nodes of `graph` and of all the bodies inside it."""
    for node in graph.nodes:
        yield node
        for inner in bodies(node):
            yield from walk(inner)


@dataclasses.dataclass(frozen=True)
class Scan:
    """A scan node, taken apart. `body` maps (consts, carry, x) to (carry, y), all flat."""

    node: Node
    body: Graph
    num_consts: int
    num_carry: int
    length: int
    reverse: bool
    unroll: int

    @classmethod
    def of(cls, node: Node) -> Scan:
        params = node.params
        return cls(
            node,
            body(params["jaxpr"]),
            *versions.scan_counts(params),
            params["length"],
            params["reverse"],
            params["unroll"],
        )

    def split_inputs(self, items: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """Consts, carry and xs, of `node.inputs`, `body.inputs` or anything in their order."""
        middle = self.num_consts + self.num_carry
        items = list(items)
        return items[: self.num_consts], items[self.num_consts : middle], items[middle:]

    def split_outputs(self, items: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Carry and ys, of `node.outputs`, `body.outputs` or anything in their order."""
        return list(items[: self.num_carry]), list(items[self.num_carry :])

    def emit(self, *operands: Any) -> list[Any]:
        """Run this scan on arrays or tracers. Change it first with `dataclasses.replace`."""
        consts, init, xs = self.split_inputs(operands)

        def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
            return self.split_outputs(emit(self.body, *consts, *carry, *x))

        carry, ys = lax.scan(step, init, xs, self.length, self.reverse, self.unroll)
        return [*carry, *ys]


def open_calls(graph: Graph, wanted: Callable[[Scan], bool] = lambda scan: True) -> Graph:
    """Inline the calls that hold a `wanted` scan and mean nothing themselves.

    JAX leaves one around the forward pass of a checkpointed layer.
    """
    editor = Editor(graph)
    for node in graph.nodes:
        if node.op in ("closed_call", "eval_jaxpr") and not node.effects:
            (called,) = bodies(node)
            if any(inner.op == "scan" and wanted(Scan.of(inner)) for inner in called.nodes):
                editor.replace(node.outputs, editor.inline(called, *node.inputs))
    return editor.finish()


def rewrite_bodies(
    graph: Graph, rewrite: Callable[[Graph], Graph], but: Container[str] = ()
) -> Graph:
    """Apply `rewrite` to the body of each loop, branch, shard_map and recomputation in `graph`.

    Nodes with effects, and calls with derivatives or shardings of their own, are left as they are.
    So are those whose operation is in `but`.
    """
    editor = Editor(graph)
    for node in graph.nodes:
        if node.op in _REWRITERS and node.op not in but and not node.effects:
            results = _REWRITERS[node.op](editor, node, rewrite)
            if results is not None:
                editor.replace(node.outputs, results)
    return editor.finish()


_Rewrite = Callable[[Graph], Graph]


def _rewrite_scan(editor: Editor, node: Node, rewrite: _Rewrite) -> list[Value] | None:
    scan = Scan.of(node)
    rewritten = rewrite(scan.body)
    if rewritten is scan.body:
        return None
    return editor.call(dataclasses.replace(scan, body=rewritten).emit, *node.inputs, like=node)


def _rewrite_while(editor: Editor, node: Node, rewrite: _Rewrite) -> list[Value] | None:
    test, step = body(node.params["cond_jaxpr"]), body(node.params["body_jaxpr"])
    if test.outputs[0].shape:  # batched by vmap, which `lax.while_loop` cannot express
        return None
    rewritten = rewrite(step)
    if rewritten is step:
        return None
    first = node.params["cond_nconsts"]
    second = first + node.params["body_nconsts"]

    def loop(*operands: Any) -> list[Any]:
        return lax.while_loop(
            lambda carry: emit(test, *operands[:first], *carry)[0],
            lambda carry: emit(rewritten, *operands[first:second], *carry),
            list(operands[second:]),
        )

    return editor.call(loop, *node.inputs, like=node)


def _rewrite_cond(editor: Editor, node: Node, rewrite: _Rewrite) -> list[Value] | None:
    if node.params.get("branches_platforms") is not None:
        return None
    branches = bodies(node)
    rewritten = [rewrite(branch) for branch in branches]
    if rewritten == branches:
        return None
    functions = [functools.partial(emit, branch) for branch in rewritten]
    return editor.call(
        lambda index, *operands: lax.switch(index, functions, *operands), *node.inputs, like=node
    )


def _rewrite_shard_map(editor: Editor, node: Node, rewrite: _Rewrite) -> list[Value] | None:
    params = node.params
    original = rewritten = body(params["jaxpr"])

    def shard(*operands: Any) -> list[Any]:
        nonlocal rewritten
        rewritten = rewrite(original)  # only in here can a pass trace code that names the axes
        return emit(rewritten, *operands)

    results = call_shard_map(editor, node, shard, shard_map_operands(node), params["out_specs"])
    return None if rewritten is original else results


def shard_map_settings(node: Node) -> dict[str, Any]:
    """The options of `jax.shard_map` that made `node`, but for its specs."""
    names = {"mesh": "mesh", "axis_names": "newly_manual_axes", "check_vma": "check_vma"}
    return {option: node.params[name] for option, name in names.items()}


def shard_map_operands(node: Node) -> list[tuple[Value, jax.P]]:
    return list(zip(node.inputs, node.params["in_specs"], strict=True))


def call_shard_map(
    editor: Editor,
    like: Node,
    shard: Callable[..., Sequence[Any]],
    operands: Sequence[tuple[Value, jax.P]],
    out_specs: Sequence[jax.P],
) -> list[Value]:
    """`shard` under a `shard_map` with the settings of `like`."""
    mapped = jax.shard_map(
        lambda *arrays: tuple(shard(*arrays)),
        in_specs=tuple(spec for _, spec in operands),
        out_specs=tuple(out_specs),
        **shard_map_settings(like),
    )
    return editor.call(mapped, *(value for value, _ in operands), like=like)


def _rewrite_remat(editor: Editor, node: Node, rewrite: _Rewrite) -> list[Value] | None:
    """Only a backward pass is entered: rewriting a forward one would change what it saves."""
    if not node.params["differentiated"]:
        return None
    original = body(node.params["jaxpr"])
    rewritten = rewrite(original)
    if rewritten is original:
        return None
    return call_remat(editor, node, rewritten, node.inputs)


def call_remat(editor: Editor, node: Node, body: Graph, inputs: Sequence[Value]) -> list[Value]:
    """The checkpoint `node` with another `body` and `inputs`."""
    given = node.params["prevent_cse"]
    is_each = isinstance(given, tuple)  # one for each operand
    barred = set(itertools.compress(node.inputs, given)) if is_each else set()

    def rerun(*operands: Any) -> Sequence[Any]:
        # `jax.checkpoint` would lose the barrier that keeps XLA from undoing the recomputation.
        inner = read(jax.make_jaxpr(jax.checkpoint(functools.partial(emit, body)))(*operands))
        (fresh,) = (n for n in inner.nodes if n.op == "remat2")
        params = {**node.params, "jaxpr": fresh.params["jaxpr"]}
        if is_each:
            outer = dict(zip(inner.inputs, inputs, strict=True))
            params["prevent_cse"] = tuple(outer.get(x) in barred for x in fresh.inputs)
        arrays = dict(zip(inner.inputs, operands, strict=True))
        args = [x.data if isinstance(x, Constant) else arrays[x] for x in fresh.inputs]
        return node.primitive.bind(*args, **params)

    return editor.call(rerun, *inputs, like=node)


_REWRITERS = {
    "remat2": _rewrite_remat,
    "scan": _rewrite_scan,
    "while": _rewrite_while,
    "cond": _rewrite_cond,
    "shard_map": _rewrite_shard_map,
}
