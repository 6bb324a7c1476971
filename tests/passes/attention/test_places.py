"""Attention under a scan over layers or a checkpoint, and on a mesh."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxopt_fuse as jf
from jaxopt_fuse import _ir as ir
from tests.passes.attention.checks import (
    HALF,
    HEADS,
    ROWS,
    SIZE,
    STEPS,
    assert_as_accurate,
    attend,
    check,
    operands,
    planned,
    with_gradients,
)
from tests.passes.loops.checks import QUICK, filled, normal

VALID = np.arange(STEPS) < np.array([[7], [STEPS]])
PAIRS = (VALID[:, :, None] & VALID[:, None, :])[:, None]


def stacked(layer, dtype=HALF):
    """Two of `layer` under a scan, and their arguments."""
    model = lambda q, ks, vs: lax.scan(lambda q, kv: layer(q, *kv), q, (ks, vs))
    q, k, v = operands(dtype=dtype)
    return model, q, np.stack([k, v]), np.stack([v, k])


def residual(q, k, v, **options):
    return q + attend(q, k, v, **options), None


def stacks_scores(graph):
    loops = (node for node in graph.nodes if node.op == "scan")
    return any(y.shape[-2:] == (STEPS, STEPS) for node in loops for y in node.outputs)


@pytest.mark.parametrize("wrap", [jax.checkpoint, lambda layer: layer], ids=["checkpoint", "plain"])
def test_a_mask_from_outside_the_scan_is_seen_to_be_causal(wrap):
    def model(*args):
        mask = jnp.tri(STEPS, dtype=bool)
        layer = functools.partial(residual, change=lambda x: jnp.where(mask, x, -jnp.inf))
        return stacked(wrap(layer))[0](*args)[0]

    assert "array" not in check(with_gradients(model), *stacked(residual)[1:])


@pytest.mark.parametrize("transform", [with_gradients, lambda fun: fun], ids=["trained", "run"])
def test_a_mask_from_outside_a_checkpoint_is_seen_to_be_causal(transform):
    def model(*args):
        bias = jnp.where(jnp.tri(STEPS, dtype=bool), 0, -1e9).astype(HALF)
        return jax.checkpoint(lambda b, *args: attend(*args, lambda x: x + b))(bias, *args)

    assert "array" not in check(transform(model), *operands())


def test_flax_layers_under_a_scan_stack_no_scores():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, mask):
            return x + nn.MultiHeadDotProductAttention(HEADS, param_dtype=HALF)(x, mask=mask), None

    axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
    layers = nn.scan(Block, **axes, in_axes=nn.broadcast, length=3)()
    x = normal(ROWS, STEPS, HEADS * SIZE, dtype=HALF)
    shapes = jax.eval_shape(layers.init, jax.random.key(0), x, PAIRS)
    args = jax.tree.map(lambda x: (x / 3).astype(HALF), filled(shapes)), x, PAIRS
    fun = with_gradients(lambda *args: layers.apply(*args)[0], (0, 1))
    check(fun, *args)
    assert stacks_scores(ir.trace(fun, *args)) and not stacks_scores(planned(fun, *args).graph)


def test_each_layer_has_its_own_window_and_bias():
    def model(q, k, v, biases):
        def layer(q, own):
            near = abs(jnp.arange(STEPS)[:, None] - jnp.arange(STEPS)) < own[0]
            return residual(q, k, v, change=lambda x: jnp.where(near, x + own[1], -1e9))

        return lax.scan(layer, q, (jnp.array([2, 5]), biases))[0]

    check(with_gradients(model, (0, 1, 2, 3)), *operands(), normal(2, STEPS, STEPS, dtype=HALF))


def with_weights(q, k, v):
    kept = []
    output = attend(q, k, v, softmax=lambda x: kept.append(jax.nn.softmax(x)) or kept[0])
    return q + output, kept[0]


@pytest.mark.parametrize(
    ("layer", "dtype", "code"),
    [(residual, np.float32, "full-precision"), (with_weights, HALF, "weights-read")],
)
def test_a_scan_that_cannot_be_fused_recomputes_nothing(layer, dtype, code):
    model, *args = stacked(layer, dtype)

    def loss(*args):
        last, kept = model(*args)
        return last.sum().astype(float), kept

    fun = jax.grad(loss, (0, 1, 2), has_aux=True)
    result = planned(fun, *args)
    assert result.codes == [code] and str(result.graph) == str(ir.trace(fun, *args))


needs_devices = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


def placed(kind, shape, spec, arrays):
    mesh = jax.make_mesh(shape, ("a", "b"), (kind, kind), devices=jax.devices()[: np.prod(shape)])
    return jax.device_put(arrays, jax.NamedSharding(mesh, spec))


def verdicts(fun, *args):
    ours = jf.jit(fun, target="sm_90", passes=("attention",))
    return [x.code for x in jf.explain(ours, *args).rewrites]


def collectives(compiled):
    return set(re.findall(r" (all-\w+|collective-permute)[-(]", compiled.as_text()))


@needs_devices
def test_inside_a_shard_map():
    args = placed(AxisType.Explicit, (2, 1), P("a"), operands())
    specs = {"mesh": args[0].sharding.mesh, "in_specs": P("a"), "out_specs": P("a")}
    check(jax.shard_map(with_gradients(attend), **specs), *args)


@needs_devices
def test_what_devices_share_in_a_shard_map_has_its_gradient_summed_once():
    mesh = placed(AxisType.Auto, (2, 1), P(), VALID).sharding.mesh
    fun = with_gradients(lambda q, k, v, b: attend(q, k, v, lambda x: x + b), (1, 3))
    specs = {"in_specs": (P(None, "a"), P(), P(), P()), "out_specs": (P(), P(None, "a"))}
    check(jax.shard_map(fun, mesh=mesh, **specs), *operands(), normal(HEADS, 1, STEPS, dtype=HALF))


@needs_devices
def test_a_gradient_that_is_taken_around_a_shard_map():
    mesh = placed(AxisType.Auto, (2, 1), P(), VALID).sharding.mesh
    causal = lambda x: jnp.where(jnp.tri(STEPS, dtype=bool), x, -1e9)
    specs = {"mesh": mesh, "in_specs": P("a"), "out_specs": P("a")}
    fun = with_gradients(jax.shard_map(functools.partial(attend, change=causal), **specs))
    assert "array" not in check(fun, *operands())
    assert set(planned(fun, *operands(dtype=np.float32)).codes) == {"full-precision"}


@needs_devices
@KINDS
@pytest.mark.parametrize(
    ("shape", "spec"), [((2, 1), P("a")), ((2, 2), P("a", None, "b"))], ids=str
)
def test_rows_and_heads_stay_on_their_devices(kind, shape, spec):
    qkv, mask = placed(kind, shape, spec, operands()), placed(kind, shape, P("a"), PAIRS)
    fun = with_gradients(lambda q, k, v, m: attend(q, k, v, lambda x: jnp.where(m, x, -1e9)))
    ours = jf.jit(fun, target="sm_90", passes=("attention",), compiler_options=QUICK)
    with jax.set_mesh(mask.sharding.mesh):
        lowered = ours.lower(*qkv, mask)
    compiled = lowered.compile()
    assert "sdy.manual_computation" in lowered.as_text() and not collectives(compiled)
    results = compiled(*qkv, mask)
    assert all(x.sharding.is_equivalent_to(qkv[0].sharding, 4) for x in jax.tree.leaves(results))
    assert_as_accurate(lambda *_: jax.device_get(results), fun, (*operands(), PAIRS))


@needs_devices
@KINDS
def test_the_gradient_of_a_shared_bias_is_summed_over_devices(kind):
    fun = with_gradients(lambda q, k, v, b: attend(q, k, v, lambda x: x + b), (0, 3))
    plain = *operands(), normal(HEADS, STEPS, STEPS, dtype=HALF)
    args = *placed(kind, (2, 1), P("a"), plain[:3]), placed(kind, (2, 1), P(), plain[3])
    ours = jf.jit(fun, target="sm_90", passes=("attention",), compiler_options=QUICK)
    assert "sdy.manual_computation" in ours.lower(*args).as_text()
    results = jax.device_get(ours(*args))
    assert_as_accurate(lambda *_: results, fun, plain)


@needs_devices
@KINDS
def test_split_steps_are_left_to_xla(kind):
    q, *rest = operands()
    args = placed(kind, (2, 1), P(None, "a"), q), *placed(kind, (2, 1), P(), rest)
    assert verdicts(attend, *args) == ["partitioned"]


@pytest.mark.parametrize(("saved", "in_scan"), [("dots", True), ("everything", False)])
def test_a_checkpoint_that_saves_scores(saved, in_scan):
    def layer(q, k, v):
        return residual(jnp.sin(q @ np.eye(SIZE, dtype=HALF)) / 2, -k, v)

    layer = jax.checkpoint(layer, policy=getattr(jax.checkpoint_policies, f"{saved}_saveable"))
    model, *args = stacked(layer) if in_scan else (layer, *operands())
    fun = with_gradients(lambda *args: model(*args)[0])
    result = planned(fun, *args)
    assert set(result.codes) == {"fused-attention"} and not stacks_scores(result.graph)
    if in_scan:
        assert_as_accurate(result.fun, fun, args)
