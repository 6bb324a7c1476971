import os
import pathlib
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import serialization

import jaxopt_fuse as jf
from tests.helpers import assert_trees_equal, assert_trees_match
from tests.optim.checkpointed import TX, restore, save, start, train, tree

HERE = pathlib.Path(__file__).parent
HALF = {"rtol": 2e-2, "atol": 1e-2}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, state = tmp_path_factory.mktemp("checkpoints"), train(start(), range(2))
    for how in "flax", "orbax":
        save(how, state, folder)
    return folder


def test_training_resumes_bit_for_bit_in_a_new_process(saved):
    subprocess.run(
        [sys.executable, "-m", "tests.optim.checkpointed", saved],
        cwd=HERE.parent.parent,
        env=os.environ | {"PYTHONHASHSEED": "7"},
        check=True,
    )
    expected = [train(start(), range(4))] * 2
    assert_trees_equal(
        serialization.from_bytes(expected, (saved / "resumed").read_bytes()), expected
    )


CHANGES = {
    "renamed": lambda p: {("tail" if key == "head" else key): value for key, value in p.items()},
    "added": lambda p: p | {"more": p["head"]},
    "reshaped": lambda p: p | {"head": p["head"] | {"kernel": p["head"]["kernel"].T}},
    "reshaped and loose": lambda p: p | {"alone": p["alone"].T},
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("kind", ["packed", "fused"])
@pytest.mark.parametrize(("how", "message"), [("flax", "layout"), ("orbax", "do not match")])
def test_restoring_into_a_changed_model_fails(saved, how, message, kind, change):
    target, changed = start(), start(change(tree()))
    target[kind] = changed[kind] if kind == "packed" else (target[kind][0], changed[kind][1])
    with pytest.raises(ValueError, match=message):
        restore(how, target, saved)


def test_a_plain_checkpoint_continues_fused_and_the_reverse():
    expected = train(start(plain=True), range(4))
    stored = serialization.to_bytes(train(start(plain=True), range(2)))
    state = jf.pack(serialization.from_bytes(start(plain=True), stored), like=start())
    assert jax.tree.structure(state) == jax.tree.structure(start())
    state = train(state, [2])
    state = serialization.from_bytes(start(plain=True), serialization.to_bytes(jf.unpack(state)))
    assert jax.tree.structure(state["fused"][1]) == jax.tree.structure(TX.init(tree()))
    assert_trees_match(train(state, [3]), expected, **HALF)


def test_the_first_stored_format_still_opens():
    stored = (HERE / "checkpoints" / "format-1.msgpack").read_bytes()
    state = jf.unpack(serialization.from_bytes(start(), stored))
    expected = train(start(plain=True), range(2))
    assert_trees_match(state, expected, **HALF)
    for kind in state:  # the moments of float32 leaves are sums of small powers of two
        np.testing.assert_array_equal(
            state[kind][1][0].mu["dense"]["kernel"], expected[kind][1][0].mu["dense"]["kernel"]
        )
