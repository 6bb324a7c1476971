"""What a call is planned for."""

import pickle
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxopt_fuse as jf
from jaxopt_fuse import _target
from tests.helpers import assert_trees_match
from tests.passes.loops.checks import normal

XS = normal(256, 4)


def returns(xs):
    return lax.scan(lambda g, x: (x + 0.5 * g,) * 2, xs[0], xs)[1]


def is_unrolled(text):
    """Whether the steps have been arranged in eight iterations."""
    return "tensor<8x32x4xf32>" in text


@pytest.mark.parametrize("target", ["cpu", "gpu", "sm_75", "sm_90", "sm_120"])
@pytest.mark.parametrize("wrap", [jf.jit, lambda *a, **k: jax.jit(jf.rewrite(*a, **k))])
def test_a_target_changes_the_plan_and_not_the_result(wrap, target):
    jitted = wrap(returns, target=target, passes=("loops",))
    assert is_unrolled(jitted.lower(XS).as_text()) == (target != "cpu")
    assert_trees_match(jitted(XS), returns(XS))


@pytest.mark.parametrize("target", ["cuda", "tpu", "h100", "sm_9", "sm90", "GPU", 90, ["gpu"]])
@pytest.mark.parametrize("wrap", [jf.jit, jf.rewrite])
def test_an_unknown_target_lists_the_forms(wrap, target):
    with pytest.raises(ValueError, match=r'None.*"cpu".*"gpu".*sm_90'):
        wrap(returns, target=target)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(
    ("target", "platform", "expected"),
    [(None, "cuda", True), (None, "cpu", False), (None, "tpu", False), ("cpu", "cuda", False)],
)
def test_a_program_is_planned_for_the_platform_that_it_is_lowered_for(target, platform, expected):
    jitted = jf.jit(lambda xs, name: returns(xs), target=target, static_argnums=1)
    exported = jax.export.export(jitted, platforms=[platform])(XS, "returns")
    lowered = jitted.trace(XS, "returns").lower(lowering_platforms=(platform,))
    assert is_unrolled(exported.mlir_module()) == is_unrolled(lowered.as_text()) == expected


def test_a_mesh_or_a_sharding_says_where_a_call_runs(monkeypatch):
    """The default back end is taken for a GPU here."""
    cpus = jax.devices("cpu")
    card = types.SimpleNamespace(platform="gpu", device_kind="card")
    monkeypatch.setattr(_target, "_of_device", _target._of_device.__wrapped__)
    monkeypatch.setattr(jax, "local_devices", lambda *args: [card])
    mesh = jax.sharding.Mesh(np.array(cpus), "x")
    whole = jax.NamedSharding(mesh, jax.P())
    unrolls = lambda *args, **k: is_unrolled(jf.jit(returns, **k).lower(*args).as_text())
    assert unrolls(XS)
    assert not unrolls(jax.device_put(XS, cpus[1]))
    assert not unrolls(jax.ShapeDtypeStruct(XS.shape, XS.dtype, sharding=whole))
    assert not unrolls(XS, out_shardings=whole)
    with jax.set_mesh(mesh):
        assert not unrolls(XS)


def test_a_card_is_described_by_what_it_reports():
    def read(**attributes):
        return _target._of_device.__wrapped__(types.SimpleNamespace(platform="gpu", **attributes))

    h100, half = (read(compute_capability="9.0", core_count=count) for count in (132, 66))
    assert (h100, half.processors) == (_target.named("sm_90"), 66)
    assert (half.flops, half.bandwidth) == (h100.flops / 2, h100.bandwidth)
    assert read(compute_capability="7.5", core_count=40).bandwidth < h100.bandwidth / 5
    assert read(compute_capability="13.0").architecture == "sm_130"
    assert read(compute_capability="gfx942") == _target.GPU


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("spec", ["bi,io->bo", "bi,oi->bo", "ib,io->ob", "ib,oi->ob"])
def test_a_plan_for_a_gpu_runs_on_a_cpu_in_half_precision(dtype, spec):
    axis = spec.index("i")

    def loss(w, xs):
        def cell(h, x):
            return (jnp.tanh(jnp.einsum(spec, jnp.concatenate([x, h], axis), w)),) * 2

        return lax.scan(cell, xs[0], xs)[1].astype(jnp.float32).sum()

    w = normal(16, 8, scale=0.2, dtype=dtype)
    args = w if "io" in spec else w.T, normal(24, 8, 8, dtype=dtype)
    actual, expected = jf.jit(jax.grad(loss), target="gpu")(*args), jax.grad(loss)(*args)
    assert_trees_match(actual, expected, atol=0.05 * float(abs(expected).max()))


def test_a_function_that_was_pickled_without_a_target_has_none():
    options = jf.jit(returns)._step.options
    del vars(options)["target"]
    assert pickle.loads(pickle.dumps(options)).target is None
