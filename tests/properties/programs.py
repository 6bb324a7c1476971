"""From a seed to a program: a function, its arguments, and how it is to be compiled."""

import dataclasses
import random
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_fuse as jf
from tests.properties.agreement import rounding_of
from tests.properties.arithmetic import checksum, is_float, weights_like
from tests.properties.cells import recurrent
from tests.properties.masking import masking
from tests.properties.networks import network, network_arguments, stacked
from tests.properties.updates import State, update, update_arguments


def unchanged(fun):
    return fun


def gradient(fun):
    """The results of `fun`, and a gradient for each floating-point argument."""

    def differentiated(*args):
        def loss(*args):
            results = jf.unpack(fun(*args))
            return checksum(results), results

        gradients, results = jax.grad(loss, range(len(args)), True, allow_int=True)(*args)
        return results, jax.tree.map(_if_float, _unpack_floats(gradients, args))

    return differentiated


def _unpack_floats(gradients, args):
    """A bucket of integers has a float0 gradient, which cannot be cut into leaves."""
    usable = lambda g, x: x if g.dtype == jax.dtypes.float0 else g
    return jf.unpack(jax.tree.map(usable, gradients, args))


def _if_float(leaf):
    return leaf if is_float(leaf) else None


def batched(fun):
    """`fun` mapped over two versions of its second argument."""

    def mapped(first, second, third):
        both = jax.tree.map(lambda x: jnp.stack([x, -x]), second)
        return jax.vmap(lambda x: jf.unpack(fun(first, x, third)))(both)

    return mapped


def descent(fun):
    """A train step for a network."""

    def step(weights, x, lengths):
        loss, gradients = jax.value_and_grad(lambda w: checksum(fun(w, x, lengths)))(weights)
        return jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradients), loss

    return step


def tangent(fun):
    """The results of `fun`, and their derivative along a change of its second argument."""

    def differentiated(first, second, third):
        direction = jax.tree.map(lambda x: weights_like(x).astype(x.dtype), second)
        results, tangents = jax.jvp(
            lambda x: jf.unpack(fun(first, x, third)), (second,), (direction,)
        )
        return results, jax.tree.map(_if_float, tangents)

    return differentiated


# What goes inside and outside the `jit`, and how often for networks and for updates.
_TRANSFORMS = {
    (unchanged, unchanged): (6, 12),
    (gradient, unchanged): (7, 1),
    (unchanged, gradient): (3, 3),
    (unchanged, batched): (1, 1),
    (gradient, tangent): (0.7, 0),
}


@dataclasses.dataclass(frozen=True)
class Program:
    """`outside(jit(fun))(*args)`.

    Attributes:
      args: NumPy arrays.
      pack: What `jf.jit` is given in place of the first argument.
      replaces_first: Whether `fun` returns the next value of its first argument.
      rounding: The relative error that its dtypes and its longest sum account for.
    """

    fun: Callable
    args: tuple
    outside: Callable
    pack: Callable
    replaces_first: bool
    rounding: float
    memory_budget: int | str | None
    target: str


def generate(seed):
    rng = random.Random(seed)
    half = rng.choice([None] * 8 + [jnp.bfloat16, jnp.float16])
    main = (recurrent, masking, update)[seed % 3]
    inside, outside = rng.choices(
        list(_TRANSFORMS), [w[main is update] for w in _TRANSFORMS.values()]
    )[0]
    budget, pack = None, unchanged
    is_stack = main is recurrent and inside is gradient and seed % 2 == 0
    if main is update:
        fun, args = update(rng), update_arguments(rng, half)
        pack = rng.choice([jf.pack] * 5 + [_pack_small_leaves, _pack_moments, unchanged])
    else:
        if inside is gradient and main is recurrent and not is_stack and rng.random() < 0.6:
            budget = rng.choice(["sqrt", "sqrt", "sqrt", 1])
        long = main is recurrent and rng.random() < (0.9 if budget else 0.25)
        dtype = half if half and rng.random() < 0.5 else np.float32
        fun = network(rng, stacked if is_stack else main, half)
        args = network_arguments(rng, dtype, long=long)
        if inside is gradient and rng.random() < 0.25:
            inside, pack = descent, jf.pack
    if rng.random() < 0.3:
        _spoil(rng, args)
    return Program(
        fun=inside(fun),
        args=args,
        outside=outside,
        pack=pack,
        replaces_first=inside is descent or main is update,
        rounding=rounding_of(half or np.float32, args[1][..., 0].size if main is recurrent else 0),
        memory_budget=budget,
        target="gpu" if is_stack or (main is not masking and rng.random() < 0.3) else "cpu",
    )


def _pack_small_leaves(state):
    return jf.pack(state, max_leaf_size=3)


def _pack_moments(state):
    return State(state.params, jf.pack(state.moment), jf.pack(state.average), state.count)


def _spoil(rng, args):
    """Put a NaN, an infinity or a zero into the batch, or into the gradients."""
    leaf = rng.choice([leaf for leaf in jax.tree.leaves(args[1]) if leaf.size])
    leaf.flat[rng.randrange(leaf.size)] = rng.choice([np.nan, np.nan, np.inf, -np.inf, 0, -0.0])
