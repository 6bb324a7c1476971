"""Runs of slice updates drawn at random: whatever the pass decides, the results must not change."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.helpers import assert_trees_equal, run_passes

SIZE = 5


def at(axis, index):
    return (slice(None),) * axis + (index,)


def random_loop(rng):
    """A loop over some slices of `x`, which often but not always keeps to its own."""
    axis, first, stride = rng.randrange(2), rng.randrange(SIZE), rng.choice([1, -1])
    count = rng.randint(1, SIZE - first if stride == 1 else first + 1)
    shift = rng.choice([0] * 6 + [1, -1])
    read_axis = rng.choice([axis] * 7 + [1 - axis])
    method = rng.choice(["set", "set", "add"])
    reads_original, unrolled = rng.random() < 0.25, rng.random() < 0.6

    def loop(x, original, lengths):
        def step(i, x):
            t = first + stride * i
            source = original if reads_original else x
            row = source[at(read_axis, (t + shift) % SIZE if shift else t)]
            return getattr(x.at[at(axis, t)], method)(jnp.where(t < lengths, -row, 3))

        if not unrolled:
            return lax.fori_loop(0, count, step, x)
        for i in range(count):
            x = step(i, x)
        return x

    return loop


@pytest.mark.parametrize("seed", range(10))
def test_results_and_gradients_are_unchanged(seed):
    rng = random.Random(seed)
    loops = [random_loop(rng) for _ in range(3)]

    def program(original, lengths):
        x = original
        for loop in loops:
            x = loop(x, original, lengths)
        return x

    def fun(x, lengths):
        result, pull_back = jax.vjp(lambda x: program(x, lengths), x)
        return result, pull_back(x)

    args = np.random.default_rng(seed).random((SIZE, SIZE), np.float32), np.array([5, 2, 4, 0, 3])
    rewritten, _, _ = run_passes(fun, *args, passes=("masks",))
    assert_trees_equal(jax.jit(rewritten)(*args), jax.jit(fun)(*args))
