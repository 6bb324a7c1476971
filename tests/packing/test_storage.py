"""A `Packed` made of shapes, exported, or met first in another process."""

import os
import pathlib
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_fuse as jf
from tests.helpers import assert_trees_equal, assert_trees_match
from tests.trees import EDGES, layers, on_device


def shape_of(leaf):
    if not isinstance(leaf, jax.Array):
        return leaf
    return jax.ShapeDtypeStruct(
        leaf.shape, leaf.dtype, sharding=leaf.sharding, weak_type=leaf.weak_type
    )


def train_state():
    return layers(3), optax.adam(0.1).init(layers(3))


def assert_laid_out_alike(shapes, arrays):
    assert jax.tree.structure(shapes) == jax.tree.structure(arrays)
    for shape, array in zip(jax.tree.leaves(shapes), jax.tree.leaves(arrays), strict=True):
        assert (shape.shape, shape.dtype) == (array.shape, array.dtype)


@pytest.mark.parametrize("name", ["weak", "keys", "zero size", "dtypes", "state"])
def test_shapes_are_laid_out_as_their_arrays_are(name):
    make = EDGES.get(name, train_state)
    shapes = jf.pack(jax.eval_shape(make))
    assert_laid_out_alike(shapes, jf.pack(make()))
    assert_laid_out_alike(jf.unpack(shapes), make())


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_partitioned_shape_stays_loose_and_buckets_keep_their_devices(kind):
    mesh = jax.make_mesh((4,), ("x",), axis_types=(kind,), devices=jax.devices("cpu"))
    specs = {"split": jax.P("x"), "matrix": jax.P(None, None), "vector": jax.P()}
    tree = {"split": np.ones(4, "f"), "matrix": np.ones((2, 2), "f"), "vector": np.ones(3, "f")}
    tree = {
        name: jax.device_put(x, jax.NamedSharding(mesh, specs[name])) for name, x in tree.items()
    }
    shapes = jf.pack(jax.tree.map(shape_of, tree))
    assert_laid_out_alike(shapes, jf.pack(tree))
    assert [x.sharding.spec for x in jax.tree.leaves(shapes)] == [jax.P(), jax.P("x")]
    if kind is jax.sharding.AxisType.Explicit:
        assert_laid_out_alike(jf.pack(jax.eval_shape(lambda x: x, tree)), shapes)


def test_orbax_restores_into_packed_shapes(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    state = on_device(train_state())
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", jf.pack(state))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", jf.pack(jax.tree.map(shape_of, state)))
    assert_trees_equal(jf.unpack(restored), state)


def descend(params, rate):
    grads = jax.grad(lambda p: sum(jnp.sum(x**2) for x in jax.tree.leaves(p)))(params)
    return jax.tree.map(lambda p, g: p - rate * g, params, grads)


def test_a_step_compiled_for_packed_shapes_takes_packed_arrays():
    compiled = jf.jit(descend).lower(jf.pack(jax.eval_shape(layers)), 0.25).compile()
    assert_trees_match(jf.unpack(compiled(jf.pack(layers()), 0.25)), descend(layers(), 0.25))


def test_an_export_needs_the_plain_trees_classes_to_be_registered():
    pytest.importorskip("flatbuffers")
    exported = jax.export.export(jf.jit(lambda state: state))(jf.pack(train_state()))
    with pytest.raises(ValueError, match=r"ScaleByAdamState.*register_namedtuple_serialization"):
        exported.serialize()


def test_the_states_of_our_wrappers_can_be_exported():
    pytest.importorskip("flatbuffers")
    stateless = optax.GradientTransformation(lambda _: (), lambda updates, *_: (updates, ()))
    tx, params = jf.loss_scaled(jf.master_weights(stateless)), [jnp.ones(2, jnp.bfloat16)]
    state, status = jf.pack(tx.init(params)), jf.jit(jf.loss_scale_status)
    loaded = jax.export.deserialize(jax.export.export(status)(state).serialize())
    assert_trees_equal(loaded.call(state), status(state))


ELSEWHERE = """
import pathlib, pickle, sys
import jax, jaxopt_fuse
from flax import serialization

folder = pathlib.Path(sys.argv[1])
state = pickle.loads((folder / "state").read_bytes())
(folder / "flax").write_bytes(serialization.to_bytes(state))
step = jax.export.deserialize(bytearray((folder / "step").read_bytes()))
(folder / "result").write_bytes(pickle.dumps(step.call(state, 0.25)))
"""


def test_a_process_that_never_packs_saves_a_packed_and_runs_an_export(tmp_path):
    pytest.importorskip("flatbuffers")
    serialization = pytest.importorskip("flax.serialization")
    state = jf.pack(layers(2))
    (tmp_path / "state").write_bytes(pickle.dumps(state))
    exported = jax.export.export(jf.jit(descend), platforms=["cpu"])(state, 0.25)
    (tmp_path / "step").write_bytes(exported.serialize())
    subprocess.run(
        [sys.executable, "-c", ELSEWHERE, str(tmp_path)],
        env={**os.environ, "JAX_PLATFORMS": "cpu"},
        cwd=pathlib.Path(jf.__file__).parents[1],
        check=True,
    )
    assert (tmp_path / "flax").read_bytes() == serialization.to_bytes(state)
    result = pickle.loads((tmp_path / "result").read_bytes())
    assert isinstance(result, jf.Packed)
    assert_trees_match(jf.unpack(result), descend(layers(2), 0.25))
