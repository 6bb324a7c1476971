"""Each argument of each public function, given each kind of wrong value, is named in the error."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_fuse as jf

X = np.ones((3, 2, 4), np.float32)
PARAMS = {"a": np.ones(2, np.float32), "b": np.ones(3, np.float32)}
HALVES = jax.tree.map(lambda x: x.astype(jnp.bfloat16), PARAMS)


def deleted_array():
    array = jnp.asarray(X).copy()
    array.delete()
    return array


def keys():
    return jax.random.split(jax.random.key(0), (3, 2))


# Each makes a list of wrong values.
junk = lambda: ["abc", object(), np.array([["a", "b"]] * 3)]
no_function = lambda: [*junk(), 2.5, X]
no_tree = lambda: [*junk(), {"a": X, "b": "abc"}]
no_live_tree = lambda: [*no_tree(), deleted_array()]
no_array = lambda: [*no_live_tree(), [[1, 2], [3]], jf.pack(PARAMS), np.ones(5)]
no_batch = lambda: [*no_array(), None, 2.5]
no_numbers = lambda: [*no_batch(), keys()]
no_number = lambda: [*junk(), [1, 2], jnp.ones(5), 1j, keys()]
no_amount = lambda: [*no_number(), -7, np.nan]
no_count = lambda: [*no_amount(), 2.5]
no_flag = lambda: [*no_number(), 2.5]
no_choice = lambda: [*no_flag(), -7]
other_model = lambda p: [{"a": p["a"]}, {**p, "c": p["a"]}, {**p, "b": np.ones(5)}, 2.5]

SCALED = jf.loss_scaled(optax.adam(0.1))
OPTIMIZERS = {
    "fuse": (jf.fuse(optax.adamw(0.1)), PARAMS),
    "loss_scaled": (SCALED, PARAMS),
    "master_weights": (jf.master_weights(optax.adam(0.1)), HALVES),
    "momentum": (jf.momentum(0.1, weight_decay=0.1), PARAMS),
}


def used(make):
    def use(**settings):
        tx = make(**settings)
        return tx.update(PARAMS, tx.init(PARAMS), PARAMS)

    return use


def logged(metrics):
    with jf.MetricLog() as log:
        log.add(metrics)


def double(x):
    return 2 * x


def total(params):
    return sum(x.sum() for x in jax.tree.leaves(params))


def sequence_cases():
    rows = {"lengths": no_array, "mask": no_array, "axis": no_count}
    for name in "last", "sum", "mean", "max", "softmax", "log_softmax", "reverse", "mask":
        wrong = {**rows, "x": no_batch if name == "reverse" else no_numbers}
        if name == "mask":
            wrong["value"] = lambda: [*no_array(), 1j]
        good = lambda: {"x": X}
        function = lambda x, name=name, **rest: getattr(jf, f"sequence_{name}")(
            x, **(rest or {"lengths": [1, 2]})
        )
        yield f"sequence_{name}", function, good, wrong
    good = lambda: {"logits": X, "labels": np.zeros((3, 2), int)}
    wrong = {**rows, "logits": no_numbers, "labels": lambda: [*no_numbers(), X[..., 0]]}
    yield "sequence_cross_entropy", jf.sequence_cross_entropy, good, wrong
    good = lambda: dict.fromkeys(("query", "key", "value"), X[..., None])
    wrong = dict.fromkeys(good(), no_numbers) | {"is_causal": no_flag}
    wrong |= dict.fromkeys(("lengths", "key_lengths", "mask", "key_mask", "segment_ids"), no_array)
    yield "sequence_attention", jf.sequence_attention, good, wrong
    wrong = {
        "f": no_function,
        "init": no_live_tree,
        "xs": lambda: [*no_live_tree(), None, 2.5, [X, X[1:]]],
        "length": lambda: [*no_amount(), 5],
        "reverse": no_flag,
        "unroll": no_count,
        "memory_budget": no_amount,
        **dict.fromkeys(["lengths", "mask", "resets"], no_array),
    }
    good = lambda: {"f": lambda c, x: (c + x, c), "init": X[0], "xs": X}
    yield "scan", jf.scan, good, wrong
    shared = {name: wrong[name] for name in ("init", "xs", "length", "reverse", "unroll")}
    yield "scan with lengths", jf.scan, lambda: {**good(), "lengths": [1, 2]}, shared


def optimizer_cases():
    for name in "fuse", "master_weights":
        yield name, getattr(jf, name), lambda: {"tx": optax.sgd(0.1)}, {"tx": no_function}
    factors = ["initial_scale", "growth_factor", "backoff_factor", "min_scale", "max_scale"]
    wrong = dict.fromkeys(factors, no_amount) | {"tx": no_function}
    wrong |= dict.fromkeys(["growth_interval", "backoff_interval"], no_count)
    yield "loss_scaled", jf.loss_scaled, lambda: {"tx": optax.sgd(0.1)}, wrong
    wrong = dict.fromkeys(["learning_rate", "momentum", "weight_decay", "rescale_grad"], no_amount)
    wrong["nesterov"] = no_flag
    yield "momentum", used(jf.momentum), lambda: {"learning_rate": 0.1}, wrong
    for name, (tx, p) in OPTIMIZERS.items():
        yield f"{name}.init", tx.init, lambda p=p: {"params": p}, {"params": no_tree}
        others = lambda p=p: other_model(p)
        wrong = {
            "updates": lambda others=others: [*no_live_tree(), *others()],
            "state": lambda tx=tx, p=p: [*junk(), None, p, tx.init({"a": p["a"]})],
        }
        if name != "loss_scaled":  # whose optimizer here never reads them
            wrong["params"] = lambda others=others: [*junk(), *others()]
        good = lambda tx=tx, p=p: {"updates": p, "state": tx.init(p), "params": p}
        yield f"{name}.update", tx.update, good, wrong

    no_scaler = lambda: [*junk(), None, optax.adam(0.1).init(PARAMS)]
    state = lambda: {"opt_state": SCALED.init(PARAMS)}
    yield "loss_scale_status", jf.loss_scale_status, state, {"opt_state": no_scaler}
    wrong = {
        "opt_state": no_scaler,
        **dict.fromkeys(["new", "old"], lambda: [*no_live_tree(), X[0]]),
    }
    yield "keep_if_skipped", jf.keep_if_skipped, lambda: {**state(), "new": X, "old": X}, wrong
    wrong = {"fun": no_function, "opt_state": no_scaler, "has_aux": lambda: [*no_flag(), True]}
    wrong["params"] = lambda: [*no_live_tree(), {"a": np.arange(2)}]
    function = lambda params, **rest: jf.scaled_value_and_grad(**rest)(params)
    good = lambda: {**state(), "fun": total, "params": PARAMS}
    yield "scaled_value_and_grad", function, good, wrong


def other_cases():
    fun = lambda: {"fun": double}
    wrong = {"fun": no_function, "passes": no_choice, "memory_budget": no_amount}
    wrong["target"] = no_choice
    yield "rewrite", jf.rewrite, fun, wrong
    wrong = wrong | dict.fromkeys(["debug", "graph", "graph_updates"], no_flag)
    wrong |= dict.fromkeys(["donate", "in_shardings", "out_shardings"], no_choice)
    wrong |= dict.fromkeys(["static_argnums", "donate_argnums"], no_choice)
    wrong |= dict.fromkeys(["static_argnames", "donate_argnames"], no_choice)
    yield "jit", lambda fun, **options: jf.jit(fun, **options)(X), fun, wrong
    wrong = {"fun": no_function, "measure": no_flag, "x": lambda: [deleted_array()]}
    yield "explain", lambda fun, x=X, **rest: jf.explain(fun, x, **rest), fun, wrong
    gone = lambda: [deleted_array(), {"a": [deleted_array()]}]
    wrong = {"tree": gone, "max_leaf_size": no_count, "like": lambda: [*junk(), [X, X]]}
    yield "pack", jf.pack, lambda: {"tree": PARAMS}, wrong
    yield "snapshot", jf.snapshot, lambda: {"tree": PARAMS}, {"tree": gone}
    gone_inside = lambda: [jax.tree.map(lambda _: deleted_array(), jf.pack(PARAMS))]
    yield "unpack", jf.unpack, lambda: {"tree": PARAMS}, {"tree": gone_inside}
    replace = lambda **parts: jf.pack(PARAMS).replace(**parts)
    yield "Packed", replace, lambda: {"a": X}, {"a": gone, "unknown": lambda: [X]}
    yield "MetricLog", jf.MetricLog, dict, {"every": no_count, "on_flush": no_function}
    wrong = {"metrics": lambda: ["abc", {"a": object()}, *gone()]}
    yield "MetricLog.add", logged, lambda: {"metrics": 1}, wrong


CASES = {name: rest for name, *rest in (*sequence_cases(), *optimizer_cases(), *other_cases())}


def test_every_public_function_is_tried():
    assert set(jf.__all__) - set(CASES) == {"Report", "find_syncs"}


@pytest.mark.parametrize("name", CASES)
def test_the_error_names_the_argument(name):
    function, good, wrong = CASES[name]
    good, unnamed = good(), []
    for argument, values in wrong.items():
        for index, value in enumerate(values()):
            try:
                function(**{**good, argument: value})
                message = "accepted"
            except (TypeError, ValueError, RuntimeError) as error:
                message = str(error)
            if not re.search(rf"(^|[ `']){argument}\b", message):
                unnamed.append((argument, index, message))
    assert not unnamed
    function(**good)


@pytest.mark.parametrize("flag", [None, 0, 1, np.True_, np.array(False), jnp.bool_(True)])
def test_a_flag_need_not_be_a_python_bool(flag):
    _, steps = jf.scan(lambda count, _: (count + 1, count), 0, length=2, reverse=flag)
    assert steps.tolist() == ([1, 0] if flag else [0, 1])


@pytest.mark.parametrize("wrap", [jf.fuse, jf.loss_scaled, jf.master_weights])
def test_an_optimizers_own_error_is_not_blamed_on_good_arguments(wrap):
    tx = wrap(optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau()))
    with pytest.raises(TypeError, match="value"):
        tx.update(HALVES, tx.init(HALVES), HALVES)


def test_missing_params_are_not_blamed_on_the_state():
    tx = jf.fuse(optax.chain(optax.add_decayed_weights(0.1), jf.master_weights(optax.sgd(0.1))))
    with pytest.raises(ValueError, match="not passing `params`"):
        tx.update(PARAMS, tx.init(HALVES))
