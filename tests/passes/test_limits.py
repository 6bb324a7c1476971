"""A step that is too large or too deeply nested is declined, at a cost that does not grow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxopt_fuse as jf
from jaxopt_fuse import _ir as ir
from jaxopt_fuse._kernels.flatten import flatten
from jaxopt_fuse._passes import limits
from jaxopt_fuse._passes.pipeline import DEFAULT_PASSES, optimize
from jaxopt_fuse._passes.record import Context
from jaxopt_fuse._scan.refusal import Refusal
from jaxopt_fuse._target import named
from tests.helpers import run_passes
from tests.ir.test_scale import lines_run

X = np.ones(4, np.float32)


def loop(x, length=100, step=lax.sin):
    return lax.scan(lambda h, _: (step(h), None), x, length=length)[0]


def nested(depth):
    """A loop's step, that many levels down."""
    if depth == 1:
        return loop
    return lambda x: lax.cond(x[0] > 0, nested(depth - 1), lax.neg, x)


def codes(fun, **context):
    return [x.code for x in run_passes(fun, X, passes=DEFAULT_PASSES, target="gpu", **context)[2]]


def test_the_deepest_step_is_rewritten_and_a_deeper_one_runs_as_written():
    assert codes(nested(limits.DEEPEST)) == ["unrolled"]
    deeper = nested(limits.DEEPEST + 1)
    report = jf.explain(jf.jit(deeper, target="sm_90"), X)
    assert [x.code for x in report.rewrites] == ["too-deep"]
    assert "nest over 32 deep" in str(report)


def test_a_body_counts_each_time_it_is_held(monkeypatch):
    twice = lambda x: loop(loop(x))
    monkeypatch.setattr(limits, "MOST_OPERATIONS", 4)
    assert codes(twice) == ["unrolled"] * 2
    monkeypatch.setattr(limits, "MOST_OPERATIONS", 3)
    assert codes(twice) == ["too-large"]


def test_declining_takes_no_longer_for_a_larger_step(monkeypatch):
    def work(depth):
        fun = lax.sin
        for _ in range(depth):  # each level doubles the operations
            fun = jax.checkpoint(lambda x, inner=fun: inner(inner(x)))
        graph, context = ir.trace(fun, X), Context(named("sm_90"))
        count = lines_run(lambda: optimize(graph, DEFAULT_PASSES, context))
        assert [x.code for x in context.decisions] == ["too-large"]
        return count

    monkeypatch.setattr(limits, "MOST_OPERATIONS", 1000)
    assert work(30) < 2 * work(12)


def test_a_memory_budget_is_met_beyond_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "MOST_OPERATIONS", 1)
    gradient = jax.grad(lambda x: loop(x).sum())
    assert codes(gradient, memory_budget="sqrt") == ["too-large", "cut-into-blocks"]


def test_a_kernel_is_declined_before_its_inner_loops_are_written_out():
    def work(length):
        step = ir.trace(lambda x: loop(x, length), X)

        def decline():
            with pytest.raises(Refusal) as caught:
                flatten(step)
            assert caught.value.code == "large-step"

        return lines_run(decline)

    assert work(3001) == work(10**9)


def test_a_long_step_is_neither_unrolled_nor_made_a_kernel():
    def step(x):
        for _ in range(3001):
            x = lax.neg(x)
        return x

    *_, decisions = run_passes(
        lambda x: loop(x, step=step), jnp.ones(4), passes=DEFAULT_PASSES, target="sm_90"
    )
    assert {(x.pass_name, x.code) for x in decisions} == {
        ("loops", "large-step"),
        ("kernels", "large-step"),
    }
