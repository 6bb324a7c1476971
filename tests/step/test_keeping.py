"""Whether a train step notices that its caller keeps a state from the middle of a run."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_fuse as jf
from jaxopt_fuse._step.donation import ledger
from tests.helpers import assert_trees_equal, assert_trees_match
from tests.step.training import GRADS, after, fresh, settled, update
from tests.trees import addresses, deleted, on_device


def test_signatures_that_take_turns_settle_and_still_notice_a_keep(monkeypatch):
    step = jf.jit(lambda state, grads, name: update(state, grads), static_argnums=2)
    state = fresh()
    for name in "ab" * 12:
        state = step(state, GRADS, name)
    with monkeypatch.context() as patch:
        patch.delattr(ledger.Ledger, "_review_each")
        for name in "abab":
            state = step(state, GRADS, name)
    best = state
    assert_trees_match((step(state, GRADS, "a"), best), (after(29), after(28)))


@pytest.mark.parametrize("first", ["compiled", "jitted"])
def test_a_keep_is_noticed_as_a_loop_changes_between_a_step_and_its_executable(first):
    step = jf.jit(update)
    compiled = step.lower(fresh(), GRADS).compile()
    before, then = (compiled, step) if first == "compiled" else (step, compiled)
    state = settled(before)
    best = state
    assert_trees_match((then(state, GRADS), best), (after(5), after(4)))


@pytest.mark.parametrize("prepare", [on_device, jf.pack], ids=["plain", "packed"])
@pytest.mark.parametrize(
    "part",
    [lambda state: state, lambda state: state[0], lambda state: jax.tree.leaves(state)[-1]],
    ids=["whole", "parameters", "one leaf"],
)
def test_a_state_kept_in_mid_run_is_noticed(prepare, part):
    step = jf.jit(update)
    state, kept = prepare(fresh()), []
    for call in range(16):
        before, state = addresses(state), step(state, GRADS)
        if call in (4, 5, 6, 10):
            kept += [(part(state), jf.snapshot(part(state)))]
    assert addresses(state) == before
    for held, copy in kept:
        assert_trees_equal(held, copy)


INTERRUPTIONS = {
    "going back": lambda state, earlier: earlier,
    "loading": lambda state, earlier: jax.device_put(jax.device_get(state)),
    "clipping": lambda state, earlier: (jax.tree.map(jnp.tanh, state[0]), state[1]),
    "another step": lambda state, earlier: jax.jit(update)(state, GRADS),
}


@pytest.mark.parametrize("interrupt", INTERRUPTIONS.values(), ids=INTERRUPTIONS)
@pytest.mark.parametrize("in_a_row", [1, 2, 16])
def test_a_keep_is_noticed_just_after_the_state_came_from_elsewhere(interrupt, in_a_row):
    step, state, earlier = jf.jit(update), fresh(), None
    for call in range(45):
        before, state = addresses(state), step(state, GRADS)
        if call == 10:
            earlier = state
        if call == 22:
            state = interrupt(state, earlier)
        if 22 < call <= 22 + in_a_row:
            best, copy = state, jf.snapshot(state)
    assert addresses(state) == before
    assert_trees_equal(best, copy)


def test_a_second_run_that_calls_in_another_way_comes_to_be_in_place():
    step, state = jf.jit(update), fresh()
    for call in range(24):
        state = step(state, GRADS)
        if call == 10:
            best = state
    state = fresh()
    for _ in range(20):
        latest = state  # as many references as the best one had
        before, state = addresses(state), step(state, GRADS)
    assert addresses(state) == before and deleted(latest) and not deleted(best)


def test_a_state_that_is_read_again_now_and_then_is_noticed():
    step = jf.jit(update)
    state = fresh()
    for call in range(1, 30):
        old = state if call % 5 == 0 or call == 11 else None
        state = step(state, GRADS)
        assert old is None or not deleted(old)
        del old


def test_a_new_way_to_call_becomes_the_habit():
    step = jf.jit(update)
    state, wrapped = settled(step), lambda *args: step(args[0], args[1])
    in_place = []
    for _ in range(20):
        before, state = addresses(state), wrapped(state, GRADS)
        in_place.append(addresses(state) == before)
    assert not in_place[0] and in_place[-1]


def test_a_leaf_that_is_logged_does_not_stop_the_others():
    step = jf.jit(update)
    state, counts = fresh(), []
    for _ in range(6):
        before, state = addresses(state[0]), step(state, GRADS)
        counts.append(state[1][0].count)
    assert addresses(state[0]) == before and counts == [1, 2, 3, 4, 5, 6]


READS = {
    "numpy": lambda state: np.asarray(state[0]["layer0"]["w"]),
    "arithmetic": lambda state: state[0]["layer0"]["w"] + 1,
    # From JAX 0.12 on, it reads several arrays together without asking any of them.
    "device_get": lambda state: jax.device_get(
        state if jax.__version_info__ < (0, 12) else state[1][0].count
    ),
    "pickle": pickle.dumps,
    "snapshot": jf.snapshot,
    "pack": jf.pack,
    "another function": jf.jit(lambda state: state[0]),
    "explain": lambda state: jf.explain(update, state, GRADS),
}


@pytest.mark.parametrize("read", [*READS.values(), None], ids=[*READS, "the step itself"])
def test_a_keep_that_cannot_be_noticed_names_the_fix(read):
    """Each state was the best so far, so the last best looks like all those that were dropped."""
    step = jf.jit(update)
    state = fresh()
    for call in range(8):
        state = step(state, GRADS)
        if call < 5:
            best = state
    with pytest.raises(RuntimeError, match=r"jf\.snapshot"):
        read(best) if read else step(best, GRADS)


@pytest.mark.parametrize(
    ("start", "in_a_row", "is_lost"), [(5, 5, False), (5, 6, True), (20, 16, False), (20, 17, True)]
)
def test_how_many_keeps_in_a_row_become_the_habit(start, in_a_row, is_lost):
    step = jf.jit(update)
    state = fresh()
    for call in range(start + in_a_row + 2):
        state = step(state, GRADS)
        if start <= call < start + in_a_row:
            best = state
    assert bool(deleted(best)) == is_lost


def test_after_one_loss_the_next_best_is_safe():
    step = jf.jit(update)
    state = fresh()
    for call in range(14):
        state = step(state, GRADS)
        if call < 4 or call in (8, 9, 10):
            best = state
    assert_trees_match(best, after(11), atol=1e-5)
