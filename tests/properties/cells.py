"""Random scans over time: recurrent cells, with the counters and sums that real ones carry."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

import jaxopt_fuse as jf
from tests.properties.arithmetic import BINARY, UNARY, cast, report


@dataclasses.dataclass
class Step:
    """What an operation inside a cell may read, besides its `(B, F)` operands."""

    inputs: dict
    time: jax.Array
    key: jax.Array | None


def dense(rng):
    name = rng.choice("uvw")
    product = rng.choice(
        [
            jnp.matmul,
            jnp.matmul,
            lambda x, w: x @ w.T,
            lambda x, w: (w @ x.T).T,
            lambda x, w: jnp.einsum("bf,gf->bg", x, jnp.tanh(w)),
        ]
    )
    return lambda step, x, _: product(x, step.inputs[name])


def two_dense(rng):
    first, second, combine = dense(rng), dense(rng), rng.choice(BINARY)
    shares_input = rng.random() < 0.5
    return lambda step, x, y: combine(first(step, x, y), second(step, x if shares_input else y, x))


def gates(rng):
    combine = rng.choice([*BINARY, lambda x, _: x])

    def apply(step, x, y):
        joined = jnp.concatenate([x, y], 1) @ step.inputs["gates"]
        return combine(*jnp.split(joined, 2, axis=1))

    return apply


def elementwise(rng):
    unary, binary = rng.choice(UNARY), rng.choice(BINARY)
    return lambda _, x, y: binary(unary(x), y)


def by_time(x, time):
    return x * jnp.cos(time.astype(x.dtype))


def dropout(step, x, _):
    key = jax.random.key(1) if step.key is None else step.key
    kept = jax.random.bernoulli(jax.random.fold_in(key, step.time), jnp.float32(0.7), x.shape)
    return jnp.where(kept, x, 0)


def convolution(step, x, y):
    kernel = step.inputs["gates"][0, :2].reshape(1, 1, 2)
    return lax.conv_general_dilated(x[:, None], kernel, (1,), "SAME")[:, 0] + y


def pooled(_, x, y):
    """The derivative finds each row's largest by `==`, so all copies have to be rounded alike."""
    rounded = 0.6 * jax.nn.sigmoid(x) + 0.3 * y
    return rounded * rounded.max(1, keepdims=True)


def common(rng):
    return rng.choice(
        [
            lambda step, x, _: x + step.inputs["bias"],
            lambda step, x, _: x * step.inputs["bias"][0],
            lambda step, x, y: jnp.where((step.time < step.inputs["lengths"])[:, None], x, y),
            lambda step, x, _: x + step.inputs["u"][(step.time + step.inputs["lengths"]) % 5],
            lambda step, x, _: by_time(x, step.time),
            lambda _, x, y: (x - y.mean(1, keepdims=True)) * lax.rsqrt((x * x).mean() + 1),
            lambda _, x, y: jax.nn.softmax(x @ y.T) @ y,
            lambda _, x, y: jnp.flip(x, 1) + jnp.cumsum(y, 0) / len(y),
            lambda _, x, y: jnp.broadcast_to(x[:1], y.shape),
            lambda _, x, y: jnp.ones_like(x),
            dropout,
            pooled,
            pooled,
            convolution,
        ]
    )


def wrapped(rng):
    inner, tag = operation(rng), rng.randrange(1000)

    def repeat(f, x, y):
        return lax.scan(lambda c, _: (jnp.tanh(f(c, y)), None), x, length=2)[0]

    wrap = rng.choice(
        [
            lambda step, f, x, y: lax.cond(step.time % 2 == 0, f, jnp.subtract, x, y),
            lambda step, f, x, y: jax.checkpoint(f)(x, y),
            lambda step, f, x, y: jax.jit(f)(x, y),
            lambda step, f, x, y: repeat(f, x, y),
            lambda step, f, x, y: report(tag, f(x, y)),
        ]
    )
    return lambda step, x, y: wrap(step, functools.partial(inner, step), x, y)


