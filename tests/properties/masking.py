"""Random ways to mask `(T, B, F)` one slice at a time. Many are near misses."""

import jax.numpy as jnp
from jax import lax

from tests.properties.arithmetic import cast

_MOST_UNROLLED = 5


def at(axis, index):
    return (slice(None),) * axis + (index,)


def slice_mask(rng, half):
    """A function of one slice, its index and the inputs."""
    fill = rng.choice([0, 0, -1.5, -0.0])

    def valid(row, index, inputs):
        lengths = jnp.resize(inputs["lengths"], len(row))
        return (index < lengths)[:, None]

    def own_length(row, index, inputs):
        length = inputs["lengths"][index % len(inputs["lengths"])]
        return (jnp.arange(len(row)) < length)[:, None]

    keep = rng.choice([valid, valid, valid, own_length, lambda row, index, _: index != 1])
    apply = rng.choice(
        [
            lambda row, mask, _: jnp.where(mask, row, fill),
            lambda row, mask, _: jnp.where(mask, row, fill),
            lambda row, mask, _: jnp.where(mask, -row, row[::-1]),
            lambda row, mask, inputs: jnp.where(mask, row, inputs["bias"][0]),
            lambda row, mask, inputs: jnp.where(mask, row, 1) * inputs["bias"][-1],
            lambda row, mask, _: jnp.where(mask, jnp.maximum(row, row[:1]), 0),
            lambda row, mask, _: jnp.where(mask, row.T.reshape(row.shape), 0),
            lambda row, mask, _: jnp.where(mask, jnp.tanh(row), 0),
            lambda row, mask, _: row * jnp.where(mask, 1, 0.5),
        ]
    )

    def mask(row, index, inputs):
        narrow = cast(row, half) if half else row
        return cast(apply(narrow, keep(row, index, inputs), inputs), row.dtype)

    return mask


def updating_loop(rng, half):
    mask, axis, stride = slice_mask(rng, half), rng.randrange(3), rng.choice([1, 1, 1, -1, -1, 2])
    skipped, shift = rng.choice([0, 0, 0, 1]), rng.choice([0] * 6 + [1, -1])
    methods = rng.choices(["set", "set", "set", "add", "multiply"], k=rng.choice([1, 1, 1, 2]))
    source, target = rng.choice(["own", "own", "original"]), rng.choice(["x", "x", "x", "zeros"])
    form, dynamic = rng.choice(["python", "python", "fori", "scan"]), rng.random() < 0.25
    peeks = rng.random() < 0.15

    def run(original, inputs):
        indices = range(max(skipped, -shift), original.shape[axis] - max(shift, 0))[::stride]
        indices = indices[:_MOST_UNROLLED] if form == "python" else indices

        def step(x, index):
            for method in methods:
                array = original if source == "original" or target == "zeros" else x
                read = index + shift if shift else index
                if dynamic and method == "set":
                    row = mask(lax.dynamic_index_in_dim(array, read, axis, False), index, inputs)
                    x = lax.dynamic_update_index_in_dim(x, row, index, axis)
                else:
                    row = mask(array[at(axis, read)], index, inputs)
                    x = getattr(x.at[at(axis, index)], method)(row)
            return x, x[at(axis, index)] if peeks else None

        x = original if target == "x" else jnp.zeros_like(original)
        if form == "fori":
            body = lambda i, x: step(x, indices.start + i * indices.step)[0]
            return [lax.fori_loop(0, len(indices), body, x)]
        if form == "scan":
            x, seen = lax.scan(step, x, jnp.array(indices, int))
            return [x, seen] if peeks else [x]
        seen = []
        for index in indices:
            x, row = step(x, index)
            seen += [row] if peeks else []
        return [x, *seen[:2]]

    return run


def stacking_loop(rng, half):
    mask, axis, reverse = slice_mask(rng, half), rng.randrange(3), rng.random() < 0.3
    form, stride = rng.choice(["stack", "concatenate", "scan", "scan"]), rng.choice([1, 1, -1, 3])

    def run(x, inputs):
        count = x.shape[axis]
        if form == "scan" or count > _MOST_UNROLLED:
            step = lambda index, row: (index + stride, mask(row, index, inputs))
            last, rows = lax.scan(step, 0, jnp.moveaxis(x, axis, 0), reverse=reverse)
            return [jnp.moveaxis(rows, 0, axis), last]
        rows = [mask(x[at(axis, i)], i, inputs) for i in range(count)][:: -1 if reverse else 1]
        if form == "stack":
            return [jnp.stack(rows, axis)]
        return [jnp.concatenate([jnp.expand_dims(row, axis) for row in rows], axis)]

    return run


def ragged_fills(rng, _):
    rows, columns = rng.sample(range(3), 2)
    windows = [(rng.randrange(4), rng.randrange(3), rng.choice([None, None, 3])) for _ in range(4)]
    fills = rng.choice([[0] * 4, [None] * 4, [0, 0, 2.0, 2.0]])

    def run(x, inputs):
        for (row, start, stop), fill in zip(windows, fills, strict=True):
            window = [slice(None)] * 3
            window[rows], window[columns] = row % x.shape[rows], slice(start, stop)
            x = x.at[tuple(window)].set(inputs["bias"][0] if fill is None else fill)
        return [x]

    return run


def masking(rng, half):
    """A function from `(T, B, F)` to a list of arrays, of which the first has that shape too."""
    return rng.choices([updating_loop, stacking_loop, ragged_fills], [4, 2, 1])[0](rng, half)
