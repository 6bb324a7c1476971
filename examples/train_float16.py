"""Train a float16 network with batch norm on handwritten digits, through forced overflows.

    python -m examples.train_float16

Now and then a batch is blown up until the forward pass overflows. The scaler skips those steps,
`jf.keep_if_skipped` keeps them out of the batch statistics, and the model ends up as accurate as
one trained in float32 on clean data.
"""

import argparse
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training import train_state
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxopt_fuse as jf

BATCH_SIZE = 64
SPIKE = 1e6  # takes a pixel past 65504, the largest float16


class Digits(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


class Result(NamedTuple):
    accuracy: float
    batch_stats: Any
    history: dict[str, np.ndarray]


class Classifier(nn.Module):
    """Computes in `dtype`. Its parameters and batch statistics are float32."""

    dtype: Any

    @nn.compact
    def __call__(self, images: jax.Array, *, training: bool) -> jax.Array:
        x = images.astype(self.dtype)
        for width in (128, 128):
            x = nn.Dense(width, use_bias=False, dtype=self.dtype)(x)
            x = nn.BatchNorm(use_running_average=not training, momentum=0.9, dtype=self.dtype)(x)
            x = nn.relu(x)
        return nn.Dense(10, dtype=self.dtype)(x).astype(jnp.float32)


class TrainState(train_state.TrainState):
    batch_stats: Any


@jf.jit
def train_step(state: TrainState, batch: Digits) -> tuple[TrainState, dict[str, Any]]:
    def loss_fn(params: Any) -> tuple[jax.Array, Any]:
        variables = {"params": params, "batch_stats": state.batch_stats}
        logits, new = state.apply_fn(variables, batch.images, training=True, mutable="batch_stats")
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
        return losses.mean(), new["batch_stats"]

    grad_fn = jf.scaled_value_and_grad(loss_fn, state.opt_state, has_aux=True)
    (loss, batch_stats), grads = grad_fn(state.params)
    state = state.apply_gradients(grads=grads)
    batch_stats = jf.keep_if_skipped(state.opt_state, batch_stats, state.batch_stats)
    metrics = {"loss": loss, "scaler": jf.loss_scale_status(state.opt_state)}
    return state.replace(batch_stats=batch_stats), metrics


@jf.jit
def accuracy(state: TrainState, data: Digits) -> jax.Array:
    variables = {"params": state.params, "batch_stats": state.batch_stats}
    logits = state.apply_fn(variables, data.images, training=False)
    return jnp.mean(logits.argmax(axis=-1) == data.labels)


@jax.jit(static_argnames=("dtype", "steps"))
def initial_state(key: jax.Array, dtype: Any, steps: int) -> TrainState:
    model = Classifier(dtype)
    variables = model.init(key, jnp.zeros((1, 64)), training=False)
    adam = optax.adam(optax.cosine_decay_schedule(3e-3, steps))
    # The scale starts far too high and grows eagerly, so the backward pass overflows as well.
    tx = jf.loss_scaled(adam, initial_scale=2.0**24, growth_interval=50)
    return TrainState.create(apply_fn=model.apply, tx=tx, **variables)


def load_data() -> tuple[Digits, Digits]:
    """The training and test sets: 8x8 images, flattened and scaled to [0, 1]."""
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    train, test = train_test_split(np.arange(len(labels)), stratify=labels, random_state=0)
    return Digits(images[train], labels[train]), Digits(images[test], labels[test])


def batches(data: Digits, steps: int, spike_every: int | None) -> Iterator[Digits]:
    rng = np.random.default_rng(0)
    for step in range(1, steps + 1):
        rows = rng.choice(len(data.labels), BATCH_SIZE, replace=False)
        gain = SPIKE if spike_every and step % spike_every == 0 else 1
        yield Digits(data.images[rows] * gain, data.labels[rows])


def print_progress(rows: dict[str, np.ndarray]) -> None:
    losses = rows["loss"][~rows["scaler/skipped"]]
    print(
        f"  step {rows['step'][-1]:4d}   loss {losses.mean() if losses.size else np.nan:.4f}   "
        f"scale {rows['scaler/scale'][-1]:8.0f}   skipped {rows['scaler/total_skipped'][-1]}"
    )


def train(dtype: Any, steps: int, spike_every: int | None = None) -> Result:
    training_set, test_set = load_data()
    state = jf.pack(initial_state(jax.random.key(0), dtype, steps))
    with jf.MetricLog(every=100, on_flush=print_progress) as log:
        for step, batch in enumerate(batches(training_set, steps, spike_every), start=1):
            state, metrics = train_step(state, batch)
            log.add({"step": step, **metrics})
    return Result(float(accuracy(state, test_set)), state.batch_stats, log.history)


def main(argv: Sequence[str] | None = None) -> tuple[Result, Result]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--spike-every", type=int, default=75, help="0 for no forced overflows")
    options = parser.parse_args(argv)
    if options.steps < 1 or options.spike_every < 0:
        parser.error("--steps must be positive, and --spike-every must not be negative")

    print("float32, clean batches")
    full = train(jnp.float32, options.steps)
    print("float16, with forced overflows")
    half = train(jnp.float16, options.steps, options.spike_every)

    finite = all(np.isfinite(x).all() for x in jax.tree.leaves(half.batch_stats))
    print(f"test accuracy: float32 {full.accuracy:.1%}, float16 {half.accuracy:.1%}")
    print(f"the float16 model's batch statistics are {'finite' if finite else 'NOT finite'}")
    return full, half


if __name__ == "__main__":
    main()
