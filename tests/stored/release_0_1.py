"""Writes the files in `0.1/`, which stand for what users stored with release 0.1.

They were written by this script, with commit 9778efc first on the path. Never write them again, and
never change what `start` and `train` compute.
"""

import functools
import pathlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization

import jaxopt_fuse as jf

FOLDER = pathlib.Path(__file__).with_name("0.1")
INNER = optax.sgd(0.125, momentum=0.5)
OPTIMIZERS = {
    "packed": INNER,
    "fused": jf.fuse(INNER),
    "loss_scale": jf.loss_scaled(jf.master_weights(jf.momentum(0.125, 0.5)), growth_interval=2),
}


def tree(offset=0, dtype=np.float32):
    ramp = lambda *shape: (np.arange(np.prod(shape)).reshape(shape) + offset).astype(dtype)
    return {"dense": {"kernel": ramp(3, 2), "bias": ramp(2)}, "norm": [ramp(2), ramp(3)]}


def start():
    """Every value is a small multiple of a power of two, so any machine computes the same bits."""
    state = {}
    for kind, tx in OPTIMIZERS.items():
        params = jax.device_put(tree(dtype=jnp.float16 if kind == "loss_scale" else np.float32))
        state[kind] = params, tx.init(params)
    return state | {"packed": jf.pack(state["packed"])}


def update(state, grads, overflow):
    new = {}
    for kind, (params, opt_state) in state.items():
        factor = overflow if kind == "loss_scale" else 1
        given = jax.tree.map(functools.partial(jnp.multiply, factor), grads)
        updates, opt_state = OPTIMIZERS[kind].update(given, opt_state, params)
        new[kind] = optax.apply_updates(params, updates), opt_state
    return new


_STEP = jf.jit(update, donate_argnums=())


def train(state, steps):
    for number in steps:
        plain = _STEP(state, tree(number), np.inf if number == 1 else 1.0)
        state = jf.pack(jf.unpack(plain), like=state)
    return state


if __name__ == "__main__":
    import orbax.checkpoint as ocp

    trained = train(start(), range(3))
    FOLDER.mkdir()
    (FOLDER / "state.msgpack").write_bytes(serialization.to_bytes(trained))
    (FOLDER / "state.pickle").write_bytes(pickle.dumps(jax.device_get(trained)))
    (FOLDER / "device_state.pickle").write_bytes(pickle.dumps(trained))
    status = jax.device_get(jf.loss_scale_status(trained["loss_scale"]))
    (FOLDER / "status.pickle").write_bytes(pickle.dumps(status))
    step = jf.jit(jnp.sum, static_argnums=1, passes=("loops",), memory_budget="sqrt")
    (FOLDER / "step.pickle").write_bytes(pickle.dumps(step))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(FOLDER.resolve() / "orbax", trained)
