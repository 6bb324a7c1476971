"""An ordinary flax and optax train step for each kind of model, as a case's contenders."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from examples.benchmarks import agreement, data, lineups
from examples.benchmarks.case import Contender

# Rounding to half precision flips the sign of some near-zero gradients, and Adam turns each
# flip into a full-size change. A wrong update is at a distance of about 1.
HALF_PRECISION_TOLERANCE = 0.2
# The host takes milliseconds over hundreds of leaves, which only a batch of calls hides.
PIPELINED_STEPS = 5

Loss = Callable[[jax.Array, jax.Array], jax.Array]


def momentum() -> optax.GradientTransformation:
    """SGD with momentum."""
    return optax.sgd(0.1, momentum=0.9)


def clipped_adamw() -> optax.GradientTransformation:
    """Clipping by global norm, then AdamW."""
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3, weight_decay=0.1))


def squared_error(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    """The mean, in float32."""
    return jnp.mean(jnp.square(outputs.astype(jnp.float32) - targets))


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The mean, in float32."""
    return optax.softmax_cross_entropy_with_integer_labels(
        logits.astype(jnp.float32), labels
    ).mean()


def unpadded_cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The mean over the labels that are not 0, in float32."""
    losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)
    return losses.mean(where=labels > 0)


def regression(model: Any, tx: Any, shape: tuple[int, ...]) -> list[Contender]:
    """Fit random targets of the inputs' shape."""
    return _contenders(model, squared_error, tx, data.normal(shape), data.normal(shape, seed=1))


def language_modelling(
    model: Any,
    tx: Any,
    batch: int,
    length: int,
    shortest: int | None = None,
    *,
    by_moment: bool = False,
) -> list[Contender]:
    """Predict the next of some random tokens. Rows may be as short as `shortest`, then zeros.

    With `by_moment`, each parameter's update is compared in proportion to Adam's first moment. That
    is for a model in which `jax.jit` itself gets the signs of many small gradients wrong.
    """
    tokens = data.integers((batch, length + 1), model.vocabulary)
    if shortest is not None:
        lengths = shortest + data.integers((batch, 1), length + 1 - shortest)
        tokens = np.where(np.arange(length + 1) < lengths, np.maximum(tokens, 1), 0)
    loss = cross_entropy if shortest is None else unpadded_cross_entropy
    return _contenders(model, loss, tx, tokens[:, :-1], tokens[:, 1:], by_moment)


def image_classification(model: Any, tx: Any, batch: int, side: int) -> list[Contender]:
    """Classify random images."""
    images = data.normal((batch, side, side, 3), model.dtype)
    return _contenders(model, cross_entropy, tx, images, data.integers((batch,), model.classes))


def loss_and_change(loss: np.ndarray, params: Any, initial: Any) -> tuple[np.ndarray, np.ndarray]:
    """What a train step is compared by: its loss, and its whole update as one vector."""
    return loss, np.concatenate(agreement.change(params, initial))


def _contenders(
    model: Any,
    loss_of: Loss,
    tx: Any,
    inputs: np.ndarray,
    targets: np.ndarray,
    by_moment: bool = False,
) -> list[Contender]:
    variables = data.random_variables(model, inputs)

    def init(variables: dict[str, Any]) -> dict[str, Any]:
        params, stats = variables["params"], variables.get("batch_stats", {})
        return {"params": params, "stats": stats, "opt_state": tx.init(params)}

    def step(state: dict[str, Any], inputs: jax.Array, targets: jax.Array) -> tuple[Any, jax.Array]:
        def objective(params: Any) -> tuple[jax.Array, Any]:
            variables = {"params": params, "batch_stats": state["stats"]}
            outputs, changed = model.apply(variables, inputs, mutable="batch_stats")
            return loss_of(outputs, targets), changed["batch_stats"]

        (loss, stats), grads = jax.value_and_grad(objective, has_aux=True)(state["params"])
        updates, opt_state = tx.update(grads, state["opt_state"], state["params"])
        params = optax.apply_updates(state["params"], updates)
        return {"params": params, "stats": stats, "opt_state": opt_state}, loss

    def result(output: Any) -> Any:
        state, loss = output
        loss, change = loss_and_change(loss, state["params"], variables["params"])
        if by_moment:
            moments = jax.tree.leaves(optax.tree.get(state["opt_state"], "mu"))
            change *= np.abs(np.concatenate(list(map(agreement.sample, moments))))
        return loss, change

    return lineups.stateful(step, init, (variables, inputs, targets), result)
