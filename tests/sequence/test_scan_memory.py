import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import jaxopt_fuse as jf
from tests.sequence.scan_cells import (
    assert_close,
    least_in,
    lstm_cell,
    normal,
    tanh_cell,
    temporary_bytes,
    total,
)

W, H0 = normal(0, 8, 8), normal(1, 4, 8)


def gradients(scan, **options):
    def loss(w, init, xs):
        carry, ys = scan(tanh_cell(w), init, xs, **options)
        return total(carry) + total(ys), ys

    return jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))


def lstm_gradient(steps, scan=jf.scan, argnums=0, **options):
    """Return the gradient of an LSTM of 128 units on 32 rows, and the types of its arguments."""

    def loss(w, xs):
        zeros = jnp.zeros((32, 128))
        return total(scan(lstm_cell(w), (zeros, zeros), xs, unroll=1, **options)[1])

    types = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(144, 512), (steps, 32, 16)]]
    return jax.jit(jax.grad(loss, argnums)), *types


def least_budget(steps, **options):
    fun, *types = lstm_gradient(steps, memory_budget=1, **options)
    with pytest.raises(ValueError, match="memory_budget=1 cannot be met") as error:
        fun.eval_shape(*types)
    return least_in(error)


def test_without_lengths_or_a_budget_it_is_lax_scan():
    def program(scan):
        return str(
            jax.make_jaxpr(lambda xs: scan(tanh_cell(W), H0, xs, 5, True))(normal(2, 5, 4, 8))
        )

    assert program(jf.scan) == program(lax.scan)


@pytest.mark.parametrize(("steps", "reverse"), [(1, False), (100, False), (97, True)])
def test_gradients_are_those_of_lax_scan(strict, steps, reverse):
    args = W, H0, normal(2, steps, 4, 8)
    actual = gradients(jf.scan, reverse=reverse, memory_budget="sqrt")(*args)
    assert_close(actual, gradients(lax.scan, reverse=reverse)(*args))


@pytest.mark.usefixtures("on_cpu")
def test_the_least_budget_nests_deeper_and_keeps_the_gradients():
    def loss(scan, h, **options):
        step = lambda h, _: (jnp.sin(h) + 0.01, None)
        return scan(step, h, length=211, **options)[0].sum()

    h = normal(0, 4096)
    with pytest.raises(ValueError, match="least") as error:
        loss(jf.scan, h, memory_budget=1)
    deep, shallow = (
        jax.jit(jax.grad(lambda h, budget=budget: loss(jf.scan, h, memory_budget=budget)))
        for budget in (least_in(error), "sqrt")
    )
    assert_close(deep(h), jax.grad(lambda h: loss(lax.scan, h))(h))
    assert temporary_bytes(deep, h) < temporary_bytes(shallow, h)


def test_sqrt_keeps_a_twentieth_and_grows_as_the_root():
    plain = temporary_bytes(*lstm_gradient(1000, lax.scan))
    short, long = (temporary_bytes(*lstm_gradient(n, memory_budget="sqrt")) for n in (1000, 10_000))
    assert short <= 0.05 * plain
    assert long <= 4 * short


@pytest.mark.parametrize(
    ("steps", "options"), [(23, {"argnums": (0, 1)}), (9, {"lengths": [5] * 32})]
)
@pytest.mark.usefixtures("on_cpu")
def test_the_least_budget_is_met_and_one_byte_less_is_refused(steps, options):
    least = least_budget(steps, **options)
    assert least < temporary_bytes(*lstm_gradient(steps, **options))
    assert temporary_bytes(*lstm_gradient(steps, memory_budget=least, **options)) <= least
    fun, *types = lstm_gradient(steps, memory_budget=least - 1, **options)
    with pytest.raises(ValueError, match=f"is {least} bytes"):
        fun.eval_shape(*types)


LOSSES = {
    "last carry": lambda carry, ys: total(carry),
    "all outputs": lambda carry, ys: total(ys),
    "their sum": lambda carry, ys: ys.sum(),
}


