"""Where no pass changes a step, XLA is given the program of `jax.jit` with its state donated."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_fuse as jf

# The weights are too large to be worth copying together for a global norm.
PARAMS = [jax.ShapeDtypeStruct((128, 128), jnp.float32)] * 4
X = jax.ShapeDtypeStruct((256, 128), jnp.float32)
OPTIMIZERS = {
    "clip": optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1)),
    "lamb": optax.lamb(0.1),
    "muon": optax.contrib.muon(0.1),
}


def train_step(tx):
    def loss(params, x):
        for w in params:
            x = x + jax.nn.gelu(jax.nn.standardize(x) @ w)
        return jnp.mean(x**2)

    def step(state, x):
        value, grads = jax.value_and_grad(loss)(state[0], x)
        updates, opt_state = tx.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), opt_state), value

    return step, (PARAMS, jax.eval_shape(tx.init, PARAMS)), X


def text(jitted, *args):
    """Without the names of the results, which the compiler does not read."""
    return re.sub(r' \{jax.result_info = "[^"]*"\}', "", jitted.lower(*args).as_text())


@pytest.mark.parametrize("name", ["clip", "lamb"])
def test_a_train_step_with_plain_state(name):
    step, *args = train_step(OPTIMIZERS[name])
    expected = text(jax.jit(step, donate_argnums=0), *args)
    assert text(jf.jit(step, target="sm_90"), *args) == expected


def test_state_that_never_changes_is_only_left_out_of_the_results():
    """Muon keeps its coefficients in its state. For a GPU its iteration would be unrolled."""
    step, *args = train_step(OPTIMIZERS["muon"])
    ours = text(jf.jit(step, target="cpu"), *args).splitlines()
    theirs = text(jax.jit(step, donate_argnums=0), *args).splitlines()
    differing = [a.split()[0] for a, b in zip(ours, theirs, strict=True) if a != b]
    assert differing == ["func.func", "return"]


def test_a_function_with_constants_calls_and_repeated_work():
    table = np.arange(128, dtype=np.float32)
    fun = lambda x: jnp.where(x > 0, jnp.sin(x), table) + jnp.sin(x)
    assert text(jf.jit(fun, target="sm_90"), X) == text(jax.jit(fun), X)


def test_an_array_that_only_dead_code_reads_may_be_donated():
    x = jnp.ones(3)
    step = jf.jit(lambda y: (x * y, y + 1)[1], donate_argnums=0)
    assert step(step(x)).tolist() == [3, 3, 3]
