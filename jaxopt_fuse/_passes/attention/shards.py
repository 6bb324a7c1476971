"""Attention on a mesh. Rows and heads are independent, so each device attends to its own.

On Explicit axes the types say how the scores are split. On Auto axes XLA decides that later, so it
is inferred from the arguments and constraints. A wrong inference costs a collective, and no more.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._passes.attention.axes import Named
from jaxopt_fuse._passes.attention.layout import Layout
from jaxopt_fuse._passes.attention.match import Match
from jaxopt_fuse._passes.record import Context
from jaxopt_fuse._scan.refusal import Refusal

MeshAxes = tuple[Hashable, ...]
Placed = Sequence[tuple[tuple[int, ...], NamedSharding]]  # shapes, and where such arrays lie


@dataclasses.dataclass(frozen=True)
class Shards:
    """The axes of `mesh` over which each name of a match is split."""

    mesh: Any
    axes: Mapping[Hashable, MeshAxes]

    @property
    def counts(self) -> dict[Hashable, int]:
        return {
            name: math.prod(self.mesh.shape[x] for x in over) for name, over in self.axes.items()
        }

    def map(
        self, fun: Callable[..., list[Any]], operands: Sequence[Named], results: Sequence[Named]
    ) -> Callable[..., list[Any]]:
        """`fun` on each share. A result that lacks a split axis is summed over the devices."""

        def local(*arrays: Any) -> list[Any]:
            absent = (self.axes.keys() - like.present for like in results)
            over = (tuple(x for name in names for x in self.axes[name]) for names in absent)
            return [lax.psum(y, xs) if xs else y for y, xs in zip(fun(*arrays), over, strict=True)]

        def mapped(*arrays: Any) -> list[Any]:
            given = tuple(map(self._spec, operands))
            specs = {"in_specs": given, "out_specs": list(map(self._spec, results))}
            shared = jax.shard_map(local, mesh=self.mesh, check_vma=False, **specs)  # type: ignore[call-overload]
            outputs = shared(*map(self._moved, arrays, given))
            return [
                self._moved(y, like.value.aval.sharding.spec)
                for y, like in zip(outputs, results, strict=True)
            ]

        return mapped

    def _spec(self, array: Named) -> PartitionSpec:
        return PartitionSpec(*map(self.axes.get, array.names))

    def _moved(self, array: Any, spec: PartitionSpec) -> Any:
        is_explicit = self.mesh.explicit_axes
        return jax.reshard(array, NamedSharding(self.mesh, spec)) if is_explicit else array


def find_placed(graph: ir.Graph, context: Context) -> Placed:
    """All that is said of where the arrays of a whole program lie."""
    given = zip(graph.inputs, context.shardings, strict=False)
    constraints = (node for node in ir.walk(graph) if node.op == "sharding_constraint")
    asked = ((node.inputs[0], node.params["sharding"]) for node in constraints)
    return [(x.shape, where) for x, where in (*given, *asked) if isinstance(where, NamedSharding)]


def find_shards(found: Match, layout: Layout, placed: Placed, context: Context) -> Shards | None:
    """None on one device. Raises a `Refusal` unless only rows and heads are split."""
    scores, free = found.scores, (*layout.batch, *layout.heads, *layout.groups)
    mesh = scores.value.aval.sharding.mesh
    wide = {axis for axis, size in mesh.shape.items() if size > 1}
    if mesh.manual_axes and not mesh.are_all_axes_manual:
        raise Refusal("partitioned", "it is in a shard_map that leaves some axes to XLA")
    if mesh.manual_axes or not (wide or context.auto_sharded):
        return None
    if not mesh.explicit_axes:
        return _inferred({name: layout.sizes[name] for name in free}, placed)
    axes = dict(zip(scores.names, _split(scores.value.aval.sharding.spec), strict=False))
    axes = {name: over for name, over in axes.items() if over}
    specs = (x.value.aval.sharding.spec for _, x in (*found.operands.items(), *found.results))
    if not {*axes} <= {*free} or any(spec.reduced or spec.unreduced for spec in specs):
        raise Refusal("partitioned", "its arrays are split otherwise than by rows and heads")
    if not mesh.are_all_axes_explicit:
        raise Refusal("partitioned", "its mesh has both Explicit and Auto axes")
    return Shards(mesh, axes)


def _inferred(sizes: Mapping[Hashable, int], placed: Placed) -> Shards | None:
    """Each name is taken to be split as other axes of its length are."""
    meshes = {sharding.mesh.abstract_mesh for _, sharding in placed}
    if meshes and all(mesh.size == 1 for mesh in meshes):
        return None
    by_length = collections.defaultdict(set)
    for shape, sharding in placed:
        for length, over in zip(shape, _split(sharding.spec), strict=False):
            by_length[length].update([over] if over else [])
    first_of_its_length = {size: name for name, size in reversed(list(sizes.items()))}
    axes = {x: by_length[n].pop() for n, x in first_of_its_length.items() if len(by_length[n]) == 1}
    used = collections.Counter(axis for over in axes.values() for axis in over)
    for mesh in meshes if len(meshes) == 1 else ():
        if all(used[axis] == 1 or (size == 1 > used[axis]) for axis, size in mesh.shape.items()):
            return Shards(mesh, axes)
    raise Refusal(
        "partitioned",
        "nothing shows that only its rows and heads are split. Place the batch with "
        "jax.device_put or with_sharding_constraint, or use Explicit axes or a shard_map",
    )


def _split(spec: PartitionSpec) -> list[MeshAxes]:
    none = (None, PartitionSpec.UNCONSTRAINED)
    return [x if isinstance(x, tuple) else () if x in none else (x,) for x in spec.partitions]
