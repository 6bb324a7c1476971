"""Copies that donation cannot reach, and errors for trees that cannot be copied."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxopt_fuse._host.arguments import deleted_error, is_concrete, is_deleted
from jaxopt_fuse._ir.versions import on_read_of_deleted


def placement_of(leaf: Any) -> Any:
    """The sharding that a call has to respect for `leaf`, an array or a shape; or None."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.sharding
    return leaf.sharding if is_concrete(leaf) and leaf.committed else None


def as_shape(leaf: Any) -> Any:
    """What tracing needs to know of `leaf`, without its buffer."""
    if isinstance(leaf, jax.ShapeDtypeStruct | jax.Ref | jax.core.Tracer):
        return leaf
    aval, sharding = jax.typeof(leaf), placement_of(leaf)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def reshaped(shape: jax.ShapeDtypeStruct, dimensions: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    """A bucket's shape from that of a member, or the reverse: replicated on the same devices."""
    sharding = shape.sharding
    if isinstance(sharding, jax.NamedSharding) and not any(sharding.spec):
        sharding = sharding.update(spec=jax.P())
    return jax.ShapeDtypeStruct(dimensions, shape.dtype, sharding=sharding)


def copy_leaf(leaf: Any) -> Any:
    """`leaf` in a buffer of its own, with its type and placement."""
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    if not is_concrete(leaf):
        return leaf
    with jax.core.eval_context():
        if needs_program_to_copy(leaf):
            return _placed(leaf, leaf.sharding)
        is_on_device = leaf.sharding.memory_kind == "device"
        return leaf.copy() if is_on_device else jax.device_put(leaf, may_alias=False)


def needs_program_to_copy(array: Any) -> bool:
    """On a CPU, JAX 0.12.2's `device_put` fails on a result that is in host memory."""
    return array.sharding.memory_kind != "device" and next(iter(array.devices())).platform == "cpu"


def in_own_memory(function: Callable[[list[Any]], Any], arrays: list[Any]) -> Any:
    """`function(arrays)`, with its results in the kind of memory that all of `arrays` are in.

    A GPU returns results on the device whatever their type. And an array that `out_shardings` put
    on the host has the type of one on the device, so a program may refuse it.
    """
    first = arrays[0]
    if is_concrete(first) and jax.typeof(first).memory_space == jax.memory.Space.Host:
        results = function(jax.device_put(arrays, jax.memory.Space.Device))
        return jax.device_put(results, jax.memory.Space.Host)
    kind = first.sharding.memory_kind if is_concrete(first) else "device"
    if kind == "device":
        return function(arrays)
    results = function([in_memory("device", array) for array in arrays])
    return jax.tree.map(functools.partial(in_memory, kind), results)


def in_memory(kind: str, array: Any) -> Any:
    """`array`, which has the type of one on the device, in this kind of memory."""
    if not is_concrete(array) or array.sharding.memory_kind == kind:
        return array
    sharding = array.sharding.with_memory_kind(kind)
    with jax.core.eval_context():
        if kind != "device":
            return _placed(array, sharding)  # `device_put` would change its type
        if needs_program_to_copy(array):
            return _placed(array, sharding, _fetched)
        return jax.device_put(array, sharding)


def _same(array: Any) -> Any:
    return array


def _fetched(array: Any) -> Any:
    return jax.device_put(array, jax.memory.Space.Device)


def _placed(array: Any, sharding: Any, move: Callable[[Any], Any] = _same) -> Any:
    return jax.jit(move, out_shardings=sharding)(array)


def require_alive(tree: Any, name: str) -> None:
    """Raise if `tree`, which the user knows as `name`, holds a deleted array."""
    for path in deleted_paths(tree):
        raise deleted_error(name + path) from None


def deleted_paths(tree: Any) -> Iterator[str]:
    pairs = _arrays_with_paths(tree)
    return (jax.tree_util.keystr(path) for path, leaf in pairs if is_deleted(leaf))


def explain_deletion(leaf: Any) -> None:
    """If `leaf` has been deleted, have JAX name the fix to whoever reads it."""
    if is_deleted(leaf):
        on_read_of_deleted(leaf, _refuse_read)


def _refuse_read() -> None:
    raise deleted_error("Array")


def _arrays_with_paths(tree: Any) -> Iterator[tuple[Any, Any]]:
    """A `Packed` names its arrays as the user knows them, not by their keys."""
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=_names_its_arrays):
        inside = node._named_arrays() if _names_its_arrays(node) else [((), node)]
        yield from (((*path, *rest), array) for rest, array in inside)


def _names_its_arrays(node: Any) -> bool:
    return hasattr(type(node), "_named_arrays")


def require_untied(tree: Any, caller: str) -> None:
    """Raise if `tree` holds one nnx variable twice, which a copy would turn into two."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return
    seen: dict[int, str] = {}
    for outer, node in _find(tree, nnx.Pytree):
        for path, variable in _find(node, nnx.Variable):
            name = f"tree{jax.tree_util.keystr((*outer, *path))}"
            if seen.setdefault(id(variable), name) != name:
                raise ValueError(
                    f"{name} is tied to {seen[id(variable)]}, and {caller} would untie them. "
                    f"Call {caller} on the state from nnx.split instead."
                )


def _find(tree: Any, kind: type) -> list[tuple[Any, Any]]:
    nodes = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, kind))
    return [(path, node) for path, node in nodes if isinstance(node, kind)]
