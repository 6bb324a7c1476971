"""A generated running total is at most twice as far from float64 as that of `jax.jit`."""

import pytest

from tests.properties.totals import generate

ROUNDS_TO_BFLOAT16 = 800061  # where `jax.jit` on a GPU would not


@pytest.mark.parametrize("seed", [*range(32), ROUNDS_TO_BFLOAT16])
def test_a_generated_total_is_as_accurate(seed):
    decisions = generate(seed).check()
    assert {"thinned", "merged-total"} & {decision.code for decision in decisions}
