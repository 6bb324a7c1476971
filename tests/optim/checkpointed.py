"""A small training run whose state is saved, and resumed by `python -m` in another process.

`checkpoints/format-1.msgpack` is `flax.serialization.to_bytes(train(start(), range(2)))`. Every
later release has to open it, so neither it nor `start` may change.
"""

import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization

import jaxopt_fuse as jf
from tests.trees import updater

TX = optax.adamw(0.125, b1=0.5, b2=0.75)


def tree(offset=0):
    def ramp(*shape, dtype=np.float32):
        return ((np.arange(np.prod(shape)).reshape(shape) % 7 + offset) / 4).astype(dtype)

    return {
        "dense": {"kernel": ramp(3, 4), "bias": ramp(4)},
        "norm": [ramp(2), ramp(3)],
        "head": {"kernel": ramp(4, 2), "bias": ramp(2)},
        "alone": ramp(1, 2, dtype=jnp.bfloat16),
    }


def start(params=None, plain=False):
    params = jax.device_put(tree() if params is None else params)
    if plain:
        return {"packed": (params, TX.init(params)), "fused": (params, TX.init(params))}
    return {
        "packed": jf.pack((params, TX.init(params))),
        "fused": (params, jf.fuse(TX).init(params)),
    }


_PACKED_STEP = jf.jit(updater(TX), donate_argnums=())
_FUSED_STEP = jax.jit(updater(jf.fuse(TX)))


def train(state, steps):
    for step in steps:
        grads = tree(step + 1)
        state = {
            "packed": _PACKED_STEP(state["packed"], grads),
            "fused": _FUSED_STEP(state["fused"], grads),
        }
    return state


def save(how, state, folder):
    if how == "flax":
        (folder / how).write_bytes(serialization.to_bytes(state))
        return
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / how, state)


def restore(how, target, folder):
    if how == "flax":
        return serialization.from_bytes(target, (folder / how).read_bytes())
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder / how, target)


if __name__ == "__main__":
    folder = pathlib.Path(sys.argv[1])
    resumed = [train(restore(how, start(), folder), range(2, 4)) for how in ("flax", "orbax")]
    (folder / "resumed").write_bytes(serialization.to_bytes(resumed))
