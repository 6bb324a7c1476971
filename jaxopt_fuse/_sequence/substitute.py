"""Run a vendor kernel in place of a plain JAX function, and keep every transformation.

A vendor kernel comes with a backward pass and little else: no forward mode, no second derivative,
no export, and batching and partitioning rules that mishandle per-row lengths. So the kernel is
only ever called, never transformed. Derivatives it lacks come from the plain function, and `vmap`
and sharding work on the rows, which are independent.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from jaxopt_fuse._ir.derivatives import jvp_by
from jaxopt_fuse._ir.versions import is_for_export

Arrays = tuple[jax.Array, ...]
RowWise = Callable[[Arrays, Arrays], jax.Array]
Direction = Literal["forward", "tangent", "backward"]


def substitute(
    plain: RowWise, kernel: RowWise, platform: str, operands: Arrays, lengths: Arrays
) -> jax.Array:
    """Compute `plain(operands, lengths)`, with `kernel` where it is compiled for `platform`.

    Every array leads with the batch axis. The result has the type of the first operand.
    """
    call = _Call(plain, kernel, platform, len(operands), len(operands) + len(lengths), "forward")
    return call.bind(*operands, *lengths)[0]


@dataclasses.dataclass(frozen=True)
class _Call:
    """Takes `moving` operands, then lengths, `primals` in all; then tangents or a cotangent."""

    plain: RowWise = dataclasses.field(repr=False)
    kernel: RowWise = dataclasses.field(repr=False)
    platform: str
    moving: int
    primals: int
    direction: Direction

    def towards(self, direction: Direction) -> "_Call":
        return dataclasses.replace(self, direction=direction)

    def bind(self, *arrays: Any) -> list[Any]:
        """The kernel is traced now: JAX names the devices only if it sees how it is partitioned."""
        fast = None
        if self.direction != "tangent":
            on_rows = functools.partial(_on_local_rows, functools.partial(self.run, self.kernel))
            fast = jax.make_jaxpr(on_rows)(*arrays)
        return _substituted.bind(*arrays, call=self, fast=fast)

    def run(self, fun: RowWise, *arrays: Any) -> list[Any]:
        operands, linear = arrays[: self.moving], arrays[self.primals :]

        def of_operands(*operands: Any) -> Any:
            return fun(operands, arrays[self.moving : self.primals])

        if self.direction == "tangent":
            return [jax.jvp(of_operands, operands, linear)[1]]
        # Forward, this is the very call that the backward pass repeats, so XLA merges the two.
        output, pull_back = jax.vjp(of_operands, *operands)
        return list(pull_back(*linear)) if self.direction == "backward" else [output]

    def run_plain(self, *arrays: Any) -> list[Any]:
        return self.run(self.plain, *arrays)


def _types(*avals: Any, call: _Call, **_: Any) -> list[Any]:
    like = avals[: call.moving if call.direction == "backward" else 1]
    return [aval.update(weak_type=False) for aval in like]


def _lower(context: Any, *operands: Any, call: _Call, fast: Any) -> Any:
    platforms = context.platforms or context.module_context.platforms
    is_fast = fast is not None and {*platforms} == {call.platform} and not is_for_export(context)
    fun = core.jaxpr_as_fun(fast) if is_fast else call.run_plain
    return mlir.lower_fun(fun, multiple_results=True)(context, *operands)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: _Call, **_: Any) -> Any:
    if call.direction == "forward":
        given = map(ad.instantiate_zeros, tangents[: call.moving])
        return call.bind(*primals), call.towards("tangent").bind(*primals, *given)
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    return call.bind(*primals), jvp_by(call.run_plain, primals, moving)[1]


def _transpose(cotangents: Sequence[Any], *arrays: Any, call: _Call, **_: Any) -> list[Any]:
    opposite = call.towards("backward" if call.direction == "tangent" else "tangent")
    results = opposite.bind(*arrays[: call.primals], *map(ad.instantiate_zeros, cotangents))
    padded = [None] * call.primals + results
    return [y if ad.is_undefined_primal(x) else None for x, y in zip(arrays, padded, strict=True)]


def _batch(arrays: Sequence[Any], axes: Sequence[Any], *, call: _Call, **_: Any) -> Any:
    """The mapped axis makes more rows."""
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    leading = [batching.bdim_at_front(x, axis, size) for x, axis in zip(arrays, axes, strict=True)]
    results = call.bind(*(lax.collapse(x, 0, 2) for x in leading))
    return [y.reshape(*leading[0].shape[:2], *y.shape[1:]) for y in results], [0] * len(results)


_substituted = core.Primitive("substituted_kernel")
_substituted.multiple_results = True
_substituted.def_impl(lambda *arrays, call, **_: call.run_plain(*arrays))
_substituted.def_abstract_eval(_types)
mlir.register_lowering(_substituted, _lower)
ad.primitive_jvps[_substituted] = _jvp
ad.primitive_transposes[_substituted] = _transpose
batching.primitive_batchers[_substituted] = _batch


def _on_local_rows(fun: Callable[..., list[Any]], *arrays: Any) -> list[Any]:
    """Call `fun` on each device's rows, with all arrays split the way the first one's rows are."""

    def shardings(mesh: Any, arguments: Any, arrays: Any) -> Any:
        rows = NamedSharding(mesh, PartitionSpec(*arguments[0].sharding.spec[:1]))
        return jax.tree.map(lambda _: rows, arrays)

    def partition(mesh: Any, arguments: Any, results: Any) -> Any:
        split = functools.partial(shardings, mesh, arguments)
        return mesh, fun, split(results), split(arguments)

    partitioned = custom_partitioning(lambda *arrays: fun(*arrays))
    partitioned.def_partition(
        partition, infer_sharding_from_operands=shardings, sharding_rule=_shared_rows_rule
    )
    return partitioned(*arrays)


def _shared_rows_rule(mesh: Any, arguments: Any, results: Any) -> str:
    """Tell the partitioner that all arrays share their first axis, and no other."""

    def describe(prefix: str, types: Any) -> str:
        return ", ".join(
            " ".join(["rows", *(f"{prefix}{i}_{dim}" for dim in range(1, len(array.shape)))])
            for i, array in enumerate(types)
        )

    return f"{describe('in', arguments)} -> {describe('out', results)}"
