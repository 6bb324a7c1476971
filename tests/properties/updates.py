"""Random optimizer-like updates of a state that is worth packing.

A rule maps two trees, each a list with an array per parameter, and a scalar to a third tree.
"""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from tests.properties.arithmetic import BINARY, UNARY, cast, report

State = collections.namedtuple("State", "params moment average count")

_SHAPES = [(), (), (1,), (1, 1), (2,), (3,), (3,), (4,), (2, 3), (2, 3), (3, 2), (2, 1, 2), (0,)]
_MOST_LEAVES = 6


def each(fun, *trees):
    """`fun` for each leaf, which keeps its dtype."""
    return [cast(fun(*leaves), leaves[0].dtype) for leaves in zip(*trees, strict=False)]


def elementwise(rng):
    unary, binary = rng.choice(UNARY), rng.choice(BINARY)
    return rng.choice(
        [
            lambda a, b, _: each(binary, a, b),
            lambda a, b, _: each(lambda x, y: binary(x, unary(y)), a, b),
            lambda a, b, rate: each(lambda x, y: x - rate * y, a, b),
            lambda a, b, _: each(lambda x, y: x + y, a, each(unary, b)),
        ]
    )


def partitioned(rng):
    """Some leaves follow another rule, or none: a weight-decay mask, or frozen layers."""
    first, second = rule(rng), rng.choice([rule(rng), lambda a, b, _: a, lambda a, b, _: a])
    mask = [rng.random() < 0.5 for _ in range(_MOST_LEAVES)]

    def apply(*operands):
        choices = zip(mask, first(*operands), second(*operands), strict=False)
        return [x if flag else y for flag, x, y in choices]

    return apply


def layerwise(rng):
    factors = [rng.choice([0.5, 0.5, -1.0, 2.0]) for _ in range(_MOST_LEAVES)]
    norm = lambda x: jnp.sqrt(jnp.sum(x * x) + 0.1)
    return rng.choice(
        [
            lambda a, b, _: each(jnp.multiply, a, factors),
            lambda a, b, _: each(lambda x, y: x * (norm(y) / norm(x)), a, b),
            lambda a, b, _: each(lambda x, y: x - jnp.sum(y, keepdims=True) / 4, a, b),
            lambda a, b, _: each(lambda x, y: x / (1 + jnp.max(abs(y), initial=0)), a, b),
            lambda a, b, _: each(lambda x, y: x + (y.mean(0) if y.ndim > 1 else y), a, b),
            lambda a, b, _: each(lambda x, y: jnp.where(jnp.isfinite(y).all(), x + y, x), a, b),
            lambda a, b, _: each(lambda x, y: x + y.T.reshape(y.shape), a, b),
            lambda a, b, _: each(lambda x, y: jnp.full_like(x, y.sum()), a, b),
            lambda a, b, rate: each(lambda x: jnp.full_like(x, rate), a),
            lambda a, b, _: each(lambda x: jnp.full_like(x, b[0].sum()), a),
            lambda a, b, _: each(jnp.zeros_like, a),
        ]
    )


def all_finite(tree):
    return jnp.all(jnp.array([jnp.isfinite(x).all() for x in tree]))


def overall(rng):
    total = rng.choice(
        [
            optax.tree.norm,
            lambda tree: sum(x.sum() for x in tree),
            lambda tree: jnp.stack([abs(x).sum() for x in tree]).sum(),
            lambda tree: sum((1 + i % 2) * x.sum() for i, x in enumerate(tree)),
            lambda tree: sum(x.sum() for x in tree + tree[:2]) + 1,
            lambda tree: sum(jnp.isfinite(x).sum() for x in tree),
            lambda tree: functools.reduce(jnp.logical_or, [jnp.isnan(x).any() for x in tree]),
            all_finite,
        ]
    )

    def apply(a, b, _):
        factor = jnp.cos(total(b) * 0.3)
        return each(lambda x: x * factor, a)

    return apply


