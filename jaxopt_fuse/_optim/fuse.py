"""`fuse`: any optax transformation, with its state in flat buffers."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax

from jaxopt_fuse._ir import emit, is_tracing, read
from jaxopt_fuse._optim.diagnosis import diagnosed
from jaxopt_fuse._optim.fused_state import (
    open_state,
    pack_state,
    repack_state,
    require_no_growth,
    require_same_shapes,
)
from jaxopt_fuse._optim.loss_scale_check import warn_if_unscaled
from jaxopt_fuse._optim.loss_scale_state import scale_holders
from jaxopt_fuse._optim.map_params import serve_tree_map_params
from jaxopt_fuse._optim.transformation import require_transformation
from jaxopt_fuse._packing.api import holds_packed, open_tree, pack_like
from jaxopt_fuse._packing.buffers import placement_of
from jaxopt_fuse._passes.pipeline import optimize
from jaxopt_fuse._passes.record import Context
from jaxopt_fuse._target import locate


def fuse(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """`tx` with the same results, computed on flat buffers.

    Unlike `optax.flatten`, it shows `tx` the real tree, so masks, per-leaf norms, factored moments
    and dtypes all behave as they do without it. The traced update is then fused.

    The state keeps the outer structure of the state of `tx`, with each parameter-shaped part a
    `Packed`; `unpack(state)` is the state of `tx`. `update` takes either, and returns the kind
    that it was given. `pack(plain_state, like=fused.init(params))` goes the other way.

    Args:
      tx: Any optax transformation. Extra arguments of `update` are passed on.

    >>> tx = jf.fuse(optax.adamw(1e-3))
    >>> params = {"w": jnp.ones((2, 3)), "b": jnp.zeros(3)}
    >>> updates, state = tx.update(params, tx.init(params), params)
    >>> state[0].mu
    Packed(dict, leaves=2, buckets=1, loose=0)
    """
    inner = require_transformation(tx, "fuse")

    def init(params: optax.Params) -> optax.OptState:
        serve_tree_map_params(params)
        params = open_tree(params)
        return pack_state(open_tree(inner.init(params)), params)

    def step(updates: Any, state: Any, params: Any, extra_args: dict[str, Any]) -> Any:
        gradients = open_tree(updates)
        plain = open_state(state, gradients)
        try:
            results, new_state = inner.update(
                gradients, plain, open_tree(params), **open_tree(extra_args)
            )
        except (TypeError, ValueError) as error:
            if "shape" in str(error):
                require_same_shapes(gradients, state)
            raise
        require_no_growth(gradients, results)
        if holds_packed(updates):
            results = pack_like(results, updates, "updates")
        return results, repack_state(new_state, state)

    @functools.partial(jax.jit, static_argnums=(1, 2))
    def compiled(arrays: list[Any], settings: tuple[Any, ...], treedef: Any) -> Any:
        return _run_fused(step, treedef.unflatten(_merge(arrays, settings)))

    def update(
        updates: optax.Updates, state: optax.OptState, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        arguments = updates, state, params, extra_args
        if not holds_packed(arguments):  # as under `jit`, which does the fusing itself
            return inner.update(updates, state, params, **extra_args)
        if is_tracing():
            if scales := scale_holders(state):  # a scaler in `tx` will not see this trace
                warn_if_unscaled(updates, scales)
            return _run_fused(step, arguments)
        leaves, treedef = jax.tree.flatten(arguments)
        # Anything else, such as a line search's function, may have changed since it was traced.
        if all(isinstance(leaf, _NUMBERS | str) for leaf in leaves):
            settings = tuple(leaf if isinstance(leaf, bool | str) else None for leaf in leaves)
            arrays = [leaf for leaf, kept in zip(leaves, settings, strict=True) if kept is None]
            with contextlib.suppress(jax.errors.JAXTypeError):  # `tx` needs concrete values
                return compiled(arrays, settings, treedef)
        return step(*arguments)

    return diagnosed(init, update)


_NUMBERS = jax.Array | np.ndarray | np.generic | int | float | complex


def _run_fused(step: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Call `step` through the `buckets` pass. Only the leaves that are JAX arrays are traced."""
    leaves, treedef = jax.tree.flatten(arguments)
    arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    others = [None if isinstance(leaf, jax.Array) else leaf for leaf in leaves]
    structures = []

    def flat_step(arrays: list[Any]) -> Any:
        result = step(*jax.tree.unflatten(treedef, _merge(arrays, others)))
        structures.append(jax.tree.structure(result))
        return result

    jaxpr = jax.make_jaxpr(flat_step)(arrays)
    context = Context(locate(map(placement_of, arrays)), may_be_differentiated=True)
    graph = optimize(read(jaxpr), ("buckets",), context)
    return jax.tree.unflatten(structures[0], emit(graph, *arrays))


def _merge(arrays: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """`others`, with `arrays` in the places that hold None."""
    remaining = iter(arrays)
    return [next(remaining) if leaf is None else leaf for leaf in others]
