"""Train a character model on real text twice, under jax.jit and under jf.jit, and compare."""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from tqdm import tqdm

import jaxopt_fuse as jf
from examples.benchmarks.footprint import footprint
from examples.models.rnn import LayerNormLSTMCell, RNNLanguageModel
from examples.models.ssm import StateSpaceLanguageModel
from examples.models.transformer import GPT
from examples.text import Alphabet, TextError, load_text

CELLS = {"lstm": nn.OptimizedLSTMCell, "gru": nn.GRUCell, "layer-norm-lstm": LayerNormLSTMCell}
OPTIMIZERS = {"adamw": optax.adamw(5e-3), "momentum": optax.sgd(0.3, momentum=0.9)}
HEADS = 4
LOG_EVERY = 20
SAMPLE_LENGTH = 300
TEMPERATURE = 0.7


def train_step(state: TrainState, tokens: jax.Array) -> tuple[TrainState, dict[str, jax.Array]]:
    """An ordinary flax step. Both runs use it unchanged."""

    def loss_of(params: Any) -> jax.Array:
        logits = state.apply_fn(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads), {"loss": loss}


@dataclass(frozen=True)
class Run:
    """The outcome of training."""

    name: str
    state: TrainState
    losses: np.ndarray
    step_seconds: float
    kernels: int
    peak_bytes: int


def train(name: str, step: Any, state: Any, batches: np.ndarray) -> Run:
    """Take one step for each batch. The losses reach the host only every `LOG_EVERY` steps."""
    print(f"Compiling under {name} ...", flush=True)
    program = footprint(step.lower(state, batches[0]).compile())
    progress = tqdm(desc=f"{name:7}", total=len(batches), unit="step")

    def show(rows: dict[str, np.ndarray]) -> None:
        progress.set_postfix(loss=f"{rows['loss'].mean():.3f}", refresh=False)
        progress.update(len(rows["loss"]))

    with progress, jf.MetricLog(every=LOG_EVERY, on_flush=show) as log:

        def take_steps(state: Any, batches: np.ndarray) -> Any:
            for batch in batches:
                state, metrics = step(state, batch)
                log.add(metrics)
            return jax.block_until_ready(state)

        warm_up = min(LOG_EVERY, len(batches) // 2)
        state = take_steps(state, batches[:warm_up])
        start = time.perf_counter()
        state = take_steps(state, batches[warm_up:])
        seconds = (time.perf_counter() - start) / (len(batches) - warm_up)
    losses = log.history["loss"]
    return Run(name, jf.unpack(state), losses, seconds, program["kernels"], program["peak_bytes"])


def generate(state: TrainState, prompt: np.ndarray, count: int) -> np.ndarray:
    """Continue `prompt`, showing the model a window of the prompt's length."""

    @jax.jit
    def sample(params: Any) -> jax.Array:
        def extend(window: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            logits = state.apply_fn(params, window[None])[0, -1]
            token = jax.random.categorical(key, logits / TEMPERATURE)
            return jnp.append(window[1:], token), token

        keys = jax.random.split(jax.random.key(0), count)
        return jax.lax.scan(extend, jnp.asarray(prompt), keys)[1]

    return np.asarray(sample(state.params))


def random_windows(tokens: np.ndarray, steps: int, batch: int, length: int) -> np.ndarray:
    """`steps` batches of stretches of text, each one token longer than the model's input."""
    starts = np.random.default_rng(0).integers(len(tokens) - length, size=(steps, batch, 1))
    return tokens[starts + np.arange(length + 1)]


def initial_state(options: argparse.Namespace, vocabulary: int) -> TrainState:
    """The model and the optimizer that the command line asks for."""
    model: nn.Module
    if options.model in CELLS:
        model = RNNLanguageModel(vocabulary, options.width, CELLS[options.model], options.layers)
    elif options.model == "ssm":
        model = StateSpaceLanguageModel(vocabulary, options.width, options.layers)
    else:
        model = GPT(vocabulary, options.length, options.width, options.layers, HEADS)
    tx = optax.chain(optax.clip_by_global_norm(1.0), OPTIMIZERS[options.optimizer])

    @jax.jit
    def create() -> TrainState:
        params = model.init(jax.random.key(0), jnp.zeros((1, options.length), jnp.int32))
        return TrainState.create(apply_fn=model.apply, params=params, tx=tx)

    return create()


def comparison(baseline: Run, ours: Run) -> str:
    """The two runs side by side."""
    rows: dict[str, Callable[[Run], str]] = {
        "": lambda run: run.name,
        "first loss": lambda run: f"{run.losses[0]:.4f}",
        "final loss": lambda run: f"{run.losses[-LOG_EVERY:].mean():.4f}",
        "ms per step": lambda run: f"{run.step_seconds * 1e3:.2f}",
        "kernels": lambda run: str(run.kernels),
        "peak MiB": lambda run: f"{run.peak_bytes / 2**20:.1f}",
    }
    lines = [f"{label:12}{show(baseline):>10}{show(ours):>10}" for label, show in rows.items()]
    speedup = baseline.step_seconds / ours.step_seconds
    return "\n".join([*lines, f"\n{ours.name} ran at {speedup:.2f}x the speed of {baseline.name}."])


def main(argv: Sequence[str] | None = None) -> tuple[Run, Run]:
    """Train both ways from the same weights on the same batches, and print the outcome."""
    parser = _parser()
    options = parser.parse_args(argv)
    if options.model == "transformer" and options.width % HEADS:
        parser.error(f"a transformer's --width must be a multiple of its {HEADS} heads")
    try:
        text = load_text(options.text, options.encoding)
    except TextError as error:
        parser.error(str(error))
    if len(text) <= options.length:
        parser.error(f"the text has only {len(text)} characters: give more, or a lower --length")

    alphabet = Alphabet.of(text)
    batches = random_windows(alphabet.encode(text), options.steps, options.batch, options.length)
    state = initial_state(options, len(alphabet))
    size = sum(leaf.size for leaf in jax.tree.leaves(state.params))
    print(f"{len(text):,} characters, {len(alphabet)} distinct.")
    print(f"{options.model} with {size:,} parameters, on {jax.devices()[0].device_kind}.\n")

    baseline = train("jax.jit", jax.jit(train_step, donate_argnums=0), jf.snapshot(state), batches)
    ours = train("jf.jit", jf.jit(train_step), jf.pack(state), batches)

    print(f"\n{comparison(baseline, ours)}\n\nThe model trained under jf.jit writes:\n")
    sample = alphabet.decode(generate(ours.state, batches[0, 0, :-1], SAMPLE_LENGTH))
    encoding = sys.stdout.encoding or "utf-8"
    print(sample.encode(encoding, "replace").decode(encoding))
    return baseline, ours


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m examples.train_language_model", description=__doc__)
    add = parser.add_argument
    add("--text", metavar="FILE", help="what to train on (default: Python's help topics)")
    add("--encoding", help="the file's encoding (default: detect it)")
    add("--model", choices=[*CELLS, "ssm", "transformer"], default="lstm", help="default: lstm")
    add("--optimizer", choices=OPTIMIZERS, default="adamw", help="default: adamw")
    for name, default, meaning in [
        ("--steps", 300, "steps in each run"),
        ("--batch", 16, "rows in a batch"),
        ("--length", 48, "characters in a row"),
        ("--width", 256, "features in a layer"),
        ("--layers", 2, "layers"),
    ]:
        add(
            name,
            type=_positive,
            default=default,
            metavar="N",
            help=f"{meaning} (default: {default})",
        )
    return parser


if __name__ == "__main__":
    main()
