"""`fuse` against everything that optax and optax.contrib offer, found by introspection."""

import contextlib
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_fuse as jf
from tests.helpers import assert_trees_match

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

STEPS = 3
SHAPES = {"scalar": (), "vector": (5,), "big": (130, 140), "cube": (2, 3, 4), "conv": (2, 2, 3, 2)}

# Values for parameters that have no default, by name.
REQUIRED = {
    "base_optimizer": optax.sgd(1.0, 0.9),
    "inner": optax.adam(0.1),
    "optimizer": optax.sgd(0.1, 0.9),
    "adv_optimizer": optax.sgd(0.01),
    "opt": optax.adam(0.1),
    "fast_optimizer": optax.adam(0.1),
    "transforms": {True: optax.adam(0.1), False: optax.sgd(0.1, 0.9)},
    "param_labels": lambda params: jax.tree.map(lambda x: x.ndim > 1, params),
    "mask": lambda params: jax.tree.map(lambda x: x.ndim != 1, params),
    "step_size_fn": optax.linear_schedule(0.1, 0.01, 5),
    "should_transform_fn": lambda step, **_: step % 2 == 0,
    "f": lambda updates, params: jax.tree.map(jnp.tanh, updates),
    "measure_name": "norm",
    "measure": optax.tree.norm,
    "measures": {"norm": optax.tree.norm},
    "seed": 0,
    "tx": optax.adam(0.1),
    **dict.fromkeys(["every_k_schedule", "sync_period", "max_consecutive_errors"], 2),
    **dict.fromkeys(["max_backtracking_steps", "max_linesearch_steps", "num_microbatches"], 2),
    **dict.fromkeys(["decay", "gamma", "slow_step_size"], 0.5),
    **dict.fromkeys(["learning_rate", "step_size", "eta", "clipping", "noise_multiplier"], 0.1),
    **dict.fromkeys(["max_delta", "max_norm", "threshold", "l2_norm_clip"], 1.0),
}
# Those that need more than that.
SPECIAL = {
    "chain": lambda make: make(optax.clip(1.0), optax.adam(0.1)),
    "named_chain": lambda make: make(("clip", optax.clip(1.0)), ("adam", optax.adam(0.1))),
    "stateless_with_tree_map": lambda make: make(lambda update, param: update + param),
    "freeze": lambda make: make(jax.tree.map(lambda x: x.ndim == 1, tree(0))),
    "selective_transform": lambda make: make(
        optax.adam(0.1), freeze_mask=jax.tree.map(lambda x: x.ndim == 1, tree(0))
    ),
    "add_decayed_weights": lambda make: make(0.1),
    "inject_hyperparams": lambda make: make(optax.adamw)(optax.linear_schedule(0.1, 0.01, 5)),
    "inject_stateful_hyperparams": lambda make: make(optax.adam)(0.1),
    "measure_with_ema": lambda make: optax.monitor({"norm": make(optax.tree.norm, 0.5)}),
    "MultiSteps": lambda make: make(optax.adam(0.1), 2),
}
WHEN_ACCEPTED = {"key": 0, "weight_decay": 0.1, "learning_rate": 0.1}

# Plain optax cannot run these on the full tree, so they get the part of it that they can take.
PLAIN_NEEDS = {
    "hutchinson_estimator_diag_hessian": lambda leaf: leaf.dtype == np.float32,
    "mechanize": lambda leaf: leaf.dtype == np.float32,
    "sophia": lambda leaf: leaf.dtype == np.float32,
    "scale_by_muon": lambda leaf: leaf.ndim == 2,
    "scale_by_sm3": lambda leaf: leaf.ndim > 0,
    "sm3": lambda leaf: leaf.ndim > 0,
}


def tree(seed, name=None):
    rng = np.random.default_rng(seed)
    leaves = {key: np.asarray(rng.normal(size=shape), "f") for key, shape in SHAPES.items()}
    leaves |= {f"half{n}": rng.normal(size=(n, 4)).astype(jnp.bfloat16) for n in (2, 3)}
    keep = PLAIN_NEEDS.get(name, lambda leaf: True)
    return jax.device_put({key: leaf for key, leaf in leaves.items() if keep(leaf)})


def objective(params):
    return sum(jnp.mean(jnp.square(x.astype(jnp.float32) - 1)) for x in jax.tree.leaves(params))


def build(name, make):
    if name in SPECIAL:
        return SPECIAL[name](make)
    parameters = inspect.signature(make).parameters.values()
    needed = [p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]
    arguments = {p.name: WHEN_ACCEPTED[p.name] for p in parameters if p.name in WHEN_ACCEPTED}
    if name == "scale_by_muon":
        numbers = optax.contrib.MuonDimensionNumbers()
        arguments["weight_dimension_numbers"] = dict.fromkeys(tree(0, name), numbers)
    return make(**arguments | {key: REQUIRED[key] for key in needed if key not in arguments})


def is_factory(name, item):
    """Whether `item` says that it makes a transformation, or is seen to."""
    if name in SPECIAL:
        return True
    if name.startswith("_") or not (
        inspect.isfunction(item) or isinstance(item, functools.partial)
    ):
        return False
    if "GradientTransformation" in str(inspect.signature(item).return_annotation):
        return True
    with contextlib.suppress(KeyError, TypeError):
        return isinstance(build(name, item), optax.GradientTransformation)
    return False


FACTORIES = {
    name: item
    for item, name in {
        item: name
        for module in (optax.contrib, optax)
        for name, item in sorted(vars(module).items())
        if is_factory(name, item)
    }.items()
}


def extra_arguments(name, params, grads):
    if name == "sam":
        return {}
    if name in ("sophia", "hutchinson_estimator_diag_hessian"):
        return {"obj_fn": objective}
    return {"value": objective(params), "grad": grads, "value_fn": objective}


def train(tx, name):
    """The last params and state, and how many times the step was traced."""
    traces = []

    @functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
    def step(params, state, grads):
        traces.append(None)
        if name in ("dpsgd", "differentially_private_aggregate"):  # one gradient per example
            grads = jax.tree.map(lambda x: jnp.stack([x, 2 * x]), grads)
        extra = extra_arguments(name, params, grads)
        updates, state = optax.with_extra_args_support(tx).update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    params = tree(0, name)
    if name == "lookahead":
        params = optax.LookaheadParams.init_synced(params)
    state = tx.init(params)
    for seed in range(STEPS):
        params, state = step(params, state, tree(seed + 1, name))
    return (params, state), len(traces)


def test_introspection_finds_the_library():
    assert len(FACTORIES) > 115
    assert {"adamw", "lamb", "adafactor", "muon", "lbfgs", "dog", "nadam"} <= set(FACTORIES)


@pytest.mark.parametrize("name", sorted(FACTORIES))
def test_fused_matches_plain(name):
    expected, plain_traces = train(build(name, FACTORIES[name]), name)
    actual, fused_traces = train(jf.fuse(build(name, FACTORIES[name])), name)
    assert fused_traces <= plain_traces  # a few optimizers widen their own state on the first step
    actual = jf.unpack(actual)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, leaf), reference in pairs:
        tolerance = 5e-2 if "half" in jax.tree_util.keystr(path) else 1e-4
        assert_trees_match(leaf, reference, rtol=tolerance, atol=tolerance / 10)
