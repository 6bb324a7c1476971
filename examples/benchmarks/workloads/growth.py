"""How the time to trace and lower a step grows with it: each pass's usual size, and ten times that.

The plan is an H100's on any machine. XLA compiles nothing.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jaxopt_fuse as jf
from examples.benchmarks import lineups
from examples.benchmarks.case import Args, Case, Peer, Runner

Program = tuple[Callable[..., Any], Args]


def _shape(*shape: int, dtype: Any = jnp.float32) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype)


def _descent(model: Callable[..., Any]) -> Callable[..., Any]:
    def step(weights: Any, x: Any) -> Any:
        grads = jax.grad(lambda weights: jnp.sum(model(weights, x), dtype=jnp.float32))(weights)
        norm = jnp.sqrt(sum(jnp.sum(g * g) for g in jax.tree.leaves(grads)))
        return jax.tree.map(lambda w, g: w - g / norm, weights, grads)

    return step


def _dense_layers(count: int) -> Program:
    def model(weights: Any, x: Any) -> Any:
        for w, b in weights:
            x = jnp.tanh(x @ w + b)
        return x

    return _descent(model), ([(_shape(64, 64), _shape(64))] * count, _shape(1024, 64))


def _attention_layers(count: int) -> Program:
    def model(weights: Any, x: Any) -> Any:
        for w in weights:
            scores = jnp.einsum("btnh,bsnh->bnts", x @ w, x)
            scores = jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -1e30)
            x = jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(scores), x)
        return x

    half = partial(_shape, dtype=jnp.bfloat16)
    return _descent(model), ([half(64, 64)] * count, half(4, 512, 4, 64))


def _recurrent_layers(count: int) -> Program:
    def layer(w: Any, u: Any, xs: Any) -> Any:
        return lax.scan(lambda h, x: (jnp.tanh(h @ w + x @ u),) * 2, jnp.zeros_like(xs[0]), xs)[1]

    def model(weights: Any, xs: Any) -> Any:
        for w, u in weights:
            xs = layer(w, u, xs)
        return xs

    return _descent(model), ([(_shape(64, 64),) * 2] * count, _shape(100, 32, 64))


def _step_operations(count: int) -> Program:
    def step(h: Any, x: Any) -> Any:
        for _ in range(count // 2):
            h = jnp.sin(h + x)
        return h, h

    return partial(lax.scan, step), (_shape(1024), _shape(100, 1024))


def _masked_steps(count: int) -> Program:
    def mask(x: Any, lengths: Any) -> Any:
        for t in range(count):
            x = x.at[t].set(jnp.where(t < lengths, x[t], 0))
        return x

    return mask, (_shape(count, 32), _shape(32, dtype=jnp.int32))


def _nested_loops(count: int) -> Program:
    def nest(depth: int, x: Any) -> Any:
        if depth == 0:
            return jnp.sin(x)
        return lax.scan(lambda h, _: (x + nest(depth - 1, h), None), x, length=100)[0]

    return partial(nest, count), (_shape(1024),)


# Each with its usual size, and the options of `jf.jit`.
_PROGRAMS: dict[str, tuple[Callable[[int], Program], int, dict[str, Any]]] = {
    "dense-layers": (_dense_layers, 100, {}),
    "attention-layers": (_attention_layers, 12, {}),
    "recurrent-layers": (_recurrent_layers, 3, {}),
    "budgeted-layers": (_recurrent_layers, 3, {"memory_budget": "sqrt"}),
    "step-operations": (_step_operations, 100, {}),
    "masked-steps": (_masked_steps, 100, {}),
    "nested-loops": (_nested_loops, 2, {}),
}


def cases(tiny: bool) -> Iterator[Case]:
    """One call is one trace and lowering of a function that JAX has not seen."""
    for name, (build, usual, options) in _PROGRAMS.items():
        for size in (1,) if tiny else (usual, 10 * usual):
            yield Case(f"{name}/{size}", partial(_contenders, build, size, options), laps=2)


def _contenders(build: Callable[[int], Program], size: int, options: dict[str, Any]) -> list[Peer]:
    def start(jit: Callable[..., Any], store: Callable[[Any], Any]) -> Runner:
        fun, (first, *others) = build(size)
        first = jax.eval_shape(store, first)

        def run(calls: int) -> None:
            for _ in range(calls):
                jit(lineups.fresh(fun)).lower(first, *others)

        return Runner(run)

    return [
        Peer("jax.jit", partial(start, jax.jit, lambda tree: tree)),
        Peer("jf.jit packed", partial(start, partial(jf.jit, target="sm_90", **options), jf.pack)),
    ]
