"""The deep MLP's float16 train step, with each way of guarding it against overflow."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.dynamic_scale import DynamicScale

import jaxopt_fuse as jf
from examples.benchmarks import data
from examples.benchmarks.case import Args, Case, Contender
from examples.benchmarks.lineups import donating, fresh, starting_from
from examples.models.mlp import DeepMLP

SCALE = 2.0**12  # low enough that no step is skipped, which could flatter a contender
State = dict[str, Any]


class Steps:
    """One model and optimizer, as several `state, loss = step(state, x, y)`."""

    def __init__(self, tiny: bool) -> None:
        self.model = DeepMLP(1, 8, jnp.float16) if tiny else DeepMLP(dtype=jnp.float16)
        shape = (4, 8) if tiny else (256, 128)
        x, y = data.normal(shape, seed=1), data.normal(shape, seed=2)
        self.args = (data.random_variables(self.model, x), x, y)
        self.tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))
        self.scaled_tx = jf.loss_scaled(self.tx, initial_scale=SCALE)
        self.finite_tx = optax.apply_if_finite(self.tx, max_consecutive_errors=100)

    def loss(self, params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.mean((self.model.apply(params, x).astype(jnp.float32) - y) ** 2)

    def unscaled(self, state: State, x: jax.Array, y: jax.Array) -> Args:
        loss, grads = jax.value_and_grad(self.loss)(state["params"], x, y)
        return apply(self.tx, state, grads), loss

    def loss_scaled(self, state: State, x: jax.Array, y: jax.Array) -> Args:
        loss, grads = jf.scaled_value_and_grad(self.loss, state["opt"])(state["params"], x, y)
        return apply(self.scaled_tx, state, grads), loss

    def apply_if_finite(self, state: State, x: jax.Array, y: jax.Array) -> Args:
        loss, grads = jax.value_and_grad(lambda p: self.loss(p, x, y) * SCALE)(state["params"])
        return apply(self.finite_tx, state, jax.tree.map(lambda g: g / SCALE, grads)), loss / SCALE

    def dynamic_scale(self, state: State, x: jax.Array, y: jax.Array) -> Args:
        scale, finite, loss, grads = state["scale"].value_and_grad(self.loss)(state["params"], x, y)
        old = {"params": state["params"], "opt": state["opt"]}
        kept = jax.tree.map(functools.partial(jnp.where, finite), apply(self.tx, old, grads), old)
        return {**kept, "scale": scale}, loss

    def contender(self, name: str, fn: Any, init: Callable[[Any], Any]) -> Contender:
        return Contender(name, fn, self.args, starting_from(init), carry=1, result=loss_and_moment)


def initial(tx: Any, params: Any) -> State:
    return {"params": params, "opt": tx.init(params)}


def packed(tx: Any, params: Any) -> Any:
    return jf.pack(initial(tx, params))


def apply(tx: Any, state: State, grads: Any) -> State:
    updates, opt = tx.update(grads, state["opt"], state["params"])
    return {"params": optax.apply_updates(state["params"], updates), "opt": opt}


def loss_and_moment(output: Args) -> Any:
    """The last loss, which shows the earlier updates, and Adam's mean of the gradients.

    Adam turns a gradient that is all rounding into a full-sized update, so in float16 the
    parameters themselves cannot be compared.
    """
    state, metrics = output
    moments = jax.tree.leaves(optax.tree.get(state["opt"], "mu"))
    loss = metrics["loss"] if isinstance(metrics, dict) else metrics
    return loss, np.concatenate([moment.ravel() for moment in moments])


def contenders(tiny: bool) -> list[Contender]:
    steps = Steps(tiny)

    def with_dynamic_scale(params: Any) -> State:
        scale = DynamicScale(scale=jnp.float32(SCALE), fin_steps=jnp.int32(0))
        return {**initial(steps.tx, params), "scale": scale}

    return [
        steps.contender("flax DynamicScale", donating(steps.dynamic_scale), with_dynamic_scale),
        steps.contender(
            "optax.apply_if_finite",
            donating(steps.apply_if_finite),
            functools.partial(initial, steps.finite_tx),
        ),
        steps.contender(
            "jf.jit packed, no scaling",
            jf.jit(fresh(steps.unscaled)),
            functools.partial(packed, steps.tx),
        ),
        steps.contender(
            "jf.jit packed, loss_scaled",
            jf.jit(fresh(steps.loss_scaled)),
            functools.partial(packed, steps.scaled_tx),
        ),
    ]


def cases(tiny: bool) -> Iterator[Case]:
    yield Case("deep MLP", functools.partial(contenders, tiny), tolerance=3e-2, check_calls=3)
