"""What release 0.1 stored still opens, and training goes on from it."""

import pickle

import jax
import numpy as np
import pytest

pytest.importorskip("flax")

from flax import serialization

import jaxopt_fuse as jf
from tests.helpers import assert_trees_equal
from tests.stored.release_0_1 import FOLDER, start, train, tree

CHECKPOINT = (FOLDER / "state.msgpack").read_bytes()


def unpickle(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def from_orbax():
    ocp = pytest.importorskip("orbax.checkpoint")
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(FOLDER.resolve() / "orbax", start())


READERS = {
    "flax": lambda: serialization.from_bytes(start(), CHECKPOINT),
    "orbax": from_orbax,
    "pickle": lambda: unpickle("state"),
    "pickle of device arrays": lambda: unpickle("device_state"),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_packed_fused_and_loss_scale_state(read):
    state = read()
    assert_trees_equal(state, train(start(), range(3)))
    assert jf.loss_scale_status(state["loss_scale"]) == unpickle("status") == (2**15, 0, 1, 0)
    assert_trees_equal(train(state, [3]), train(start(), range(4)))


def test_a_pickled_step():
    assert unpickle("step")(np.ones((2, 3)), 1).tolist() == [3, 3]


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999])
def test_a_truncated_file_is_refused_and_the_target_is_untouched(share):
    target = start()
    with pytest.raises(ValueError, match="incomplete input"):
        serialization.from_bytes(target, CHECKPOINT[: int(share * len(CHECKPOINT))])
    pickled = (FOLDER / "state.pickle").read_bytes()
    with pytest.raises((EOFError, pickle.UnpicklingError)):
        pickle.loads(pickled[: int(share * len(pickled))])
    assert_trees_equal(target, start())


DAMAGE = {
    "a short buffer": (lambda x: {key: x[key][:-1] for key in x}, r"shape \(12,\).*13 elements"),
    "a long buffer": (lambda x: {key: np.tile(x[key], 2) for key in x}, r"shape \(26,\)"),
    "no buffer": (dict.fromkeys, "has None in place of"),
    "a buffer fewer": (lambda x: dict(list(x.items())[1:]), "lacks"),
    "plain state": (lambda _: tree(), "not packed"),
    "one array": (lambda _: np.ones(3), "not packed"),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_a_mismatched_checkpoint_is_refused_and_the_target_is_untouched(damage, message):
    target, stored = start(), serialization.msgpack_restore(CHECKPOINT)
    with pytest.raises(ValueError, match=message):
        serialization.from_state_dict(target, stored | {"packed": damage(stored["packed"])})
    assert_trees_equal(target, start())
    assert_trees_equal(serialization.from_state_dict(target, stored), unpickle("state"))


@pytest.mark.parametrize("use", [jf.unpack, lambda x: x["norm"], jf.jit(lambda x: x)])
def test_a_short_buffer_is_never_read_as_if_it_were_whole(use):
    short = jax.tree.map(lambda buffer: buffer[:-1], jf.pack(tree()))
    with pytest.raises(
        ValueError, match=r"13 elements that holds \['dense'\]\['bias'\] and 3 more"
    ):
        use(short)
