"""`jf.jit` against `jax.jit` on generated programs. `python -m tests.properties` runs many more."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxopt_fuse as jf
from tests.properties import kinds
from tests.properties.agreement import assert_agrees, assert_same_maths, rounding_of
from tests.properties.check import check, passes_that_fire
from tests.properties.programs import Program, generate, unchanged
from tests.properties.reference import in_float64

SEEDS = range(60)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_program_agrees(seed):
    check(generate(seed))


# With the last three, XLA's unoptimised code for the original gives a gradient that is NaN.
@pytest.mark.parametrize("seed", [0, 1, 2, 700134, 700152, 700164])
def test_a_generated_attention_is_fused_and_agrees(seed):
    fired, _ = kinds.run("attention", seed)
    assert "attention/fused-attention" in fired


def test_the_generated_programs_exercise_every_pass():
    fired = [name for seed in SEEDS for name in passes_that_fire(generate(seed))]
    for name, share in {"loops": 0.2, "buckets": 0.2, "masks": 0.1, "budget": 0.03}.items():
        assert fired.count(name) >= share * len(SEEDS), name


def test_a_seed_always_gives_the_same_arguments():
    np.testing.assert_equal(generate(7).args, generate(7).args)


def test_an_argument_that_is_lost_is_noticed():
    def step(weights, x, _):
        return [w - 0.1 * g for w, g in zip(weights, x, strict=True)]

    args = [np.ones(2, np.float32)] * 2, [np.ones(2, np.float32)] * 2, ()
    program = Program(step, args, unchanged, jf.pack, True, 0, None, "cpu")
    check(program)
    with pytest.raises(AssertionError, match="was donated"):
        check(dataclasses.replace(program, replaces_first=False))


def running_sum(x):
    return np.cumsum(x)[-1]


def judge(ours):
    x = np.random.default_rng(0).standard_normal(2000).astype(np.float32)
    assert_same_maths(ours, running_sum, running_sum, (x,), rounding_of(np.float32))


def test_the_tolerance_allows_a_sum_in_another_order():
    judge(lambda x: functools.reduce(np.add, x.reshape(40, 50)).sum())


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (lambda x: running_sum(x) * np.float32(1 + 2e-5), "float64 reference"),
        (lambda x: running_sum(x.astype(np.float16).astype(x.dtype)), "float64 reference"),
        (lambda x: running_sum(x[1:]), "float64 reference"),
        (lambda x: np.float32("nan"), "NaNs and infinities"),
        (lambda x: jnp.asarray(float(running_sum(x))), "changed its type"),
    ],
    ids=["twenty parts in a million", "half precision", "a lost term", "a NaN", "a weak type"],
)
def test_the_tolerance_rejects(fault, complaint):
    with pytest.raises(AssertionError, match=complaint):
        judge(fault)


def noisy_total(xs, key, spoil=lambda total: total):
    step = lambda total, x: (total + x * jax.random.uniform(key, x.shape, jnp.float32), None)
    return spoil(lax.scan(step, jnp.zeros(xs.shape[1:], jnp.float32), xs)[0])


def test_the_reference_widens_a_program_and_keeps_its_random_numbers():
    args = np.array([[1e8], [1], [-1e8]], np.float32), jax.random.key(0)
    exact = np.asarray(in_float64(noisy_total, args)(*args))
    assert exact.dtype == np.float64
    np.testing.assert_allclose(exact, jax.random.uniform(args[1], (1,)), rtol=1e-7)


def test_any_function_may_reorder_its_sums_but_not_lose_five_parts_in_a_million():
    args = np.random.default_rng(0).standard_normal((500, 64), np.float32), jax.random.key(0)
    assert_agrees(lambda xs, key: noisy_total(xs[::-1], key), noisy_total, args)
    spoiled = functools.partial(noisy_total, spoil=lambda total: total * (1 + 5e-6))
    with pytest.raises(AssertionError, match="float64 reference"):
        assert_agrees(spoiled, noisy_total, args)
