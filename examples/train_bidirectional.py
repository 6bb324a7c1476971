"""Train a bidirectional LSTM to put the spaces back into lines of real text.

Whether a word ends at a character depends on what follows it, so the model reads both ways. All
batches are padded to one shape and compile once; `jf.scan` starts the backward reader at each
line's own end, and skips the steps past the batch's longest line.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import jaxopt_fuse as jf
from examples.models.rnn import LSTMState, lstm_update
from examples.text import Alphabet, TextError, load_text

OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-2))
HELD_OUT = 0.1
LOG_EVERY = 20
SAMPLES = 5


class Batch(NamedTuple):
    """Lines without their spaces, padded to `(steps, rows)`."""

    tokens: Any
    ends_word: Any
    lengths: Any


def split_lines(text: str, steps: int) -> list[list[str]]:
    """The words of each distinct line, cut where they would pass `steps` characters."""
    lines = []
    for line in dict.fromkeys(" ".join(line.split()) for line in text.splitlines()):
        words = line.split()
        fitting = np.searchsorted(np.cumsum([len(word) for word in words]), steps, side="right")
        if fitting > 1:
            lines.append(words[:fitting])
    return lines


def pad(lines: Sequence[list[str]], alphabet: Alphabet, steps: int) -> Batch:
    """Join each line's words, and mark the last character of each."""
    tokens, ends_word = np.zeros((2, steps, len(lines)), np.int32)
    lengths = np.zeros(len(lines), np.int32)
    for row, words in enumerate(lines):
        ends = np.cumsum([len(word) for word in words])
        lengths[row] = ends[-1]
        tokens[: ends[-1], row] = alphabet.encode("".join(words))
        ends_word[ends - 1, row] = 1
    return Batch(tokens, ends_word, lengths)


def batches(data: Batch, rows: int, count: int) -> Iterator[Batch]:
    """Random batches of lines of similar length, so that short batches finish early."""
    random = np.random.default_rng(0)
    order = np.argsort(data.lengths)
    for centre in random.integers(len(order), size=count):
        near = order[max(0, centre - 8 * rows) : centre + 8 * rows]
        chosen = random.choice(near, rows)
        yield Batch(*(array[..., chosen] for array in data))


def initial_params(vocabulary: int, width: int) -> dict[str, Any]:
    """An embedding, one LSTM for each direction, and a classifier over both."""
    random = np.random.default_rng(0)

    def matrix(rows: int, columns: int, scale: float) -> jax.Array:
        return jnp.asarray(random.normal(0, scale, (rows, columns)), jnp.float32)

    def lstm() -> dict[str, jax.Array]:
        return {
            "input": matrix(width, 4 * width, width**-0.5),
            "hidden": matrix(width, 4 * width, width**-0.5),
            "bias": jnp.zeros(4 * width),
        }

    return {
        "embedding": matrix(vocabulary, width, 1.0),
        "forward": lstm(),
        "backward": lstm(),
        "classifier": matrix(2 * width, 2, width**-0.5),
    }


def read(weights: dict[str, jax.Array], xs: jax.Array, lengths: Any, reverse: bool) -> jax.Array:
    """Run one LSTM over each row, up to its length."""

    def step(state: LSTMState, x: jax.Array) -> tuple[LSTMState, jax.Array]:
        memory, hidden = state
        gates = x @ weights["input"] + hidden @ weights["hidden"] + weights["bias"]
        memory, output_gate = lstm_update(memory, gates)
        hidden = output_gate * jnp.tanh(memory)
        return (memory, hidden), hidden

    zeros = jnp.zeros(xs.shape[1:])
    return jf.scan(step, (zeros, zeros), xs, reverse=reverse, lengths=lengths)[1]


def logits_of(params: dict[str, Any], batch: Batch) -> jax.Array:
    """For each character, the logits of going on and of ending a word."""
    xs = params["embedding"][batch.tokens]
    before = read(params["forward"], xs, batch.lengths, reverse=False)
    after = read(params["backward"], xs, batch.lengths, reverse=True)
    return jnp.concatenate([before, after], axis=-1) @ params["classifier"]


