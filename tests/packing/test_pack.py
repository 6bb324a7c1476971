import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import jaxopt_fuse as jf
from tests.helpers import assert_trees_equal
from tests.trees import EDGES, layers, on_device


@pytest.mark.parametrize("make", EDGES.values(), ids=EDGES)
def test_round_trip_is_exact(make, strict):
    tree = make()
    packed = jf.pack(tree)
    assert isinstance(packed, jf.Packed)
    assert_trees_equal(jf.unpack(packed), tree)


def test_round_trip_keeps_the_sign_of_zero_and_python_types():
    tree = jf.unpack(jf.pack([jnp.array([-0.0]), jnp.array([0.0]), 1, 2.0, True]))
    assert [bool(np.signbit(leaf[0])) for leaf in tree[:2]] == [True, False]
    assert [type(leaf) for leaf in tree[2:]] == [int, float, bool]


def bucket_paths(packed):
    layout = packed._layout
    return [[layout.paths[member] for member in bucket.members] for bucket in layout.buckets]


@pytest.mark.parametrize(
    "arrange",
    [
        lambda p: (p, p, p),
        lambda p: {"params": p, "opt": {"m": p, "v": p, "t": 0}},
        lambda p: (p, optax.adam(1.0).init(p)),
        lambda p: TrainState.create(apply_fn=None, params=p, tx=optax.adamw(1.0)),
    ],
)
def test_params_and_moments_get_buckets_in_one_order(arrange):
    (alone,) = bucket_paths(jf.pack(layers()))
    together = bucket_paths(jf.pack(arrange(layers())))
    assert [[path[-2:] for path in bucket] for bucket in together] == [alone] * 3


@pytest.mark.parametrize(
    "container", [list, tuple, lambda xs: dict(zip("abcdef", xs, strict=True))]
)
def test_identical_layers_are_not_taken_for_moments(container):
    layer = {"w": np.ones((2, 2), np.float32), "b": np.ones(2, np.float32)}
    assert len(jax.tree.leaves(jf.pack(container([layer] * 6)))) == 1


def test_large_leaves_are_left_alone():
    tree = [np.ones(size, np.float32) for size in (2, 3, 10)]
    assert [leaf.size for leaf in jax.tree.leaves(jf.pack(tree, max_leaf_size=3))] == [5, 10]
    assert len(jax.tree.leaves(jf.pack(tree, max_leaf_size=0))) == 3


@pytest.mark.parametrize(("size", "count"), [(2**16, 400), (2**22, 600), (2**29, 9)])
def test_no_bucket_outgrows_int32(size, count):
    tree = [jax.ShapeDtypeStruct((size,), np.float32)] * count
    packed = jax.eval_shape(lambda tree: jf.pack(tree, max_leaf_size=2**30), tree)
    sizes = [leaf.size for leaf in jax.tree.leaves(packed)]
    assert sum(sizes) == size * count
    assert max(sizes) < 2**31


def test_leaves_on_different_devices_stay_there():
    devices = jax.devices("cpu")[:2] * 2
    packed = jf.pack([jax.device_put(np.ones(2, np.float32), device) for device in devices])
    assert len(jax.tree.leaves(packed)) == 2
    assert [leaf.device for leaf in jf.unpack(packed)] == devices


def test_pack_unpack_and_snapshot_share_no_buffer_with_their_argument():
    tree = on_device({"a": np.ones(2, "f"), "b": np.ones(3, "f"), "loose": np.ones(9, "f")})
    packed = jf.pack(tree, max_leaf_size=3)
    copies = [tree, jf.unpack(packed), jf.snapshot(packed), packed["loose"]]
    addresses = [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves([packed, copies])]
    assert len(set(addresses)) == len(addresses)


def test_parts_are_read_by_attribute_item_or_iteration():
    state = TrainState.create(apply_fn=len, params=layers(), tx=optax.sgd(1.0, 0.9))
    packed = jf.pack(state)
    assert_trees_equal(packed.params, state.params)
    assert (packed.step, packed.apply_fn) == (0, len)
    packed = jf.pack({"params": layers(), "step": 3})
    assert_trees_equal(packed["params"], layers())
    assert "step" in packed
    first, second = jf.pack((layers(), 7))
    assert_trees_equal((first, second), (layers(), 7))


def test_misuse_says_what_to_do():
    packed = jf.pack(TrainState.create(apply_fn=None, params=layers(), tx=optax.sgd(1.0)))
    with pytest.raises(TypeError, match=r"'params'.*unpack"):
        packed.params = {}
    with pytest.raises(TypeError, match=r"'params'.*unpack"):
        packed["params"] = {}
    with pytest.raises(AttributeError, match="no_such_field"):
        _ = packed.no_such_field
    with pytest.raises(TypeError, match=r"pack\(tree\)"):
        jf.Packed({})
    with pytest.raises(ValueError, match="max_leaf_size"):
        jf.pack({}, max_leaf_size=-1)
    with pytest.raises(TypeError, match="max_leaf_size"):
        jf.pack({}, max_leaf_size="big")


def test_unpack_reaches_nested_packs_and_passes_the_rest():
    other = {"x": jnp.ones(2)}
    assert jf.unpack(other) is other
    tree = jf.unpack([jf.pack(layers()), other])
    assert tree[1]["x"] is other["x"]
    assert_trees_equal(tree[0], layers())
    assert_trees_equal(jf.unpack(jf.pack([jf.pack(layers()), 1])), [layers(), 1])


def test_stacked_packs_unpack_to_stacked_trees():
    stacked = jax.tree.map(lambda *xs: np.stack(xs), layers(seed=0), layers(seed=1))
    assert_trees_equal(jf.unpack(jax.vmap(jf.pack)(stacked)), stacked)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_keep_the_structure(clone):
    packed = jf.pack(layers())
    assert_trees_equal(clone(packed), packed)


def test_pack_like_names_what_does_not_fit():
    like = (jf.pack(layers(2)), 0)
    assert_trees_equal(jf.pack((layers(2), 0), like=like), like)
    with pytest.raises(ValueError, match=r"tree\[0\]\['layer1'\]\['b'\] is missing"):
        jf.pack((layers(1), 0), like=like)
    with pytest.raises(ValueError, match=r"tree\[0\]\['layer0'\]\['b'\] is float16"):
        jf.pack((layers(2, dtype=np.float16), 0), like=like)


@pytest.mark.parametrize("copier", [jf.pack, jf.snapshot])
def test_tied_nnx_variables_are_not_untied_quietly(copier):
    first, second = (nnx.Linear(2, 2, rngs=nnx.Rngs(0)) for _ in range(2))
    second.kernel = first.kernel
    with pytest.raises(ValueError, match=r"tree\[1\].kernel is tied to tree\[0\].kernel"):
        copier([first, second])


def test_moments_stay_apart_beside_a_model_with_statistics():
    model = {"params": layers(3), "stats": layers(4)}
    packed = jf.pack({"model": model, "optimizer": {"mu": layers(3), "nu": layers(3)}})
    assert len(packed._layout.buckets) >= 3


def test_the_gates_of_a_cell_share_a_bucket():
    gate = {"kernel": np.ones((2, 2), np.float32), "bias": np.ones(2, np.float32)}
    assert len(jax.tree.leaves(jf.pack({"cell": dict.fromkeys(["ir", "iz", "in"], gate)}))) == 1