def operation(rng):
    """A function of a `Step` and two `(B, F)` arrays."""
    kinds = {dense: 3, two_dense: 2, gates: 2, elementwise: 3, common: 4, wrapped: 1.2}
    return rng.choices(list(kinds), list(kinds.values()))[0](rng)


def addend(rng):
    """What a step adds to a running total."""
    start = rng.choice(
        [lambda x, y: x.T @ y, lambda x, y: x.sum(0), lambda x, y: x * y, lambda x, y: x[0, 0]]
    )
    linear = rng.choice(
        [
            lambda term, _: term,
            lambda term, _: 1 - term.T,
            lambda term, inputs: term / (2 + inputs["bias"][0]),
            lambda term, inputs: jnp.where(inputs["lengths"][0] > 1, term, 0.5),
            lambda term, _: jnp.pad(term.ravel(), 1, constant_values=0.25)[::-1],
        ]
    )
    return lambda inputs, x, y: linear(start(x, y), inputs)


def recurrent(rng, half):
    """A scan from `(T, B, F)` to a list of arrays, of which the first has that shape too."""
    states = rng.choice([1, 1, 2, 2, 3])
    operations = [rng.choice([dense, two_dense, gates])(rng)]
    operations += [operation(rng) for _ in range(rng.randint(0, 3))]
    # Values are numbered: the input, the states, and then the result of each operation.
    reads = [(1, rng.randrange(1 + states))]
    for count in range(states + 2, states + 1 + len(operations)):
        reads.append(rng.sample([rng.choice([count - 1, 0, 1]), rng.randrange(count)], 2))
    count = 1 + states + len(operations)
    nexts = [count - 1, *(rng.randrange(count) for _ in range(states - 1))]
    squashed = [rng.random() < 0.8 or index > states for index in nexts]
    stacked = [rng.randrange(count + states) for _ in range(rng.randint(1, 2))]
    sums = [(addend(rng), rng.choices(range(count), k=2)) for _ in range(rng.choice([0, 0, 1, 2]))]
    narrowed = rng.randrange(len(operations)) if half else None
    counts, carries_key, watches_sums = rng.random() < 0.5, rng.random() < 0.15, rng.random() < 0.15
    returns_finals, stride = rng.random() < 0.7, rng.choice([1, 1, 2, -1])
    is_timed = rng.random() < 0.5
    decorate = jax.checkpoint if rng.random() < 0.07 else lambda f: f
    scan = functools.partial(jf.scan, memory_budget="sqrt") if rng.random() < 0.05 else lax.scan
    options = {"reverse": rng.random() < 0.3, "unroll": rng.choice([1] * 8 + [2, 3])}

    def run(xs, inputs):
        def cell(carry, item):
            hidden, totals, counter, key = carry
            step = Step(inputs, counter if counts else item[1], key)
            values = [by_time(item[0], step.time) if is_timed else item[0], *hidden]
            for index, (apply, (a, b)) in enumerate(zip(operations, reads, strict=True)):
                result = apply(step, values[a], values[b])
                values.append(cast(cast(result, half), xs.dtype) if index == narrowed else result)
            pairs = zip(nexts, squashed, strict=True)
            hidden = [jnp.tanh(values[i]) if squash else values[i] for i, squash in pairs]
            totals = [
                total + term(inputs, values[a], values[b])
                for total, (term, (a, b)) in zip(totals, sums, strict=True)
            ]
            ys = [[*values, *hidden][i] for i in stacked] + (totals if watches_sums else [])
            key = None if key is None else jax.random.split(key)[0]
            return (hidden, totals, counter + stride, key), ys

        first = inputs.get("first", xs[-1])
        hidden = [first, jnp.zeros_like(first), inputs["bias"] + first][:states]
        totals = [jnp.ones_like(term(inputs, first, first)) for term, _ in sums]
        carry = hidden, totals, 0, jax.random.key(0) if carries_key else None
        items = xs, jnp.arange(len(xs))
        (hidden, totals, counter, _), ys = scan(decorate(cell), carry, items, **options)
        return [*ys, *totals, *([*hidden, counter] if returns_finals else [])]

    return run
