"""Ask XLA how much temporary memory a function takes, by compiling it and never running it."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxopt_fuse._passes.record import Context


def can_measure() -> bool:
    """Whether what is being traced could be compiled apart from its caller.

    Processes must all choose the same plan, and the workspace of a kernel can differ among them.
    """
    return not jax.sharding.get_abstract_mesh().manual_axes and jax.process_count() == 1


def compiled_bytes(fun: Callable[..., Any], avals: Sequence[Any], context: Context) -> int | None:
    """Return `temp_size_in_bytes` of `fun`, or None if it cannot be compiled on its own.

    It cannot if it names the axis of a surrounding `vmap`, say, or has no lowering here.
    """
    if not can_measure():
        return None
    try:
        with warnings.catch_warnings():  # the real compilation will say whatever there is to say
            warnings.simplefilter("ignore")
            return _compile(fun, avals, context).memory_analysis().temp_size_in_bytes
    except Exception:
        return None


def _compile(fun: Callable[..., Any], avals: Sequence[Any], context: Context) -> Any:
    traced = jax.make_jaxpr(fun)(*avals)
    outer = [const for const in traced.consts if isinstance(const, jax.core.Tracer)]

    def closed(*arrays: Any) -> Any:
        given = iter(arrays[len(avals) :])
        consts = [next(given) if isinstance(c, jax.core.Tracer) else c for c in traced.consts]
        return jax.core.eval_jaxpr(traced.jaxpr, consts, *arrays[: len(avals)])

    devices = _devices(context.platform)
    shardings = dict(enumerate(context.shardings))
    arguments = [
        _argument(aval, shardings.get(position), devices)
        for position, aval in enumerate([*avals, *map(jax.typeof, outer)])
    ]
    with jax.default_device(devices[0]):
        return jax.jit(closed, donate_argnums=context.donated).lower(*arguments).compile()


def _devices(platform: str) -> list[Any]:
    try:
        return jax.devices(platform)
    except RuntimeError:  # a plan made for an absent platform runs on the default one
        return jax.devices()


def _argument(aval: Any, sharding: Any, devices: list[Any]) -> jax.ShapeDtypeStruct:
    mesh = aval.sharding.mesh
    if sharding is None and not mesh.empty:
        if jax.sharding.get_abstract_mesh().empty:  # no `set_mesh` supplies the devices
            grid = np.reshape(devices[: mesh.size], mesh.axis_sizes)
            mesh = Mesh(grid, mesh.axis_names, axis_types=mesh.axis_types)
        sharding = NamedSharding(mesh, aval.sharding.spec)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)
