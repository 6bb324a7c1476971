"""What is around a kernel: transformations, meshes, its source, and machines that cannot run it."""

import re
import sys
import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxopt_fuse as jf
from jaxopt_fuse._kernels import launch
from jaxopt_fuse._kernels.cuda import nvrtc
from jaxopt_fuse._target import named
from tests.helpers import assert_trees_match
from tests.kernels.checks import leaky
from tests.passes.loops.checks import normal

ARGS = normal(8, scale=0.3), normal(100, 4, 8)
on_a_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


def ours(fun=leaky):
    return jf.jit(lambda *args: fun(*args), target="sm_90")


def listings(fun, *args):
    return [x.listing for x in jf.explain(fun, *args).rewrites if x.code == "one-kernel"]


def test_two_runs_give_the_same_bits():
    fun = ours(jax.grad(lambda *args: jnp.sum(leaky(*args)[1] ** 2)))
    assert len(listings(fun, *ARGS)) == 2
    np.testing.assert_array_equal(fun(*ARGS), fun(*ARGS))


def test_an_export_holds_the_plain_loop():
    exported = jax.export.export(ours(), platforms=["cuda"])(*ARGS)
    assert "ptx" not in exported.mlir_module() and "stablehlo.while" in exported.mlir_module()
    if jax.default_backend() == "gpu":
        assert_trees_match(exported.call(*ARGS), leaky(*ARGS), atol=1e-5)


def test_the_plain_loop_may_hold_what_jax_expands_late():
    fun = lambda xs: lax.scan(lambda h, x: (h + jnp.searchsorted(x, h), h), xs[0], xs)
    assert listings(ours(fun), ARGS[1][:, 0])
    exported = jax.export.export(ours(fun), platforms=["cuda"])(ARGS[1][:, 0])
    assert "stablehlo.while" in exported.mlir_module()


@pytest.mark.parametrize("is_outside", [False, True])
def test_checkify_sees_a_nan_in_a_step(is_outside):
    fun = lambda xs: lax.scan(lambda h, x: (h + jnp.nan_to_num(jnp.log(x)), None), xs[0], xs)[0]
    checked = lambda fun: checkify.checkify(fun, checkify.float_checks)
    assert listings(ours(fun), ARGS[1])
    error, _ = (checked(ours(fun)) if is_outside else ours(checked(fun)))(ARGS[1])
    assert "log" in error.get()


def test_the_plain_loop_is_not_compiled_beside_the_kernel():
    assert "stablehlo.while" not in ours().lower(*ARGS).as_text()


def test_a_linear_loop_can_be_transposed():
    fun = lambda xs: lax.scan(lambda h, x: (0.5 * h + x,) * 2, jnp.zeros((4, 8)), xs)[1]
    assert listings(ours(fun), ARGS[1])
    assert_trees_match(*(jax.linear_transpose(f, ARGS[1])(ARGS[1]) for f in (ours(fun), fun)))


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_stays_sharded_with_no_collective(kind):
    mesh = jax.make_mesh((2,), ("rows",), (kind,), devices=jax.devices()[:2])
    sharding = NamedSharding(mesh, P(None, "rows"))
    args = ARGS[0], jax.device_put(ARGS[1], sharding)
    with jax.set_mesh(mesh):
        result = ours()(*args)
        assert jf.explain(ours(), *args).after.collectives == 0
    assert result[1].sharding.is_equivalent_to(sharding, 3)
    assert_trees_match(jax.device_get(result), leaky(*ARGS), atol=1e-5)


def test_no_name_of_the_users_reaches_the_source():
    def fun(w, xs):
        def step(h, x):
            with jax.named_scope("secret */ #error"):
                h = checkpoint_name(jax.jit(secret)(w * h + x), "secret")
            return h, h

        return lax.scan(step, xs[0], xs)

    def secret(x):
        return jnp.tanh(x)

    (listing,) = listings(ours(fun), *ARGS)
    assert "tanh(" in listing and "secret" not in listing


def test_a_second_trace_gives_the_same_program():
    """The persistent compilation cache depends on it."""
    assert listings(ours(), *ARGS) == listings(ours(), *ARGS) != []
    if jax.default_backend() == "gpu":
        first, second = (ours().lower(*ARGS).as_text() for _ in range(2))
        assert first == second and "xla.gpu.ptx" in first


def test_no_integer_maximum_with_zero_is_left_for_the_assembler_to_fuse():
    fun = lambda xs: lax.scan(lambda h, x: (jnp.clip(h + x, 0, 9),) * 2, xs[0], xs)
    (listing,) = listings(ours(fun), np.ones((100, 4), np.int32))
    ptx = nvrtc.compile_to_ptx(listing, "sm_90")
    assert b"min.s32" in ptx and not re.search(rb"max\.s32.*, 0;|relu", ptx)


@pytest.fixture
def fresh_process(monkeypatch):
    """Forgets whether kernels run here, and takes the machine for one with a GPU."""
    if jax.default_backend() != "gpu":
        monkeypatch.setattr(launch, "local_card", lambda: named("sm_90"))
    monkeypatch.setattr(launch, "_has_warned", threading.Event())
    forget = lambda: (launch._compiling.cache_clear(), launch._problem.cache_clear())
    forget()
    yield monkeypatch
    forget()


def assert_falls_back_after_one_warning(cause):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_trees_match(ours()(*ARGS), leaky(*ARGS), atol=1e-5)
    (warning,) = caught
    assert re.search(cause, str(warning.message)) and "[cuda12]" in str(warning.message)


def test_without_nvrtc_the_loop_is_unrolled(fresh_process):
    fresh_process.setitem(sys.modules, "cuda.bindings", None)
    assert_falls_back_after_one_warning("ModuleNotFoundError")
    assert {"unrolled", "no-compiler"} <= {x.code for x in jf.explain(ours(), *ARGS).rewrites}


def test_planning_needs_no_nvrtc(monkeypatch):
    monkeypatch.setattr(launch, "local_card", lambda: None)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert "loop_kernel" in str(ours().trace(*ARGS).jaxpr)


@on_a_gpu
def test_a_driver_that_is_too_old(fresh_process):
    def from_the_future(*args):
        return re.sub(rb"\.version \S+", b".version 99.0", nvrtc.compile_to_ptx(*args))

    fresh_process.setattr(launch, "compile_to_ptx", from_the_future)
    assert_falls_back_after_one_warning("JaxRuntimeError")


@on_a_gpu
def test_a_source_that_does_not_compile(fresh_process):
    assert launch.is_usable()
    fresh_process.setattr(launch, "compile_to_ptx", lambda x, y: nvrtc.compile_to_ptx(x + "?", y))
    assert_falls_back_after_one_warning("NVRTC_ERROR_COMPILATION")
