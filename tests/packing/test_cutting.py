"""The first `unpack` compiles nothing on a CPU, and elsewhere nothing more for more leaves."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_fuse as jf
from jaxopt_fuse._packing import cutting
from tests.helpers import assert_trees_equal


def leaves(shapes, dtype=np.float32):
    return [np.arange(i, i + np.prod(x)).reshape(x).astype(dtype) for i, x in enumerate(shapes)]


@contextlib.contextmanager
def compilations():
    seen = []
    listen = lambda event, *_, **__: seen.extend([event] * ("backend_compile" in event))
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_cpu_compiles_nothing_and_leaves_the_bucket_free_to_be_donated(dtype):
    tree = leaves([(64,), (8, 8), (3,), ()], dtype)
    packed = jf.pack(tree)
    with compilations() as seen, jf.find_syncs() as syncs:
        plain = jf.unpack(packed)
    assert not seen and not syncs
    jax.jit(lambda tree: jax.tree.map(jnp.negative, tree), donate_argnums=0)(packed)
    assert all(x.is_deleted() for x in jax.tree.leaves(packed))
    assert_trees_equal(plain, tree)


def test_elsewhere_leaves_of_one_shape_share_a_program(monkeypatch):
    monkeypatch.setattr(cutting, "_suits_numpy", lambda bucket: False)
    tree = leaves([(2, 3), (7,)] * 20 + [(5,), (), (1, 4)])
    packed = jf.pack(tree)
    with compilations() as seen:
        plain = jf.unpack(packed)
    assert len(seen) <= 4  # the first piece, two common shapes, and the rest together
    assert_trees_equal(plain, tree)
