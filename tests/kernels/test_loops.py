"""The forms of loop that become kernels, and those that don't."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxopt_fuse as jf
from examples.models.simulations import cart_pole, van_der_pol
from tests.helpers import assert_trees_match
from tests.kernels.checks import as_kernels, check, forced, leaky
from tests.passes.loops.checks import normal, rewrite, with_gradients


def kernel_verdicts(fun, *args, target="sm_90"):
    decisions = rewrite(fun, *args, target=target, passes=("loops", "kernels")).decisions
    return [x for x in decisions if x.pass_name == "kernels"]


@pytest.mark.parametrize(("steps", "rows"), [(2, 1), (37, 33), (67, 130)])
def test_any_length_and_any_number_of_rows(steps, rows):
    check(leaky, normal(rows, scale=0.3), normal(steps, rows))


@pytest.mark.parametrize("threads", [1, 4])
def test_carries_that_swap_stay_or_are_replaced(threads):
    def fun(w, xs):
        def step(carry, x):
            a, b, same, _ = carry
            return (b + x, a[:, ::-1], same, w), a * carry[3]

        return lax.scan(step, (w, 2 * w, 3 * w, 4 * w), xs)

    check(fun, normal(5, 3), normal(7, 5, 3), threads=threads)


def test_the_gradient_of_shared_weights_keeps_the_rows_apart():
    fun = with_gradients(lambda w, xs: leaky(jnp.tanh(w), xs))
    result = check(fun, normal(3), normal(9, 40, 3), threads=1, atol=1e-4)
    assert all("120 rows" in x.message for x in result.decisions if x.code == "one-kernel")


def test_a_step_that_only_adds_up_products_of_its_inputs():
    step = lambda total, x: (total + jnp.einsum("bi,bj->ij", *x), None)
    fun = lambda xs, ys: lax.scan(step, jnp.zeros((4, 4)), (xs, ys))[0]
    check(fun, normal(9, 3, 4), normal(9, 3, 4))


def test_a_carry_that_becomes_a_python_scalar():
    step = lambda carry, x: ((jnp.sin(carry[0]) + x, carry[1] + 0.5, 1.0), None)
    check(lambda xs: lax.scan(step, (xs[0], 0.0, xs[0]), xs)[0], normal(9))


def test_a_fori_loop():
    fun = lambda xs: lax.fori_loop(0, 9, lambda i, h: jnp.sin(h) + i * xs[8 - i], xs[0])
    check(fun, normal(9, 5))


def test_lengths():
    def fun(w, xs):
        step = lambda h, x: (jnp.tanh(w * h + x),) * 2
        return jf.scan(step, jnp.zeros_like(xs[0]), xs, lengths=jnp.array([0, 40, 7]))

    args = normal(4), normal(40, 3, 4)
    with forced():
        ours = jf.jit(with_gradients(fun), target="sm_90")
        assert "loop_kernel" in str(ours.trace(*args).jaxpr)
        assert_trees_match(ours(*args), jax.jit(with_gradients(fun))(*args), atol=1e-4)


def test_the_blocks_of_a_budget():
    args = normal(4, scale=0.3), normal(64, 3, 4)
    fun = jax.grad(lambda w, xs: jnp.sum(leaky(w, xs)[0]))
    with forced():
        ours = jf.jit(fun, target="sm_90", memory_budget="sqrt")
        assert {"cut-into-blocks", "one-kernel"} <= {
            x.code for x in jf.explain(ours, *args).rewrites
        }
        assert_trees_match(ours(*args), jax.jit(fun)(*args), atol=1e-5)


@pytest.mark.parametrize("threads", [1, 32])
def test_each_row_of_a_while_loop_stops_on_its_own(threads):
    def collatz(n):
        step = lambda s: (jnp.where(s[0] % 2, 3 * s[0] + 1, s[0] // 2), jnp.roll(s[1], 1) + s[0])
        return lax.while_loop(lambda s: s[0] != 1, step, (n, jnp.arange(3)))

    check(jax.vmap(collatz), np.arange(1, 40, dtype=np.int32), threads=threads)


def test_a_carry_that_the_test_does_not_read_stops_with_its_row():
    halvings = lambda x: lax.while_loop(lambda s: s[0] > 1, lambda s: (s[0] / 2, s[1] + 1), (x, 0))
    check(jax.vmap(halvings), np.float32([1, 9, 100, 3]))
    grown = lambda x, n: lax.fori_loop(0, n, lambda _, x: 1.5 * x + 1, x)
    check(jax.vmap(grown), normal(5, 2), np.arange(5, dtype=np.int32))


def test_a_carry_that_starts_as_a_python_number_and_ends_as_an_array():
    step = lambda s: (s[0] / 2, s[1] + s[0].sum())
    check(lambda x: lax.while_loop(lambda s: s[0].max() > 1, step, (x, 0.0)), normal(5, scale=9))


def halving(
    test, step=lambda x, is_on: jnp.where(is_on[:, None], x / 2, x), scalar=lambda n: n + 3
):
    """Rows batched by hand, which each count their steps. `test` is given those that go on."""

    def is_on(state):
        return (state[0] > 1).any(1)

    def body(state):
        return step(state[0], is_on(state)), state[1] + is_on(state), scalar(state[2])

    def run(x):
        start = x, jnp.zeros(len(x), int), jnp.int8(120)
        return lax.while_loop(lambda state: test(is_on(state), state[2]), body, start)

    return run


def stops_by_rows(fun, *args):
    (verdict,) = check(fun, *args).decisions
    return "for each of" in verdict.message


HALVED = np.float32([[1, 0], [9, 2], [3, 100], [np.nan, 3], [-0.0, -np.inf]])


@pytest.mark.parametrize(
    "fun",
    [
        halving(lambda on, n: on.any()),
        halving(lambda on, n: (n != -127) & ~jnp.all(~on)),
        halving(lambda on, n: ~((n == -127) | jnp.all(~on))),
        halving(lambda on, n: on.any(), lambda x, on: x - jnp.where(on[:, None], 7, 0)),
    ],
    ids=["any", "not all, and a limit", "neither all nor a limit", "less zero"],
)
def test_rows_that_are_batched_by_hand_stop_on_their_own(fun):
    assert stops_by_rows(fun, HALVED)


def test_a_loop_that_stops_by_rows_can_be_transformed():
    fun = halving(lambda on, n: on.any())
    ours = as_kernels(fun, HALVED).fun
    for transform in jax.vmap, jax.jacfwd:
        x = np.stack([HALVED, HALVED / 8]) if transform is jax.vmap else HALVED
        results = (jax.jit(transform(lambda x, f=f: f(x)[0] + f(x)[2]))(x) for f in (ours, fun))
        assert_trees_match(*results)


def test_a_flag_in_the_carry_stops_its_row():
    def root(a):
        def step(state):
            x, done = state
            better = (x + a / x) / 2
            return jnp.where(done, x, better), done | (abs(better - x) < 1e-3)

        return lax.while_loop(lambda state: ~state[1].all(), step, (a, a < 0))

    assert stops_by_rows(root, np.float32([2, -1, 900]))


def test_flags_that_read_an_argument_and_keep_their_axes():
    def shrink(x, tolerance):
        is_on = lambda x: jnp.linalg.norm(x, axis=1, keepdims=True) > tolerance
        return lax.while_loop(lambda x: is_on(x).any(), lambda x: jnp.where(is_on(x), x / 2, x), x)

    assert stops_by_rows(shrink, HALVED[:4], np.float32(0.7))


@pytest.mark.parametrize(
    "options",
    [
        {"step": lambda x, on: x / 2},
        {"step": lambda x, on: x - on[:, None] * x / 2},
        {"step": lambda x, on: jnp.where(on[:, None], x / 2, 0 - x)},
        {"step": lambda x, on: jnp.where(on[:, None], x / 2 - jnp.roll(x > 1, 1, 0), x)},
        {"step": lambda x, on: jnp.where(on[::-1, None], x, x / 2) - 1},
        {"scalar": lambda n: n * 3},
        {"test": lambda on, n: (on & (n > 0)).any()},
        {"test": lambda on, n: ~(jnp.all(~on) & (n < 0))},
    ],
    ids=["unmasked", "product", "negated", "mixed", "other row", "no counter", "by a scalar", "or"],
)
def test_rows_that_may_change_until_all_are_done_run_together(options):
    assert not stops_by_rows(halving(**{"test": lambda on, n: on.any()} | options), HALVED[:4])


def test_an_adaptive_solver():
    solve, dampings = lambda x: van_der_pol(x, 1.0), np.float32([0.5, 1, 4])
    for batched in jax.vmap(solve), solve:
        assert "for each of 3 rows" in check(batched, dampings, atol=1e-4).decisions[0].message


@pytest.mark.parametrize("threads", [1, 32])
def test_a_rollout(threads):
    fun = jax.vmap(lambda policy, key: cart_pole(policy, key, 30), (None, 0))
    policy = normal(4, 6), normal(6), normal(6, 2)
    check(fun, policy, jax.random.split(jax.random.key(0), 3), threads=threads)


def scanning(step):
    return lambda xs: lax.scan(lambda h, x: (step(h + x), None), xs[0], xs)[0]


@pytest.mark.parametrize(
    ("step", "shape", "code", "named"),
    [
        (jnp.sort, (8, 4), "unknown-operation", "sort"),
        (lambda h: h.at[h.argmax()].apply(jnp.sin), (8,), "unknown-operation", "scatter"),
        (lambda h: lax.reduce_precision(h, 5, 2), (8,), "unknown-operation", "reduce_precision"),
        (lambda h: jnp.exp(1j * h).real, (8,), "unknown-dtype", "complex64"),
        (lambda h: jax.debug.callback(id, h) or h, (8,), "has-effects", "side effects"),
        (jax.nn.softmax, (2**20,), "large-row", "1,048,576"),
        (lambda h: jnp.tanh(h @ h), (4, 64, 64), "large-row", "262,144"),
    ],
)
def test_a_refusal_names_its_cause(step, shape, code, named):
    (verdict,) = kernel_verdicts(scanning(step), jax.ShapeDtypeStruct((100, *shape), "float32"))
    assert (verdict.applied, verdict.code) == (False, code) and named in verdict.message


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_only_a_cuda_architecture_gets_kernels(target):
    assert not kernel_verdicts(leaky, normal(8), normal(100, 8), target=target)
