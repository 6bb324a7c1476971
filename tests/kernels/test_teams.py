"""Products by weights on the chip: each kind of team, each format, and sizes that need padding."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxopt_fuse._kernels.teams import choice
from jaxopt_fuse._kernels.teams.team import Members
from tests.helpers import assert_trees_match
from tests.kernels.checks import as_kernels, check, forced
from tests.passes.loops.checks import evaluate, normal

TEAMS = {
    "one block": Members(1, 1, 1, 128),
    "one block of 16 rows": Members(1, 1, 16, 512),
    "cluster": Members(4, 4, 2, 128, is_cluster=True),
    "cluster with idle blocks": Members(3, 2, 1, 128, is_cluster=True),
    "scattered": Members(4, 4, 2, 128),
    "scattered with idle blocks": Members(12, 2, 1, 128),
}


@contextlib.contextmanager
def on_team(members, spare_registers=32):
    with (
        mock.patch.object(choice, "_teams", lambda *_: [members]),
        mock.patch.object(choice, "_SPARE_REGISTERS", spare_registers),
        forced(is_by_rows=False),
    ):
        yield


def there_and_back(w, xs, precision=None):
    """A product by `w` and one by its transpose."""

    def step(h, x):
        wide = jnp.tanh(jnp.dot(h, w, precision=precision))
        return (x + jnp.dot(wide, w.T, precision=precision),) * 2

    return lax.scan(step, xs[0], xs)


def arguments(rows, depth, columns, dtype=np.float32):
    w = normal(depth, columns, scale=(depth + columns) ** -0.5, dtype=dtype)
    return w, normal(3, rows, depth, dtype=dtype)


def distance(actual, exact):
    return np.linalg.norm(np.float64(actual) - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("members", TEAMS.values(), ids=TEAMS)
def test_float32_is_exact(members):
    with on_team(members):
        result = check(there_and_back, *arguments(members.rows + 1, 21, 150), atol=1e-5)
    assert "Exact" in result.decisions[0].listing


@pytest.mark.parametrize(
    ("dtype", "format", "team"),
    [
        (jnp.bfloat16, "BFloat16", "one block of 16 rows"),
        (jnp.bfloat16, "BFloat16", "cluster"),
        (jnp.float16, "Float16", "scattered with idle blocks"),
        (jnp.float32, "TensorFloat32", "scattered"),
    ],
)
def test_matrix_units(dtype, format, team):
    w, xs = arguments(9, 70, 37, dtype)
    fun = lambda w, xs: there_and_back(w, xs, lax.Precision.DEFAULT)
    with on_team(TEAMS[team]):
        result = as_kernels(fun, w, xs)
    assert f", {format}, " in result.decisions[0].listing
    exact = evaluate(there_and_back, w.astype(np.float32), xs.astype(np.float32))[1]
    eps = jnp.finfo(jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float16).eps
    assert distance(evaluate(result.fun, w, xs)[1], exact) < float(eps)


def test_weights_that_the_registers_have_no_room_for():
    with on_team(TEAMS["one block"], spare_registers=170):
        listing = check(there_and_back, *arguments(2, 100, 100), atol=1e-5).decisions[0].listing
    chunks, held = map(int, listing.split(">;")[1].split(", ")[-2:])
    assert 0 < held < chunks


@pytest.mark.parametrize("team", ["one block", "cluster"])
def test_a_nan_or_an_infinity_stays_in_its_row(team):
    w, xs = arguments(5, 21, 40)
    xs[1, 1, 3], xs[2, 3, 20] = np.nan, np.inf
    with on_team(TEAMS[team]):
        check(there_and_back, w, xs, atol=1e-5)


@pytest.mark.parametrize("team", ["one block", "cluster", "scattered"])
def test_a_matrix_for_each_head(team):
    def fun(w, xs):
        def step(h, x):
            heads = jnp.einsum("bhk,hkn->bhn", h.reshape(-1, 3, 20), w)
            return (jnp.tanh(x + heads.reshape(h.shape)),) * 2

        return lax.scan(step, xs[0], xs)

    with on_team(TEAMS[team]):
        check(fun, normal(3, 20, 20, scale=0.2), normal(3, 5, 60), atol=1e-5)


@pytest.mark.parametrize("team", ["one block", "cluster"])
def test_an_ensemble_has_a_team_for_each_member(team):
    w, xs = normal(3, 12, 20, scale=0.2), normal(3, 4, 5, 12)
    with on_team(TEAMS[team]):
        check(jax.vmap(there_and_back), w, xs, atol=1e-5)


def test_a_small_matrix_beside_a_large_one():
    def fun(w, down, up, xs):
        return lax.scan(lambda h, x: (jnp.tanh(x + h @ w + jnp.sin(h @ down) @ up), h), xs[0], xs)

    shapes = (256, 256), (256, 4), (4, 256), (100, 32, 256)
    (verdict,) = as_kernels(fun, *(jax.ShapeDtypeStruct(x, "float32") for x in shapes)).decisions
    assert verdict.listing.count("Weights<") == 3


def test_a_linear_loop_with_a_mailbox_can_be_transposed():
    w, xs = arguments(3, 20, 20)
    fun = lambda xs: lax.scan(lambda h, x: (h @ w + x,) * 2, jnp.zeros((3, 20)), xs)[1]
    with on_team(TEAMS["scattered"]):
        ours = as_kernels(fun, xs).fun
    assert_trees_match(*(jax.linear_transpose(f, xs)(xs) for f in (ours, fun)), atol=1e-5)


def test_weights_that_a_step_uses_twice_are_held_once():
    def fun(w, xs):
        def step(h, x):
            slope = lambda h: jnp.tanh(w.astype(jnp.float32) @ h) + x
            return h + 0.1 * slope(h + 0.05 * slope(h)), h

        return lax.scan(step, xs[0], xs)

    with on_team(TEAMS["cluster"]):
        result = check(
            fun, normal(20, 20, scale=0.2, dtype=np.float16), normal(3, 20, 5), atol=1e-5
        )
    assert result.decisions[0].listing.count("Weights<") == 1
