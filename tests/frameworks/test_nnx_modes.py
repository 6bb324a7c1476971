"""`graph` and `graph_updates`, against what `nnx.jit` does with them."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxopt_fuse as jf
from tests.helpers import assert_trees_match
from tests.trees import addresses

nnx = pytest.importorskip("flax.nnx")

MODES = {
    "graph": {"graph": True, "graph_updates": True},
    "variables": {"graph_updates": False},
    "tree": {"graph": False},
}
each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


class Pair(nnx.Module):
    def __init__(self, tied=False):
        self.first = nnx.Param(jnp.arange(4.0))
        self.second = self.first if tied else nnx.Param(jnp.ones(4))
        self.bare = jnp.zeros(())


def update(pair):
    pair.second[...] *= 3


def relabel(pair):
    pair.first.set_metadata(label="seen")


def restructure(pair):
    pair.first, pair.second = pair.second, pair.first
    pair.first[...] += 1
    pair.extra = nnx.Intermediate(pair.bare)
    pair.bare = pair.bare + 1


def make_another(pair):
    update(pair)
    return Pair()


def outcome(jit, fun, pair):
    try:
        return nnx.state([jit(fun)(pair), pair])
    except ValueError:
        return "refused"


@each_mode
@pytest.mark.parametrize(
    ("fun", "tied"),
    [
        (update, False),
        (update, True),
        (relabel, False),
        (restructure, False),
        (make_another, False),
        (lambda pair: pair, False),
        (lambda pair: Pair(tied=True), False),
    ],
)
def test_the_same_changes_reach_the_caller_and_the_same_aliases_are_refused(mode, fun, tied):
    ours, theirs = (outcome(jit(**mode), fun, Pair(tied)) for jit in (jf.jit, nnx.jit))
    assert_trees_match(ours, theirs)


def test_a_refused_alias_is_named():
    with pytest.raises(ValueError, match=r"pair\.first and pair\.second.*graph=True"):
        jf.jit(update, graph=False)(Pair(tied=True))


def test_an_option_that_is_left_out_is_flaxs_default():
    with nnx.set_graph_mode(False):
        step, unchanged = jf.jit(update, graph_updates=True), jf.jit(update)
    assert outcome(lambda _: step, None, Pair(tied=True)) == "refused"
    assert outcome(lambda _: unchanged, None, Pair(tied=True)) != "refused"


def test_a_train_step_on_a_tree_is_in_place():
    @jf.jit(graph=False)
    def step(pair, optimizer):
        optimizer.update(pair, nnx.grad(lambda pair: jnp.sum(pair.first * pair.second))(pair))

    pair = Pair()
    optimizer = nnx.Optimizer(pair, optax.sgd(0.5), wrt=nnx.Param)
    for _ in range(3):
        before = addresses(pair)
        step(pair, optimizer)
    assert addresses(pair) == before
    assert pair.first[...].tolist() == [-1.625, 0.125, 1.875, 3.625]


def test_a_ref_is_an_object_of_the_graph():
    @jf.jit(graph=True, graph_updates=True)
    def step(total):
        total[...] += 1
        return total, jax.new_ref(total[...] * 10)

    total = jax.new_ref(jnp.ones(()))
    same, new = step(total)
    assert same is total and (total[...], new[...]) == (2, 20)


class TestShardings:
    @pytest.fixture
    def places(self):
        mesh = jax.sharding.Mesh(jax.devices("cpu"), ("x",))
        return jax.NamedSharding(mesh, jax.P("x")), jax.NamedSharding(mesh, jax.P())

    @pytest.mark.parametrize("graph", [True, False])
    def test_a_prefix_shaped_like_the_object(self, places, graph):
        split, whole = places
        prefix = nnx.prefix(Pair(), {nnx.PathContains("first"): split, ...: whole}, graph=graph)
        options = {"graph": graph, "graph_updates": False}
        made = jf.jit(lambda: Pair(), out_shardings=prefix, **options)()
        assert (made.first[...].sharding, made.second[...].sharding) == places
        doubled = jf.jit(lambda pair: pair.first * 2, in_shardings=(prefix,), **options)(Pair())
        assert doubled.sharding == split

    def test_an_unchanged_object_is_placed_too(self, places):
        pair, rule = Pair(), nnx.StateSharding({nnx.Param: places[0], ...: places[1]})
        jf.jit(lambda pair: None, in_shardings=(rule,))(pair)
        assert (pair.first[...].sharding, pair.bare.sharding) == places

    def test_one_variable_cannot_have_two(self, places):
        first = Pair().first
        with pytest.raises(ValueError, match="a and b are one variable"):
            jf.jit(lambda a, b: a + b, in_shardings=places, graph=True)(first, first)

    def test_a_prefix_of_another_mode_fails_at_once(self):
        with pytest.raises(ValueError, match=r"in_shardings\[0\] is a Pair"):
            jf.jit(in_shardings=(Pair(),), graph=True)
        with pytest.raises(ValueError, match="out_shardings cannot contain `StateSharding`"):
            jf.jit(out_shardings=nnx.StateSharding({...: None}), graph=False)
