"""Ask XLA how much temporary memory a function takes, by compiling it and never running it."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxopt_fuse._passes.record import Context


def compiled_bytes(fun: Callable[..., Any], avals: Sequence[Any], context: Context) -> int | None:
    """Return `temp_size_in_bytes` of `fun`, or None if it cannot be compiled on its own.

    It cannot if it names the axis of a surrounding `vmap`, say, or has no lowering here.
    """
    if jax.process_count() > 1:  # all must choose one plan, and their kernels' workspace may differ
        return None
    try:
        with warnings.catch_warnings():  # the real compilation will say whatever there is to say
            warnings.simplefilter("ignore")
            return _compile(fun, avals, context).memory_analysis().temp_size_in_bytes
    except Exception:
        return None


def _compile(fun: Callable[..., Any], avals: Sequence[Any], context: Context) -> Any:
    traced = jax.make_jaxpr(fun)(*avals)
    count = len(avals)
    avals = [*avals, *(jax.typeof(c) for c in traced.consts if isinstance(c, jax.core.Tracer))]

    def closed(*arrays: Any) -> Any:
        given = iter(arrays[count:])
        consts = [next(given) if isinstance(c, jax.core.Tracer) else c for c in traced.consts]
        return jax.core.eval_jaxpr(traced.jaxpr, consts, *arrays[:count])

    devices = _devices(context.target.platform)
    if jax.sharding.get_abstract_mesh().manual_axes:
        return _compile_for_shards(closed, avals, devices)
    shardings = dict(enumerate(context.shardings))
    arguments = [_argument(aval, shardings.get(i), devices) for i, aval in enumerate(avals)]
    with jax.default_device(devices[0]):
        return jax.jit(closed, donate_argnums=context.donated).lower(*arguments).compile()


def _compile_for_shards(fun: Callable[..., Any], avals: Sequence[Any], devices: list[Any]) -> Any:
    """Compile `fun` in a `shard_map` like the one being traced. Shards stack on a new axis."""
    inside = jax.sharding.get_abstract_mesh()
    axes = inside.manual_axes
    mesh = _on_devices(inside.update_axis_types(dict.fromkeys(axes, AxisType.Auto)), devices)
    varying = [tuple(a for a in axes if a in aval.manual_axis_type.varying) for aval in avals]
    arguments = [
        jax.ShapeDtypeStruct(
            (math.prod(mesh.shape[axis] for axis in over), *aval.shape),
            aval.dtype,
            sharding=NamedSharding(mesh, PartitionSpec(over or None)),
            weak_type=aval.weak_type,
        )
        for aval, over in zip(avals, varying, strict=True)
    ]
    mapped = jax.shard_map(
        lambda *arrays: [lax.expand_dims(y, [0]) for y in fun(*(x[0] for x in arrays))],
        mesh=mesh,
        in_specs=tuple(PartitionSpec(over or None) for over in varying),
        out_specs=PartitionSpec(axes),
        axis_names=set(axes),
        check_vma=bool(jax.typeof(lax.axis_index(axes)).manual_axis_type.varying),
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(mapped).lower(*arguments).compile()


def _devices(platform: str) -> list[Any]:
    try:
        return jax.devices(platform)
    except RuntimeError:  # a plan made for an absent platform runs on the default one
        return jax.devices()


def _on_devices(mesh: AbstractMesh, devices: list[Any]) -> Mesh:
    grid = np.reshape(devices[: mesh.size], mesh.axis_sizes)
    return Mesh(grid, mesh.axis_names, axis_types=mesh.axis_types)


def _argument(aval: Any, sharding: Any, devices: list[Any]) -> jax.ShapeDtypeStruct:
    mesh = aval.sharding.mesh
    if sharding is None and not mesh.empty:
        if jax.sharding.get_abstract_mesh().empty:  # no `set_mesh` supplies the devices
            mesh = _on_devices(mesh, devices)
        sharding = NamedSharding(mesh, aval.sharding.spec)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)
