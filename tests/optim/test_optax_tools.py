"""What optax passes to an optimizer, and reads from its state, through each of our wrappers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_fuse as jf
from tests.helpers import assert_trees_match

PARAMS = {"w": np.ones(2, np.float32), "b": np.full(3, 2, np.float32)}
WRAPPERS = {
    "fuse": jf.fuse,
    "loss_scaled": jf.loss_scaled,
    "master_weights": jf.master_weights,
    "all": lambda tx: jf.loss_scaled(jf.master_weights(jf.fuse(tx))),
}
each_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
INJECTED = optax.inject_hyperparams(optax.sgd)(0.5, momentum=0.9)


def no_state(params):
    return optax.EmptyState()


def times_value(updates, state, params=None, *, value):
    return jax.tree.map(lambda x: x * value, updates), state


def loss(params):
    return sum(jnp.sum(x**2) for x in params.values())


@each_wrapper
@pytest.mark.parametrize(
    "make",
    [
        lambda tx: optax.MultiSteps(tx, 1),
        lambda tx: optax.MultiSteps(tx, 1).gradient_transformation(),
        lambda _: optax.GradientTransformation(no_state, times_value),
    ],
    ids=["MultiSteps", "as a plain transformation", "by name"],
)
def test_extra_arguments_reach_the_inner_transformation(wrap, make):
    takes_any = lambda *args, value, **_: times_value(*args, value=value)
    tx = wrap(make(optax.GradientTransformationExtraArgs(no_state, takes_any)))
    updates, _ = tx.update(PARAMS, tx.init(PARAMS), PARAMS, value=3.0, unused=1.0)
    assert updates["b"].tolist() == [6, 6, 6]


@each_wrapper
def test_python_floats_are_gradients(wrap):
    tx, params = wrap(optax.sgd(0.5, momentum=0.9)), {"a": 1.0, "b": 2.0}
    updates, _ = tx.update({"a": 4.0, "b": 1.0}, tx.init(params), params)
    assert (updates["a"], updates["b"]) == (-2, -0.5)


def test_a_python_infinity_skips_the_step():
    tx = jf.loss_scaled(optax.sgd(0.5))
    updates, state = tx.update([1.0, float("inf")], tx.init([1.0, 1.0]))
    assert updates == [0, 0] and jf.loss_scale_status(state).skipped


@each_wrapper
def test_a_hyperparameter_is_read_and_set(wrap):
    tx = wrap(INJECTED)
    state = optax.tree.set(tx.init(PARAMS), learning_rate=0.25)
    assert optax.tree.get(state, "learning_rate") == state.hyperparams["learning_rate"] == 0.25
    assert tx.update(PARAMS, state, PARAMS)[0]["b"].tolist() == [-0.5] * 3


@each_wrapper
def test_multisteps_tells_whether_it_has_updated(wrap):
    inner = optax.MultiSteps(optax.sgd(0.5), 2)
    tx = wrap(inner)
    state, seen = tx.init(PARAMS), []
    for _ in range(2):
        _, state = tx.update(PARAMS, state, PARAMS)
        seen.append(bool(inner.has_updated(state)))
    assert seen == [False, True]


def test_a_field_that_no_state_has():
    with pytest.raises(AttributeError, match=r"no attribute 'mu'.*inner_state"):
        _ = jf.loss_scaled(optax.adam(0.1)).init(PARAMS).mu


@pytest.mark.parametrize(
    ("inner", "read"),
    [
        (optax.contrib.schedule_free_sgd(), optax.contrib.schedule_free_eval_params),
        (optax.lbfgs(), lambda state, p: optax.value_and_grad_from_state(loss)(p, state=state)),
    ],
    ids=["schedule-free", "line search"],
)
def test_a_tree_in_the_state_is_read_or_the_fix_is_named(inner, read):
    expected, fused = read(inner.init(PARAMS), PARAMS), jf.fuse(inner).init(PARAMS)
    assert_trees_match(read(jf.loss_scaled(inner).init(PARAMS), PARAMS), expected)
    with pytest.raises((TypeError, ValueError), match=r"jaxopt_fuse\.unpack.*jaxopt_fuse\.jit"):
        read(fused, PARAMS)
    assert_trees_match(read(jf.unpack(fused), PARAMS), expected)
    assert_trees_match(jf.unpack(jf.jit(read)(fused, PARAMS)), expected)


def test_the_scale_of_a_plateau_is_told_from_the_loss_scale():
    state = jf.loss_scaled(optax.contrib.reduce_on_plateau()).init(PARAMS)
    with pytest.raises(KeyError, match=r"pass state\.inner_state"):
        optax.tree.get(state, "scale")
    assert optax.tree.get(state.inner_state, "scale") == 1
    assert "pass" not in repr(state)


@pytest.mark.parametrize("wrap", [jf.master_weights, lambda tx: jf.fuse(jf.master_weights(tx))])
def test_mapping_passes_over_parameters_that_have_no_master_copy(wrap):
    tx, params = wrap(optax.sgd(0.1)), {"w": jnp.ones(2, jnp.bfloat16), "b": jnp.ones(2)}
    state = optax.tree_map_params(tx, jnp.add, tx.init(params), {"w": 1.0, "b": 2.0})
    assert jax.tree.leaves(jf.unpack(state.master))[0].tolist() == [2, 2]


class TestAStateThatIsPackedAsAWhole:
    @pytest.fixture
    def state(self):
        return jf.pack(INJECTED.init(PARAMS))

    def test_a_search_by_name_warns_at_the_users_line(self, state):
        with pytest.warns(RuntimeWarning, match=r"jaxopt_fuse\.unpack") as caught:
            optax.tree.get(state, "learning_rate")
        assert caught[0].filename == __file__

    @pytest.mark.filterwarnings("ignore:optax cannot search")
    def test_an_edit_names_the_fix_which_works(self, state):
        with pytest.raises(KeyError, match=r"jaxopt_fuse\.pack\(changed, like="):
            optax.tree.set(state, learning_rate=0.25)
        with pytest.raises(ValueError, match=r"jaxopt_fuse\.unpack"):
            optax.tree_map_params(INJECTED, jnp.zeros_like, state)
        changed = optax.tree.set(jf.unpack(state), learning_rate=0.25)
        assert jf.pack(changed, like=state).hyperparams["learning_rate"] == 0.25

    def test_a_lost_write_is_reported_by_unpack(self, state):
        state.hyperparams["learning_rate"] = 0.25
        with pytest.warns(RuntimeWarning, match="packed.replace"):
            jf.unpack(state)

    def test_the_plain_optimizer_takes_it(self):
        tx = optax.sgd(0.5, momentum=0.9)
        expected = tx.update(PARAMS, tx.init(PARAMS))
        assert_trees_match(tx.update(PARAMS, jf.pack(tx.init(PARAMS))), expected)

    @pytest.mark.filterwarnings("error")
    def test_a_fused_state_needs_no_warning(self):
        assert optax.tree.get(jf.fuse(optax.adam(0.1)).init(PARAMS), "count") == 0
