"""Compares a function with itself, once its loops are kernels."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_fuse._kernels import mapping
from jaxopt_fuse._passes.loops.backends import timing
from tests.helpers import assert_trees_match
from tests.passes.loops.checks import QUICK, rewrite


def leaky(w, xs):
    return lax.scan(lambda h, x: (jnp.tanh(w * h + x),) * 2, jnp.zeros_like(xs[0]), xs)


@contextlib.contextmanager
def forced(threads=None, is_by_rows=True):
    """Test programs are too small to gain, and get a kernel all the same."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(timing, "KERNEL_MARGIN", 1e-9))
        if not is_by_rows:  # unless a step has no weights
            by_rows = mapping._by_rows
            last = lambda *args: [(1.0, option) for _, option in by_rows(*args)]
            stack.enter_context(mock.patch.object(mapping, "_by_rows", last))
        if threads is not None:
            stack.enter_context(
                mock.patch.object(mapping, "_group_sizes", lambda *_, **k: [threads])
            )
        yield


def as_kernels(fun, *args, threads=None, may_decline=False):
    with forced(threads):
        result = rewrite(fun, *args, target="sm_90", passes=("kernels",))
    verdicts = [x for x in result.decisions if x.pass_name == "kernels"]
    declined = [x.message for x in verdicts if not x.applied]
    assert verdicts and (may_decline or not declined), declined
    return result


def check(fun, *args, threads=None, rtol=1e-5, atol=1e-6):
    result = as_kernels(fun, *args, threads=threads)
    options = {**QUICK, "xla_allow_excess_precision": False}
    actual, expected = (jax.jit(f, compiler_options=options)(*args) for f in (result.fun, fun))
    assert_trees_match(actual, expected, rtol=rtol, atol=atol)
    return result
