"""Masked sequence ops, masking loops and attention, on batch-major half-precision arrays.

The small cases are bound by dispatch: pass `--device-time` to see the kernels' own time.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxopt_fuse as jf
from examples.benchmarks import data, torch_peer
from examples.benchmarks.case import Case, Contender, Peer, Runner
from examples.benchmarks.lineups import fresh

Op = Callable[..., jax.Array]
Shape = tuple[int, ...]

# The lengths with which MXNet measured its SequenceMask operator, out of 512 steps.
LENGTHS = np.array([18, 35, 34, 100, 110, 194, 512, 10], np.int32)
DIRECTIONS = {"forward": False, "with backward": True}


def cases(tiny: bool) -> Iterator[Case]:
    small, large = ((8, 8, 4), (16, 8, 4)) if tiny else ((8, 512, 768), (512, 512, 768))
    heads = (8, 8, 2, 8) if tiny else (64, 512, 12, 64)
    builders: dict[str, Callable[..., Any]] = {"mask": masking, "loop": looping}
    for direction, backward in DIRECTIONS.items():
        for size, shape in {"small": small, "large": large}.items():
            copy_bytes = 2 * 2 * int(np.prod(shape)) * (1 + backward)
            for name, build in builders.items():
                contenders = functools.partial(build, shape, backward)
                yield Case(f"{name} {size} {direction}", contenders, 0.0, floor_bytes=copy_bytes)
        for name in PLAIN:
            yield Case(f"{name} {direction}", functools.partial(other, name, large, backward), 2e-2)
    yield Case("attention with backward", functools.partial(attention, heads), 3e-2)


def masking(shape: Shape, backward: bool) -> list[Contender | Peer]:
    """`sequence_mask` against one `where`, a copy of the array, and torch."""
    args = arguments(shape, where, backward)
    ours = functools.partial(jf.sequence_mask, axis=1)
    ops: dict[str, Op] = {"jnp.where": where, "jf.sequence_mask": ours}
    # A bare copy would be an identity, which JAX answers without touching the array.
    copy = Contender("copy (negation)", jax.jit(run(lambda x, _: -x, backward)), args, result=None)
    peer = Peer("torch masked_fill", functools.partial(start_torch, *args), requires="torch")
    return [*line_up(ops, args, backward), copy, peer]


def looping(shape: Shape, backward: bool) -> list[Contender]:
    """The same unmodified loop over time under `jax.jit` and `jf.jit`."""
    args, fun = arguments(shape, where, backward), run(loop_over_time, backward)
    return [
        Contender("jax.jit", jax.jit(fresh(fun)), args),
        Contender("jf.jit", jf.jit(fresh(fun)), args),
    ]


def other(name: str, shape: Shape, backward: bool) -> list[Contender]:
    """One op against its plain spellings."""
    ours = functools.partial(getattr(jf, f"sequence_{name}"), axis=1)
    ops: dict[str, Op] = {**PLAIN[name], f"jf.sequence_{name}": ours}
    if name == "cross_entropy":
        args = arguments(shape, with_labels(ours), backward)
        ops = {label: with_labels(op) for label, op in ops.items()}
    else:
        args = arguments(shape, ours, backward)
    # The harness compares finite numbers only, and padded log-probabilities are -inf.
    return line_up(ops, args, backward, result=lambda output: jax.tree.map(finite, output))


def attention(shape: Shape) -> list[Contender]:
    """`sequence_attention` against a dense mask and, for the cost of its guards, bare cuDNN."""
    query, key, value, cotangent = (data.normal(shape, jnp.bfloat16, seed=i) for i in range(4))
    ops: dict[str, Op] = {
        "dense mask": functools.partial(dense_attention, "xla"),
        "jf.sequence_attention": lambda qkv, lengths: jf.sequence_attention(*qkv, lengths),
    }
    if torch_peer.on_gpu():
        ops["dense mask, cuDNN"] = functools.partial(dense_attention, "cudnn")
        ops["bare cuDNN with lengths"] = bare_cudnn
    return line_up(ops, ((query, key, value), lengths_of(shape), cotangent), backward=True)


def line_up(ops: dict[str, Op], args: Any, backward: bool, **options: Any) -> list[Contender]:
    return [
        Contender(name, jax.jit(run(op, backward)), args, **options) for name, op in ops.items()
    ]


def run(op: Op, backward: bool) -> Callable[..., Any]:
    """`op` alone, or with the gradient for a cotangent that is passed in."""

    def with_backward(x: Any, lengths: jax.Array, cotangent: jax.Array) -> Any:
        output, pull_back = jax.vjp(lambda x: op(x, lengths), x)
        return output, pull_back(cotangent)[0]

    return with_backward if backward else fresh(op)


def arguments(shape: Shape, op: Op, backward: bool) -> tuple[np.ndarray, ...]:
    x, lengths = data.normal(shape, np.float16), lengths_of(shape)
    if not backward:
        return x, lengths
    output = jax.eval_shape(op, x, lengths)
    if not output.shape:  # a loss is scaled, or its float16 gradient would underflow
        return x, lengths, np.array(lengths.sum(), output.dtype)
    cotangent = data.normal(output.shape, output.dtype, seed=1)
    return x, lengths, cotangent


def lengths_of(shape: Shape) -> np.ndarray:
    return np.resize(-(-LENGTHS * shape[1] // 512), shape[0])


def finite(x: np.ndarray) -> np.ndarray:
    return np.where(x == -np.inf, 0, x)


def start_torch(x: np.ndarray, lengths: np.ndarray, cotangent: np.ndarray | None = None) -> Runner:
    import torch

    tensor, limits = torch_peer.to_torch(x), torch_peer.to_torch(lengths)
    steps = torch.arange(x.shape[1], device=tensor.device)
    tensor.requires_grad_(cotangent is not None)
    seed = None if cotangent is None else torch_peer.to_torch(cotangent)

    def call() -> Any:
        output = tensor.masked_fill((steps >= limits[:, None])[..., None], 0)
        return output if seed is None else (output, *torch.autograd.grad(output, tensor, seed))

    return torch_peer.torch_runner(call, jax.tree.map(torch_peer.to_numpy, call()))


def valid(x: jax.Array, lengths: jax.Array) -> jax.Array:
    mask = jnp.arange(x.shape[1]) < lengths[:, None]
    return jnp.expand_dims(mask, range(2, x.ndim))


def where(x: jax.Array, lengths: jax.Array, value: float = 0) -> jax.Array:
    return jnp.where(valid(x, lengths), x, value)


def loop_over_time(x: jax.Array, lengths: jax.Array) -> jax.Array:
    def step(t: jax.Array, x: jax.Array) -> jax.Array:
        return x.at[:, t].set(jnp.where((t < lengths)[:, None], x[:, t], 0))

    return lax.fori_loop(0, x.shape[1], step, x)


def mirrored(x: jax.Array, lengths: jax.Array) -> jax.Array:
    steps, limits = jnp.arange(x.shape[1]), lengths[:, None]
    return jnp.where(steps < limits, limits - 1 - steps, steps)


def with_labels(loss: Op) -> Op:
    """Give a loss labels that cost nothing to make."""

    def labelled(logits: jax.Array, lengths: jax.Array) -> jax.Array:
        rows, steps, classes = logits.shape
        labels = (jnp.arange(rows * steps) * 37 % classes).reshape(rows, steps)
        return loss(logits, labels, lengths)

    return labelled


def optax_loss(logits: jax.Array, labels: jax.Array, lengths: jax.Array) -> jax.Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)
    return where(losses, lengths).sum() / lengths.sum()


def one_hot_loss(logits: jax.Array, labels: jax.Array, lengths: jax.Array) -> jax.Array:
    targets = jax.nn.one_hot(labels, logits.shape[-1])
    losses = -(jax.nn.log_softmax(logits.astype(jnp.float32)) * targets).sum(-1)
    return where(losses, lengths).sum() / lengths.sum()


def dense_attention(implementation: Any, qkv: Any, lengths: jax.Array) -> jax.Array:
    query, key, value = qkv
    keys = valid(key, lengths)[:, None, None, :, 0, 0]
    mask = jnp.broadcast_to(keys, (len(lengths), 1, query.shape[1], key.shape[1]))
    output = jax.nn.dot_product_attention(
        query, key, value, mask=mask, implementation=implementation
    )
    return where(output, lengths)


def bare_cudnn(qkv: Any, lengths: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(
        *qkv, query_seq_lengths=lengths, key_value_seq_lengths=lengths, implementation="cudnn"
    )


PLAIN: dict[str, dict[str, Op]] = {
    "last": {
        "indexing": lambda x, n: x[jnp.arange(len(n)), n - 1],
        "take_along_axis": lambda x, n: jnp.take_along_axis(x, n[:, None, None] - 1, 1)[:, 0],
    },
    "reverse": {
        "indexing": lambda x, n: x[jnp.arange(len(n))[:, None], mirrored(x, n)],
        "take_along_axis": lambda x, n: jnp.take_along_axis(x, mirrored(x, n)[..., None], 1),
    },
    "sum": {
        "where, sum": lambda x, n: where(x, n).sum(1),
        "sum(where=)": lambda x, n: x.sum(1, where=valid(x, n)),
    },
    "mean": {
        "where, sum, divide": lambda x, n: where(x, n).sum(1) / n[:, None].astype(x.dtype),
        "mean(where=)": lambda x, n: x.mean(1, where=valid(x, n)),
    },
    "max": {
        "where, max": lambda x, n: where(x, n, -jnp.inf).max(1),
        "max(where=)": lambda x, n: x.max(1, where=valid(x, n), initial=-jnp.inf),
    },
    "softmax": {
        "where, softmax": lambda x, n: jax.nn.softmax(where(x, n, -jnp.inf), 1),
        "softmax(where=)": lambda x, n: jax.nn.softmax(x, 1, where=valid(x, n)),
    },
    "log_softmax": {
        "log_softmax(where=)": lambda x, n: jax.nn.log_softmax(x, 1, where=valid(x, n)),
    },
    "cross_entropy": {"optax": optax_loss, "one-hot": one_hot_loss},
}