def wide_gradient(loss, budget):
    def run(w, xs):
        return LOSSES[loss](*jf.scan(tanh_cell(w), jnp.zeros((64, 8)), xs, memory_budget=budget))

    return jax.jit(jax.grad(run)), W, normal(2, 36, 1, 8)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.usefixtures("on_cpu")
def test_what_sqrt_takes_is_met(loss):
    budget = temporary_bytes(*wide_gradient(loss, "sqrt"))
    (fun, *args), (plain, *_) = wide_gradient(loss, budget), wide_gradient(loss, None)
    compiled = fun.lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= budget
    assert_close(compiled(*args), plain(*args))


def test_outputs_count_only_if_the_loss_reads_them():
    budget = temporary_bytes(*wide_gradient("last carry", "sqrt"))
    with pytest.raises(ValueError, match="cannot be met for a scan of 36 steps"):
        temporary_bytes(*wide_gradient("all outputs", budget))


@pytest.mark.usefixtures("on_cpu")
def test_a_tight_budget_allows_second_derivatives_and_vmap():
    budget = temporary_bytes(*wide_gradient("last carry", "sqrt"))

    def curvature(budget):
        fun, w, xs = wide_gradient("last carry", budget)
        along = lambda xs: jax.jvp(lambda w: fun(w, xs), (w,), (w,))
        return jax.jit(jax.vmap(along))(jnp.stack([xs, -xs]))

    assert_close(curvature(budget), curvature(None))


def test_a_step_with_a_callback_runs_under_a_budget_in_bytes():
    seen = []

    def step(h, x):
        io_callback(lambda x: seen.append(int(x)), None, x, ordered=True)
        return h + x, None

    assert jax.jit(lambda xs: jf.scan(step, 0.0, xs, memory_budget=2**20)[0])(jnp.arange(4.0)) == 6
    jax.effects_barrier()
    assert seen == [0, 1, 2, 3]


def test_a_budget_that_the_plain_loop_meets_recomputes_nothing():
    fun, *types = lstm_gradient(100, memory_budget=1e9)
    assert str(fun.trace(*types).jaxpr).count("scan[") == 2


@pytest.mark.usefixtures("on_cpu")
def test_a_budget_that_sqrt_meets_recomputes_no_more_than_sqrt():
    def loops(budget):
        fun, *types = lstm_gradient(1000, memory_budget=budget)
        return str(fun.trace(*types).jaxpr).count("scan[")

    budget = 1.3 * temporary_bytes(*lstm_gradient(1000, memory_budget="sqrt"))
    assert loops(budget) == loops("sqrt")


def test_second_derivatives_and_vmap():
    xs = normal(2, 2, 53, 4, 8)

    def curvature(scan, xs, **options):
        loss = lambda xs: total(scan(tanh_cell(W), H0, xs, **options)[0])
        return jax.jvp(jax.grad(loss), (xs,), (xs,))

    assert_close(
        jax.jit(jax.vmap(lambda xs: curvature(jf.scan, xs, memory_budget="sqrt")))(xs),
        jax.jit(jax.vmap(lambda xs: curvature(lax.scan, xs)))(xs),
    )


def test_python_scalars_keys_and_integers_ride_in_the_carry():
    def step(carry, key):
        h, count, weight = carry
        h = jnp.tanh(h + jax.random.normal(key, h.shape))
        return (h, count + 1, weight + h.mean()), count

    args = step, (H0, 0, 0), jax.random.split(jax.random.key(0), 53)
    assert_close(jf.scan(*args, memory_budget="sqrt"), lax.scan(*args))


def test_a_step_without_a_reverse_derivative_still_runs():
    def step(h, x):
        return lax.while_loop(lambda h: h.sum() > 1, lambda h: h / 2, h + x), None

    args = step, jnp.ones(64), np.ones((50, 64), np.float32)
    assert_close(jf.scan(*args, memory_budget="sqrt"), lax.scan(*args))


@pytest.mark.parametrize("budget", ["log", 0, -5, float("nan"), True, np.ones(2)])
def test_a_bad_budget_is_refused(budget):
    with pytest.raises((TypeError, ValueError), match='memory_budget must be None, "sqrt" or'):
        jf.scan(tanh_cell(W), H0, length=3, memory_budget=budget)