def across_leaves(rng):
    first = rule(rng)

    def chained(*operands):
        results = first(*operands)
        for index in range(1, len(results)):
            results[index] += cast(0.2 * results[index - 1].sum(), results[index].dtype)
        return results

    def exchanged(*operands):
        results = first(*operands)
        twins = [[y for y in results if (y.shape, y.dtype) == (x.shape, x.dtype)] for x in results]
        return [
            same[-1] if x is same[0] else same[0] for x, same in zip(results, twins, strict=True)
        ]

    def flattened(*operands):
        results = first(*operands)
        flat = jnp.tanh(jnp.concatenate([x.ravel() for x in results]))[::-1]
        pieces = jnp.split(flat, np.cumsum([x.size for x in results])[:-1])
        return each(lambda x, piece: piece.reshape(x.shape), results, pieces)

    return rng.choice([chained, exchanged, flattened])


def controlled(rng):
    inner, other = rule(rng), rule(rng)

    def repeated(a, b, rate):
        return lax.scan(lambda a, _: (inner(a, b, rate), None), a, length=2)[0]

    def reported(*operands):
        first, *rest = inner(*operands)
        return [report(0, first), *rest]

    return rng.choice(
        [
            lambda a, b, rate: lax.cond(all_finite(b), inner, lambda *_: a, a, b, rate),
            lambda a, b, rate: lax.cond(rate > 0.2, inner, other, a, b, rate),
            lambda a, b, rate: optax.tree.where(all_finite(b), inner(a, b, rate), a),
            jax.checkpoint(inner),
            repeated,
            reported,
        ]
    )


def rule(rng):
    kinds = {elementwise: 6, partitioned: 2.5, layerwise: 3, overall: 2, across_leaves: 1}
    kinds[controlled] = 1.2
    return rng.choices(list(kinds), list(kinds.values()))[0](rng)


def update(rng):
    """A function of a `State`, gradients and a rate, which returns the next state and metrics."""
    rules = [rule(rng) for _ in range(rng.randint(2, 4))]
    # Trees are numbered: the three of the state, the gradients, and then each rule's result.
    reads = [
        rng.sample([rng.choice([count - 1, rng.randrange(count)]), rng.randrange(count)], 2)
        for count in range(4, 4 + len(rules))
    ]
    count = 4 + len(rules)
    moment, average = rng.randrange(4, count), rng.choice([2, rng.randrange(count)])
    logged, reverse = rng.randrange(count), rng.random() < 0.3
    measure = rng.choice([optax.tree.norm, lambda tree: tree[1:], lambda tree: tree[0], len])

    def run(state, gradients, rate):
        trees = [*state[:3], gradients]
        for apply, (a, b) in zip(rules, reads, strict=True):
            trees.append(apply(trees[a], trees[b], rate))
        params = each(lambda p, step: p - 0.1 * step, state.params, trees[-1])
        state = State(params, trees[moment], trees[average], state.count + 1)
        return state, jax.tree.map(jnp.asarray, measure(trees[logged]))

    def run_several(state, gradients, rate):
        def step(carry, scale):
            state, clock, smoothed = carry  # the last two start weakly typed, and one stays so
            state, metrics = run(state, each(lambda g: g * scale, gradients), rate)
            return (state, clock + 0.5, 0.5 * smoothed + rate), metrics

        scales = np.float32([1, -0.5, 0.25, 1])
        (state, *scalars), metrics = lax.scan(step, (state, 0.0, 0.0), scales, reverse=reverse)
        return state, (scalars, metrics)

    return run_several if rng.random() < 0.15 else run


def update_arguments(rng, half):
    shapes = [(3,), *rng.choices(_SHAPES, k=rng.randint(1, _MOST_LEAVES - 1))]
    rng.shuffle(shapes)
    dtypes = [half if half and rng.random() < 0.5 else np.float32 for _ in shapes]
    data = np.random.default_rng(rng.getrandbits(32))

    def tree():
        pairs = zip(shapes, dtypes, strict=True)
        return [np.array(data.standard_normal(shape), dtype) for shape, dtype in pairs]

    rate = np.array(rng.choice([0.1, 0.3]), np.float32)
    return State(tree(), tree(), tree(), np.array(3, np.int32)), tree(), rate
