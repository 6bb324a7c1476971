import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxopt_fuse as jf
from jaxopt_fuse._step.debug.interpreter import run_debug

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
X = np.array([3.0, 2.0, -1.0, 4.0], np.float32)


def debug(fun, *args):
    return run_debug(lambda *xs: jax.tree.leaves(fun(*xs)), *map(jnp.asarray, args))


def at(fun):
    """A pattern for the first line of `fun`'s body, or the line of a lambda."""
    line = fun.__code__.co_firstlineno + (fun.__name__ != "<lambda>")
    return re.escape(f"at {__file__}:{line}")


def log(x):
    return jnp.log(x)


def with_custom_jvp(fun):
    wrapped = jax.custom_jvp(fun)
    wrapped.defjvps(lambda tangent, *_: tangent)
    return wrapped


def test_results_match_jit_through_every_kind_of_nesting():
    @jax.custom_vjp
    def doubled_gradient(x):
        return x

    doubled_gradient.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))

    def loss(x):
        cell = jax.checkpoint(lambda c, x: (jnp.sin(c * x), jax.nn.relu(c)))
        last, ys = lax.scan(cell, 1.0, doubled_gradient(x), reverse=True)
        return lax.cond(last > 0, jnp.var, jnp.sum, ys * x)

    def fun(x):
        keys = lax.map(jax.random.key, jnp.arange(2))
        halve = lambda x: lax.while_loop(lambda v: v > x / 9 + 1, lambda v: v / 2, x)
        empty = lax.scan(lambda c, x: (c, x), x, x[:0])
        noise = jax.random.uniform(keys[1])
        return jax.value_and_grad(loss)(x), halve(x[3]), jax.vmap(halve)(x), empty, noise, 1.5

    for got, want in zip(debug(fun, X), jax.tree.leaves(jax.jit(fun)(X)), strict=True):
        assert jax.typeof(got) == jax.typeof(want)
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        jax.jit,
        jax.vmap,
        jax.checkpoint,
        with_custom_jvp,
        lambda f: lambda x: lax.cond(x[0] > 0, f, jnp.abs, x),
    ],
)
def test_the_first_nan_is_named_with_its_line(wrap):
    with pytest.raises(FloatingPointError, match=rf"first NaN arose in `log` {at(log)}\."):
        debug(lambda x: jnp.var(jnp.sqrt(wrap(log)(x) - 100) + 1), X)


def test_loops_name_their_steps_from_the_inside_out():
    def fun(x):
        return lax.scan(lambda c, row: (c, lax.map(log, row)), 0.0, x)[1]

    pattern = f"`log` {at(log)}, in step 2 of the scan {at(fun)}, in step 1 of the scan"
    with pytest.raises(FloatingPointError, match=pattern):
        debug(fun, np.stack([np.abs(X), X]))
    with pytest.raises(FloatingPointError, match="in step 2 of the while loop"):
        debug(lambda x: lax.while_loop(lambda v: v > -5, log, x), np.float32(2))


def test_a_nan_in_the_backward_pass_is_charged_to_the_forward_line():
    norm = lambda x: jnp.sqrt(jnp.sum(x * x))
    with pytest.raises(FloatingPointError, match=f"{at(norm)}, in the backward pass"):
        debug(jax.grad(norm), np.zeros(4, np.float32))


def test_the_overflow_behind_a_nan_is_named_too():
    grow = lambda x: jnp.exp(x * 10)
    with pytest.raises(FloatingPointError, match=f"`div`.* first Inf arose in `exp` {at(grow)}"):
        debug(lambda x: grow(x) / grow(x).sum(), X.astype(np.float16))


def test_a_masked_nan_only_warns_and_is_not_blamed_for_a_later_one():
    masked = lambda x: jnp.where(x > 0, log(x), 0)
    with pytest.warns(RuntimeWarning, match=f"`log` {at(log)}. It reached no result"):
        debug(masked, X)
    with pytest.raises(FloatingPointError, match="`sqrt`"):
        debug(lambda x: jnp.where(x > 0, log(x), jnp.sqrt(x)), X)


def test_a_nan_that_was_passed_in():
    padded = np.where(X > 0, X, np.nan)
    assert debug(lambda x: jnp.nansum(2 * x), padded) == [18]
    with pytest.raises(FloatingPointError, match=r"in an argument or a constant.*`mul`"):
        debug(lambda x: jnp.sum(2 * x), padded)


def test_an_error_names_its_operation_and_nothing_runs_after_it():
    seen = []

    def check(x):
        if x < 0:
            raise ValueError("negative input")
        return x

    checked = lambda x: jax.pure_callback(check, x, x)

    def cell(carry, x):
        y = checked(x)
        jax.debug.callback(lambda x: seen.append(float(x)), x)
        return carry + y, None

    with pytest.raises(Exception, match="negative input") as caught:
        debug(lambda xs: lax.scan(cell, 0.0, xs), X)
    assert re.search(f"`pure_callback` {at(checked)}, in step 2", caught.value.__notes__[-1])
    assert seen == [3, 2]


def test_nothing_is_donated():
    x = jnp.asarray(X)
    debug(jax.jit(lambda x: x + 1, donate_argnums=0), x)
    assert not x.is_deleted()


def test_mutable_references():
    def fun(x):
        total = jax.new_ref(x)
        total[...] += 1
        return total[...]

    np.testing.assert_array_equal(debug(fun, X)[0], X + 1)


def test_shard_map_is_one_operation():
    mesh = Mesh(np.array(jax.devices("cpu")), ("x",))
    mapped = jax.shard_map(log, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    x = jax.device_put(X, NamedSharding(mesh, P("x")))
    assert debug(mapped, abs(x))[0].sharding.is_equivalent_to(x.sharding, 1)
    with pytest.raises(FloatingPointError, match="`shard_map`"):
        debug(mapped, x)


def test_jit_with_debug_finds_why_a_packed_step_is_skipped():
    tx = jf.loss_scaled(optax.sgd(0.1))

    @jf.jit(debug=True)
    def step(state, x):
        loss = lambda params: jnp.sum(log(params["w"] * x) + params["b"])
        _, grads = jf.scaled_value_and_grad(loss, state["opt"])(state["params"])
        updates, opt = tx.update(grads, state["opt"])
        return {"params": optax.apply_updates(state["params"], updates), "opt": opt}

    params = {"w": np.ones_like(X), "b": np.ones_like(X)}
    state = jf.pack({"params": params, "opt": tx.init(params)})
    with pytest.warns(RuntimeWarning, match=f"`log` {at(log)}"):
        assert jf.loss_scale_status(step(state, X)).skipped
    assert not jf.loss_scale_status(step(state, abs(X))).skipped


def test_under_a_transformation_the_function_is_traced():
    assert jax.grad(lambda x: debug(log, x)[0])(2.0) == 0.5
    assert jax.grad(lambda x: debug(lambda y: x * y, 3.0)[0])(2.0) == 3
    assert np.isnan(jax.jit(lambda: run_debug(lambda x: [log(x)], X))()[0][2])
