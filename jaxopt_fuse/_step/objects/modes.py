"""The `graph` and `graph_updates` options of `nnx.jit`, and what each of their modes refuses."""

import enum
import importlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
from jax.tree_util import keystr

from jaxopt_fuse._step.call.shardings import is_rule

_USE_GRAPH_UPDATES = "Pass graph=True and graph_updates=True, or leave both out."


class Mode(enum.Enum):
    """How nnx objects are passed. With no mode they are as in `GRAPH`, but nothing is refused."""

    GRAPH = enum.auto()  # parts may be shared, and every change reaches the caller
    VARIABLES = enum.auto()  # parts may be shared, and only changes to variables do
    TREE = enum.auto()  # likewise, but no variable may be shared


def choose_mode(graph: Any, graph_updates: Any) -> Mode | None:
    """If one of the two is left out, it is flax's default."""
    for name, given in ("graph", graph), ("graph_updates", graph_updates):
        if getattr(given, "shape", ()) or given not in (None, True, False):
            raise TypeError(f"{name} must be True, False or None; got {given!r}.")
    if graph is None and graph_updates is None:
        return None
    if graph is None:
        graph = _nnx().set_graph_mode.current_value()
    if not graph:
        return Mode.TREE
    if graph_updates is None:
        graph_updates = _nnx().set_graph_updates.current_value()
    return Mode.GRAPH if graph_updates else Mode.VARIABLES


def check_prefix(prefix: Any, name: str, mode: Mode) -> None:
    """Raise if the sharding option `name` describes an object in the way of another mode."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return
    for path, node in jax.tree.leaves_with_path(prefix, lambda x: isinstance(x, nnx.Pytree)):
        kind = type(node).__name__
        if is_rule(node) and mode is not Mode.GRAPH:
            raise ValueError(
                f"{name}{keystr(path)} cannot contain `{kind}` objects with graph=False or "
                f"graph_updates=False. {_USE_GRAPH_UPDATES} Or make the shardings with nnx.prefix."
            )
        if isinstance(node, nnx.Pytree) and mode is not Mode.TREE:
            raise ValueError(
                f"{name}{keystr(path)} is a {kind}. Graph nodes are not allowed as prefixes with "
                "graph=True: pass graph=False, or use an nnx.StateSharding."
            )


def require_one_sharding_each(objects: Iterable[tuple[str, Any, Any]]) -> None:
    """Raise if a variable gets two shardings. Each object comes with its name and its sharding."""
    seen: dict[int, tuple[str, Any]] = {}
    for name, node, rule in objects:
        for path, variable in _variables_of_graph(node):
            where = ".".join(map(str, (name, *path)))
            sharding = rule.map_prefix(path, variable) if is_rule(rule) else rule
            other, expected = seen.setdefault(id(variable), (where, sharding))
            if sharding != expected:
                raise ValueError(
                    f"Inconsistent aliasing: {other} and {where} are one variable, but "
                    f"in_shardings gives them {expected} and {sharding}. Give them the same."
                )


def require_no_aliases(mode: Mode | None, arguments: Mapping[str, Any], result: Any = None) -> None:
    """Raise if `result` holds a variable of `arguments` or, in a tree, if any is there twice."""
    seen: dict[int, tuple[str, bool]] = {}
    parts = [*((name, tree, False) for name, tree in arguments.items()), ("result", result, True)]
    for name, tree, is_result in parts:
        for path, variable in _variables(tree, mode):
            where, first = name + path, seen.get(id(variable))
            if first is not None and (mode is Mode.TREE or first[1] != is_result):
                raise ValueError(
                    f"One {type(variable).__name__} was found at paths {first[0]} and {where}, "
                    "and with graph=False or graph_updates=False jit does not support Variable "
                    f"aliasing. {_USE_GRAPH_UPDATES} Or make one of the two with nnx.clone."
                )
            seen.setdefault(id(variable), (where, is_result))


def _variables(tree: Any, mode: Mode | None) -> Iterator[tuple[str, Any]]:
    nnx = _nnx()
    ends = nnx.Variable if mode is Mode.TREE else (nnx.Variable, nnx.Pytree)
    for outer, node in jax.tree.leaves_with_path(tree, lambda node: isinstance(node, ends)):
        for path, variable in _variables_of_graph(node) if isinstance(node, ends) else ():
            yield ".".join(map(str, (keystr(outer), *path))), variable


def _variables_of_graph(node: Any) -> Iterator[tuple[Any, Any]]:
    nnx = _nnx()
    parts = nnx.iter_graph(node, graph=True)
    return ((path, part) for path, part in parts if isinstance(part, nnx.Variable))


def _nnx() -> Any:
    return importlib.import_module("flax.nnx")
