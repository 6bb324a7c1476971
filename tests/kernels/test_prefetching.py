"""Which kernels call their inputs into the cache, and that none of them reads out of bounds."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from examples.models.scans import gae
from jaxopt_fuse._kernels import mapping
from tests.kernels.checks import as_kernels, check
from tests.passes.loops.checks import normal


def prefetches(result):
    (listing,) = (x.listing for x in result.decisions if x.code == "one-kernel")
    return "prefetch(" in listing


def slow(xs, ys):
    def step(h, pair):
        for _ in range(8):
            h = jnp.tanh(h * pair[0] + pair[1])
        return h, h

    return lax.scan(step, xs[0], (xs, ys))[1]


@pytest.mark.parametrize(
    ("fun", "shape", "expected"),
    [
        pytest.param(gae, (4096, 8192), True, id="waits for memory"),
        pytest.param(gae, (256, 8192), False, id="is in the cache"),
        pytest.param(gae, (256, 2**18), False, id="keeps the memory busy"),
        pytest.param(slow, (4096, 8192), False, id="computes for longer than it waits"),
    ],
)
def test_only_a_kernel_that_waits_for_memory_prefetches(fun, shape, expected):
    xs = jax.ShapeDtypeStruct(shape, jnp.float32)
    assert prefetches(as_kernels(fun, xs, xs)) == expected


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("steps", [2, 67, 128])
def test_no_step_past_the_end_is_touched(steps, reverse, threads, monkeypatch):
    def fun(xs):
        step = lambda h, x: (0.5 * h[:, ::-1] + x,) * 2
        return lax.scan(step, jnp.zeros_like(xs[0]), xs, reverse=reverse)

    monkeypatch.setattr(mapping, "_steps_prefetched", lambda step, ahead, *_: 3 * ahead)
    xs = normal(steps, 33, 3)
    assert prefetches(as_kernels(fun, xs, threads=threads))
    check(fun, xs, threads=threads)