@jf.jit
def train_step(params: Any, opt_state: Any, batch: Batch) -> tuple[Any, Any, jax.Array]:
    """One step of Adam on the mean loss over the characters that are not padding."""

    def loss_of(params: Any) -> jax.Array:
        return jf.sequence_cross_entropy(logits_of(params, batch), batch.ends_word, batch.lengths)

    loss, grads = jax.value_and_grad(loss_of)(params)
    updates, opt_state = OPTIMIZER.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state, loss


@jf.jit
def predict(params: Any, batch: Batch) -> jax.Array:
    """Where words end; nowhere in the padding."""
    return jf.sequence_mask(logits_of(params, batch).argmax(-1), batch.lengths)


def train(params: Any, data: Batch, rows: int, count: int) -> tuple[Any, np.ndarray]:
    """Return the trained parameters and each step's loss."""
    opt_state = OPTIMIZER.init(params)
    progress = tqdm(total=count, unit="step")

    def show(logged: dict[str, np.ndarray]) -> None:
        progress.set_postfix(loss=f"{logged['loss'].mean():.3f}", refresh=False)
        progress.update(len(logged["loss"]))

    with progress, jf.MetricLog(every=LOG_EVERY, on_flush=show) as log:
        for batch in batches(data, rows, count):
            params, opt_state, loss = train_step(params, opt_state, batch)
            log.add({"loss": loss})
    return params, log.history["loss"]


def report(params: Any, data: Batch, alphabet: Alphabet) -> None:
    """Print how well the model finds word ends in lines it has not seen, and some of them."""
    guess = np.asarray(predict(params, data))
    found, guessed, actual = (guess * data.ends_word).sum(), guess.sum(), data.ends_word.sum()
    print(
        f"\nOn {len(data.lengths)} held-out lines it finds {found / actual:.1%} of the word ends,"
    )
    print(f"and {found / max(guessed, 1):.1%} of those it marks are right. For example:\n")
    encoding = sys.stdout.encoding or "utf-8"
    for row, length in enumerate(data.lengths[:SAMPLES]):
        characters = alphabet.decode(data.tokens[:length, row])
        line = "".join(c + " " * ends for c, ends in zip(characters, guess[:, row], strict=False))
        print("   ", line.encode(encoding, "replace").decode(encoding))


def main(argv: Sequence[str] | None = None) -> np.ndarray:
    """Train, print the outcome, and return each step's loss."""
    parser = _parser()
    options = parser.parse_args(argv)
    if min(options.steps, options.batch, options.length, options.width) < 1:
        parser.error("--steps, --batch, --length and --width must be positive")
    try:
        text = load_text(options.text, options.encoding)
    except TextError as error:
        parser.error(str(error))
    lines = split_lines(text, options.length)
    if len(lines) < 2:
        parser.error("the text needs at least two different lines with several words each")

    lines = [lines[index] for index in np.random.default_rng(0).permutation(len(lines))]
    alphabet, held_out = Alphabet.of(text), int(np.clip(HELD_OUT * len(lines), 1, 1000))
    data = pad(lines[held_out:], alphabet, options.length)
    shortest, longest = data.lengths.min(), data.lengths.max()
    print(f"Training on {len(data.lengths):,} lines of {shortest} to {longest} characters.")
    params = initial_params(len(alphabet), options.width)
    params, losses = train(params, data, options.batch, options.steps)
    report(params, pad(lines[:held_out], alphabet, options.length), alphabet)
    return losses


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m examples.train_bidirectional", description=__doc__)
    add = parser.add_argument
    add("--text", metavar="FILE", help="what to train on (default: Python's help topics)")
    add("--encoding", help="the file's encoding (default: detect it)")
    add("--steps", type=int, default=400, help="training steps (default: %(default)s)")
    add("--batch", type=int, default=32, help="lines in a batch (default: %(default)s)")
    add("--length", type=int, default=80, help="most characters in a line (default: %(default)s)")
    add("--width", type=int, default=64, help="units in each direction (default: %(default)s)")
    return parser


if __name__ == "__main__":
    main()
