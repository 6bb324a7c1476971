"""Run a vendor kernel in place of a plain JAX function, and keep every transformation.

A vendor kernel comes with a backward pass and little else: no forward mode, no second
derivative, and batching and partitioning rules that mishandle per-row lengths. So the kernel is
only ever called, never transformed. Derivatives it lacks come from the plain function, and `vmap`
and sharding work on the rows, which are independent.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

Arrays = tuple[jax.Array, ...]
RowWise = Callable[[Arrays, Arrays], jax.Array]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def substitute(
    plain: RowWise, kernel: RowWise, platform: str, operands: Arrays, lengths: Arrays
) -> jax.Array:
    """Compute `plain(operands, lengths)`, with `kernel` where it is compiled for `platform`.

    Every array leads with the batch axis. The result has the type of the first operand.
    """
    return _call(_forward, plain, kernel, platform, operands, lengths)[0]


@substitute.defjvp
def _substitute_jvp(
    plain: RowWise, kernel: RowWise, platform: str, primals: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    operands, lengths = primals

    # Without the checkpoint, reverse mode would compute and keep what `plain` needs, unused.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def push_forward(directions: Arrays) -> jax.Array:
        return jax.jvp(lambda operands: plain(operands, lengths), (operands,), (directions,))[1]

    def pull_back(cotangent: jax.Array) -> Arrays:
        return _call(_backward, plain, kernel, platform, operands, lengths, cotangent)

    output = substitute(plain, kernel, platform, operands, lengths)
    return output, _apply_linear(push_forward, pull_back, tangents[0])


def _forward(fun: RowWise, operands: Arrays, lengths: Arrays) -> Arrays:
    """Make the very call that `_backward` repeats, so that XLA can merge the two."""
    return (jax.vjp(lambda operands: fun(operands, lengths), operands)[0],)


def _backward(fun: RowWise, operands: Arrays, lengths: Arrays, cotangent: jax.Array) -> Arrays:
    return jax.vjp(lambda operands: fun(operands, lengths), operands)[1](cotangent)[0]


def _apply_linear(
    linear: Callable[[Arrays], jax.Array],
    transpose: Callable[[jax.Array], Arrays],
    inputs: Arrays,
) -> jax.Array:
    """Compute `linear(inputs)` such that reverse mode calls `transpose`.

    A linear solve is the one thing in JAX that takes a custom transpose and still supports `vmap`
    and further derivatives. With `L` for `linear`, `[[I, 0], [-L, I]] z = (inputs, 0)` has the
    solution `z = (inputs, L inputs)`.
    """

    def matvec(pair: Any) -> Any:
        return pair[0], pair[1] - linear(pair[0])

    def solve(_: Any, pair: Any) -> Any:
        return pair[0], pair[1] + linear(pair[0])

    def transpose_solve(_: Any, pair: Any) -> Any:
        return jax.tree.map(jnp.add, pair[0], transpose(pair[1])), pair[1]

    # JAX transposes a solve only if all of its right-hand side depends on the tangents, and some
    # inputs may be constant zeros. An empty sum is a zero that does; XLA folds it away.
    zero = functools.reduce(jnp.add, [x[..., :0].sum() for x in inputs])
    right = tuple(x + zero for x in inputs), jnp.broadcast_to(zero, inputs[0].shape)
    return lax.custom_linear_solve(matvec, right, solve, transpose_solve)[1]


def _call(
    direction: Callable[..., Arrays], plain: RowWise, kernel: RowWise, platform: str, *args: Any
) -> Arrays:
    """Call `direction` on whichever function suits the platform the program is lowered for."""
    branches = {
        platform: functools.partial(_on_local_rows, functools.partial(direction, kernel)),
        "default": functools.partial(direction, plain),
    }
    return _map_as_more_rows(functools.partial(lax.platform_dependent, **branches))(*args)


def _map_as_more_rows(fun: Callable[..., Arrays]) -> Callable[..., Arrays]:
    """Make `vmap` merge its axis into the batch axis instead of transforming `fun`."""
    wrapped = jax.custom_batching.custom_vmap(lambda *args: fun(*args))

    @wrapped.def_vmap
    def merge_axes(size: int, is_mapped: list[Any], *args: Any) -> tuple[Arrays, Any]:
        def merge(x: jax.Array, mapped: bool) -> jax.Array:
            return lax.collapse(x if mapped else lax.broadcast(x, (size,)), 0, 2)

        results = wrapped(*jax.tree.map(merge, args, tuple(is_mapped)))
        split = tuple(x.reshape(size, -1, *x.shape[1:]) for x in results)
        return split, (True,) * len(split)

    return wrapped


def _on_local_rows(fun: Callable[..., Arrays], *args: Any) -> Arrays:
    """Call `fun` on each device's rows, with all arrays split the way the first one's rows are."""
    leaves, structure = jax.tree.flatten(args)

    def local(*leaves: jax.Array) -> Arrays:
        return fun(*jax.tree.unflatten(structure, leaves))

    def shardings(mesh: Any, arguments: Any, arrays: Any) -> Any:
        rows = NamedSharding(mesh, PartitionSpec(*arguments[0].sharding.spec[:1]))
        return jax.tree.map(lambda _: rows, arrays)

    def partition(mesh: Any, arguments: Any, results: Any) -> Any:
        split = functools.partial(shardings, mesh, arguments)
        return mesh, local, split(results), split(arguments)

    partitioned = custom_partitioning(local)
    partitioned.def_partition(
        partition, infer_sharding_from_operands=shardings, sharding_rule=_shared_rows_rule
    )
    return partitioned(*leaves)


def _shared_rows_rule(mesh: Any, arguments: Any, results: Any) -> str:
    """Tell the partitioner that all arrays share their first axis, and no other."""

    def describe(prefix: str, types: Any) -> str:
        return ", ".join(
            " ".join(["rows", *(f"{prefix}{i}_{dim}" for dim in range(1, len(array.shape)))])
            for i, array in enumerate(types)
        )

    return f"{describe('in', arguments)} -> {describe('out', results)}"
