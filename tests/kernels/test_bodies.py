"""Random steps. `python -m tests.kernels` runs many more."""

import pytest

from tests.kernels.bodies import check_seed


@pytest.mark.parametrize("seed", [302, 571, 892])
def test_gradients_at_a_clamped_index_which_the_assembler_can_get_wrong(seed):
    assert check_seed(seed) == 2


def test_random_steps_agree():
    assert sum(check_seed(seed) > 0 for seed in range(12)) >= 11
