"""Any gradient of a recurrent network stays within 1.1 times the memory of `jax.jit`."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from tests.passes.loops.checks import QUICK, rewrite

WEIGHTS, INPUTS, STATE = 0, 1, 2
RANDOM = {
    "plain": lambda key, h: h,
    "dropout": lambda key, h: jnp.where(jax.random.bernoulli(key, 0.9, h.shape), h, 0),
    "noise": lambda key, h: h + jax.random.normal(key, h.shape, h.dtype),
}


def gradient(by, randomness="plain", layers=1, carries_key=False, last=False, unit=jnp.tanh):
    def layer(w, xs, first, key):
        def step(carry, item):
            h, key = carry
            key, own = jax.random.split(key) if carries_key else (key, item[1])
            h = RANDOM[randomness](own, unit(item[0] @ w[0] + h @ w[1]))
            return (h, key), h

        (h, _), hs = lax.scan(step, (first, key), (xs, jax.random.split(key, len(xs))))
        return h, hs

    def loss(weights, xs, first, key):
        for number in range(layers):
            h, xs = layer(weights[number], xs, first, jax.random.fold_in(key, number))
        return jnp.sum((h if last else xs) ** 2)

    return jax.grad(loss, by)


def arguments(steps=600, batch=8, features=8, width=96):
    array = lambda *shape: jax.ShapeDtypeStruct(shape, jnp.float32)
    weights = [(array(rows, width), array(width, width)) for rows in (features, width, width)]
    return weights, array(steps, batch, features), array(batch, width), jax.random.key(0)


def peak(fun, *args):
    memory = jax.jit(fun, compiler_options=QUICK).lower(*args).compile().memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes


CASES = {
    "by inputs": (gradient(INPUTS, last=True), {}),
    "by inputs, odd length": (gradient(INPUTS, last=True), {"steps": 601}),
    "by inputs, small": (gradient(INPUTS, last=True, unit=jax.nn.relu), {"batch": 2, "width": 64}),
    "by inputs, dropout": (gradient(INPUTS, "dropout", last=True), {}),
    "by state, noise": (gradient(STATE, "noise", carries_key=True), {}),
    "by weights, dropout": (gradient(WEIGHTS, "dropout"), {}),
    "by weights, noise": (gradient(WEIGHTS, "noise", carries_key=True, last=True), {}),
    "three layers, dropout": (gradient(INPUTS, "dropout", layers=3), {}),
}


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the plan is for a CPU")
@pytest.mark.parametrize("case", CASES)
def test_a_gradient_is_rewritten_within_its_memory(case):
    fun, sizes = CASES[case]
    args = arguments(**sizes)
    result = rewrite(fun, *args, target="cpu")
    assert "thinned" in result.codes
    assert 1 in result.matmuls
    assert peak(result.fun, *args) <= 1.1 * peak(fun, *args)


def test_a_gpu_takes_a_gradient_by_inputs_alone_in_blocks():
    result = rewrite(gradient(INPUTS, last=True), *arguments(), target="gpu")
    assert result.codes[-1] == "thinned"
    assert result.block_loops[-1].reverse
