"""Random networks on a padded batch `(T, B, F)`, made of blocks nested in control flow.

A block maps the batch and the other inputs to a list of arrays, the first shaped like the batch.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.properties.arithmetic import BINARY, UNARY, cast, checksum, report
from tests.properties.cells import recurrent
from tests.properties.masking import masking


def inputs_forward(rng, half):
    unary, binary, axis = rng.choice(UNARY), rng.choice(BINARY), rng.randrange(3)
    reduce = rng.choice([jnp.mean, jnp.max, jax.nn.logsumexp])

    def run(x, inputs):
        w = inputs["w"]
        hidden = cast(cast(x, half) @ cast(w, half), x.dtype) if half else x @ w
        summary = jnp.broadcast_to(reduce(x, axis, keepdims=True), x.shape)
        return [binary(unary(hidden), summary)]

    return run


_BETWEEN_LAYERS = [
    lambda y, x, inputs: y,
    lambda y, x, inputs: y + x,
    lambda y, x, inputs: x,
    lambda y, x, inputs: x[::-1],
    lambda y, x, inputs: y[::-1],
    lambda y, x, inputs: (y.swapaxes(0, 1) @ inputs["w"]).swapaxes(0, 1),
    lambda y, x, inputs: y * lax.rsqrt(jnp.mean(y * y, -1, keepdims=True) + 0.1),
    lambda y, x, inputs: y - y.mean(0),
    lambda y, x, inputs: jnp.where(jnp.arange(len(y))[:, None, None] % 3 == 0, 0, y),
    lambda y, x, inputs: jnp.concatenate([y, x], 2) @ inputs["gates"][:, : x.shape[2]],
]


def stacked(rng, half):
    """Layers of one cell, each with weights of its own."""
    layer, joints = recurrent(rng, half), rng.choices(_BETWEEN_LAYERS, k=rng.choice([2, 2, 3]))
    starts_afresh = rng.random() < 0.8

    def run(x, inputs):
        extras, first = [], x[-1]
        for joint in joints:
            y, *more = layer(x, {**inputs, "first": first if starts_afresh else x[-1]})
            x, extras = joint(y, x, inputs), [*extras, y, *more]
            inputs = {**inputs, "u": inputs["v"], "v": inputs["w"], "w": inputs["u"]}
        return [x, *extras]

    return run


def _as_one(results):
    """All that a block returns as one batch, for a branch or a loop to carry."""
    x, *others = results
    return x + cast(0.05 * jnp.tanh(checksum(others)), x.dtype) if others else x


def _branch(block, x, inputs):
    return [lax.cond(inputs["lengths"][0] != 1, lambda: _as_one(block(x, inputs)), lambda: -x)]


def _repeat(block, x, inputs):
    return list(lax.scan(lambda x, _: (_as_one(block(x, inputs)), x[0]), x, length=2))


def _iterate(block, x, inputs):
    """A `while` has no reverse derivative, so the gradient goes around it."""
    start, inputs = lax.stop_gradient((x, inputs))
    count, last = lax.while_loop(
        lambda state: state[0] <= inputs["lengths"][0] % 2,
        lambda state: (state[0] + 1, _as_one(block(state[1], inputs))),
        (0, start),
    )
    return [x * last, count]


def _with_own_derivative(block, x, inputs):
    call = jax.custom_jvp(lambda x, inputs: _as_one(block(x, inputs)))
    call.defjvp(lambda primals, tangents: (call(*primals), 0.5 * tangents[0]))
    return [call(x, inputs)]


def _between_effects(block, x, inputs):
    first, *others = block(report(0, x), inputs)
    return [report(1, first), *others]


def _mapped(block, x, inputs):
    results = jax.vmap(block, (0, None))(jnp.stack([x, x[::-1]]), inputs)
    return [results[0].mean(0), *results[1:]]


def _checkpointed(policy):
    return lambda block, x, inputs: jax.checkpoint(block, policy=policy)(x, inputs)


WRAPPERS = [
    _branch,
    _repeat,
    _iterate,
    _with_own_derivative,
    _between_effects,
    _mapped,
    _checkpointed(None),
    _checkpointed(jax.checkpoint_policies.dots_saveable),
    lambda block, x, inputs: jax.jit(block)(x, inputs),
]


def nested(rng, block):
    if rng.random() > 0.25:
        return block
    wrap = rng.choice(WRAPPERS)
    return nested(rng, lambda x, inputs: wrap(block, x, inputs))


def network(rng, main, half):
    """A function of weights, a batch and its lengths, which has at least one `main` block."""
    kinds = [main, *rng.choices([inputs_forward, masking, recurrent], k=rng.random() < 0.3)]
    rng.shuffle(kinds)
    blocks = [nested(rng, kind(rng, half)) for kind in kinds]

    def run(weights, x, lengths):
        extras = []
        for block in blocks:
            x, *more = block(x, {**weights, "lengths": lengths})
            extras += more
        return x, extras

    return run


def network_arguments(rng, dtype, *, long):
    """`long` ones are too large for the `loops` pass to take all their steps at once."""
    steps, batch, width = rng.randint(2, 9), rng.randint(1, 4), rng.randint(2, 4)
    if long:
        steps, batch, width = rng.randint(24, 70), 16, 16
    data = np.random.default_rng(rng.getrandbits(32))

    def normal(*shape, scale=0.7 / width**0.5):
        return (scale * data.standard_normal(shape)).astype(dtype)

    weights = {name: normal(width, width) for name in "uvw"}
    weights |= {"gates": normal(2 * width, 2 * width), "bias": normal(width)}
    lengths = data.integers(0, steps + 1, batch, np.int32)
    return weights, normal(steps, batch, width, scale=1), lengths
