"""A generated running total is at most twice as far from float64 as that of `jax.jit`."""

import jax
import pytest

from tests.helpers import run_passes
from tests.properties.agreement import assert_as_accurate
from tests.properties.check import quickly
from tests.properties.totals import generate


@pytest.mark.parametrize("seed", range(32))
def test_a_generated_total_is_as_accurate(seed):
    totals = generate(seed)
    with jax.enable_x64(totals.x64):
        fun, _, decisions = run_passes(
            totals.fun, *totals.args, passes=("loops", "buckets"), target=totals.target
        )
        assert {"thinned", "merged-total"} & {decision.code for decision in decisions}
        assert_as_accurate(fun, totals.fun, totals.args, quickly())
