"""A `Reader` finds what JAX's flatten finds, and refuses every other structure."""

import collections
import dataclasses
import gc
import random
import weakref

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxopt_fuse as jf
from jaxopt_fuse._step.donation import census
from jaxopt_fuse._step.donation.census import Reader, paths_to_leaves, take_census
from tests.helpers import assert_trees_equal, assert_trees_match
from tests.trees import addresses, layers, on_device, updater

Pair = collections.namedtuple("Pair", "first second")
Twin = collections.namedtuple("Twin", "first second")


class Leaf:
    pass


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Record:
    value: object
    name: object = dataclasses.field(default="a", metadata={"static": True})


@jax.tree_util.register_pytree_node_class
class Bag:
    """It has as many children as it likes, inside a list that it makes when it is flattened."""

    def __init__(self, *items, label=None):
        self.items, self.label = items, label

    def tree_flatten(self):
        return iter([list(self.items), *self.items[:1]]), self.label

    @classmethod
    def tree_unflatten(cls, label, children):
        return cls(*children[0], label=label)


def random_tree(rng, depth=3):
    def some():
        return [random_tree(rng, depth - 1) for _ in range(rng.randrange(3))]

    def named(keys):
        return zip(rng.sample(keys, len(keys)), some(), strict=False)

    kinds = [
        Leaf,
        lambda: None,
        some,
        lambda: tuple(some()),
        lambda: dict(named(["a", "b", "'\n"])),
        lambda: dict(named([0, 1])),
        lambda: collections.OrderedDict(named(["a", "b"])),
        lambda: collections.defaultdict(rng.choice([list, int]), named(["a", "b"])),
        lambda: rng.choice([Pair, Twin])(random_tree(rng, depth - 1), Leaf()),
        lambda: Record(random_tree(rng, depth - 1), rng.choice("ab")),
        lambda: Bag(*some(), label=rng.choice([None, "a"])),
    ]
    return rng.choice(kinds)() if depth else Leaf()


def test_a_reader_gives_the_census_that_flattening_gives():
    for seed in range(300):
        args, kwargs = (random_tree(random.Random(seed)), [Leaf()]), {"last": Leaf()}
        leaves, treedef, counts = take_census(args, kwargs)
        expected = list(map(id, leaves))
        del leaves
        leaves, known, counted = take_census(args, kwargs, [None, Reader(treedef)])
        assert known is treedef and list(map(id, leaves)) == expected, seed
        nodes = {node for path in paths_to_leaves(treedef) for node in path}
        assert [counted[node] for node in nodes] == [counts[node] for node in nodes], seed
        del leaves


@pytest.mark.parametrize("depth", [1, 2])
def test_a_reader_takes_just_the_trees_of_its_structure(depth):
    trees = [random_tree(random.Random(seed), depth) for seed in range(200)]
    structures = list(map(jax.tree.structure, trees))
    for structure in structures:
        read = Reader(structure)
        assert [read(tree) is not None for tree in trees] == [x == structure for x in structures]


def test_a_reader_holds_its_data_in_no_cycle():
    name = Leaf()
    reader, reference = Reader(jax.tree.structure(Record(1, name))), weakref.ref(name)
    gc.disable()
    try:
        del name, reader
        assert reference() is None
    finally:
        gc.enable()


TX = optax.adam(0.1)
GRADS = on_device(layers(2, seed=1))


def update(state, grads, extra):
    return updater(TX)(state, grads), jax.tree.map(jnp.negative, extra)


def fresh():
    params = on_device(layers(2))
    return params, on_device(TX.init(params))


@pytest.mark.parametrize("ahead_of_time", [False, True])
def test_a_settled_loop_is_not_flattened(monkeypatch, ahead_of_time):
    step, state = jf.jit(update), fresh()
    step = step.lower(state, GRADS, 1.0).compile() if ahead_of_time else step
    for call in range(25):
        if call == 22:
            monkeypatch.delattr(census, "flatten_with_nodes")
        before, state = addresses(state), step(state, GRADS, 1.0)[0]
    assert addresses(state) == before


@pytest.mark.parametrize("when", range(13, 22))
def test_a_state_that_is_kept_as_the_reader_takes_over_is_noticed(when):
    step, state = jf.jit(update), fresh()
    for call in range(25):
        if call == when:
            kept, copy = state[0]["layer1"], jf.snapshot(state[0]["layer1"])
        state = step(state, GRADS, 1.0)[0]
    assert_trees_equal(kept, copy)


@pytest.mark.parametrize(
    "other",
    [
        {"b": 1.0},
        {"a": 1.0, "b": 2.0},
        {"a": (1.0, 2.0)},
        {"a": None},
        {"a": Pair(1.0, 2.0)},
        [1.0],
    ],
    ids=str,
)
def test_a_settled_loop_can_be_given_another_structure(other):
    step, state, expected = jf.jit(update), fresh(), fresh()
    for extra in [{"a": 1.0}] * 22 + [other, {"a": 1.0}]:
        state, result = step(state, GRADS, extra)
        expected, wanted = jax.jit(update)(expected, GRADS, extra)
        assert_trees_equal(result, wanted)
    assert_trees_match(state, expected)


def test_structures_that_take_turns_each_get_a_reader(monkeypatch):
    step, state = jf.jit(update), fresh()
    for call in range(40):
        if call == 36:
            monkeypatch.delattr(census, "flatten_with_nodes")
        state, result = step(state, GRADS, {"ab"[call % 2]: 1.0})
        assert result == {"ab"[call % 2]: -1.0}


@pytest.mark.filterwarnings("error")
def test_a_lost_write_is_reported_in_a_settled_loop():
    step, state = jf.jit(update), jf.pack(fresh())
    for _ in range(20):
        state = step(state, GRADS, 1.0)[0]
    params = state[0]
    params["layer0"] = None
    with pytest.raises(RuntimeWarning, match="was written to"):
        step(state, GRADS, 1.0)
