"""A budget in bytes is met or refused, and is not refused if "sqrt" would meet it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxopt_fuse as jf
from jaxopt_fuse._ir import emit
from jaxopt_fuse._sequence import cudnn
from tests.helpers import run_passes, temp_bytes
from tests.sequence.scan_cells import assert_close, least_in, normal, tanh_cell, total
from tests.trees import updater

ARGS = normal(0, 32, 32, scale=0.2), normal(1, 64, 1, 32)


def last(w, xs, h=None):
    return lax.scan(tanh_cell(w), jnp.zeros((16, 32)) if h is None else h, xs)[0]


@jax.custom_vjp
def custom(w, xs):
    return last(w, xs)


custom.defvjp(lambda *args: (last(*args), args), lambda args, g: jax.vjp(last, *args)[1](g))


def nested(w, xs):
    return jax.checkpoint(lambda w: jax.checkpoint(last)(w, xs, last(w, xs)))(w)


def in_a_row(w, xs):
    return last(w, 3 * xs, last(w, 2 * xs, last(w, xs)))


def branches(w, xs):
    return lax.cond(w[0, 0] > 0, last, lambda w, xs: last(w, -xs), w, xs)


def gradient(model):
    return jax.grad(lambda *args: total(model(*args)))


@pytest.mark.parametrize("model", [jax.checkpoint(last), nested, custom, in_a_row])
def test_what_sqrt_takes_is_met(model):
    fun = gradient(model)
    budget = temp_bytes(jf.jit(fun, memory_budget="sqrt"), *ARGS)
    assert budget < temp_bytes(jax.jit(fun), *ARGS) / 2
    compiled = jf.jit(fun, memory_budget=budget).lower(*ARGS).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= budget
    assert_close(compiled(*ARGS), jax.jit(fun)(*ARGS))


@pytest.mark.usefixtures("on_cpu")
def test_a_budget_that_sqrt_meets_recomputes_no_more_than_sqrt():
    fun, args = gradient(in_a_row), (ARGS[0], normal(1, 1000, 1, 32))
    sqrt = jf.jit(fun, memory_budget="sqrt")
    bounded = jf.jit(fun, memory_budget=temp_bytes(sqrt, *args))
    assert len({str(x.trace(*args).jaxpr).count("scan[") for x in (sqrt, bounded)}) == 1


@pytest.mark.parametrize(
    ("model", "hint"), [(jax.checkpoint(last), "Raise it"), (branches, "use jaxopt_fuse.scan")]
)
def test_too_little_is_refused_with_a_budget_that_is_met(model, hint):
    fun = gradient(model)
    with pytest.raises(ValueError, match=hint) as error:
        jf.jit(fun, memory_budget=10_000).lower(*ARGS)
    least = least_in(error)
    assert temp_bytes(jax.jit(jf.rewrite(fun, memory_budget=least)), *ARGS) <= least


def test_a_function_that_closes_over_tracers_is_measured():
    budget = temp_bytes(jf.jit(gradient(in_a_row), memory_budget="sqrt"), *ARGS)

    def outer(w, xs):
        return jf.rewrite(gradient(lambda w: in_a_row(w, xs)), memory_budget=budget)(w)

    assert temp_bytes(jax.jit(outer), *ARGS) <= budget


def test_explicit_shardings_are_measured_for_one_device():
    mesh = Mesh(np.array(jax.devices("cpu")[:4]), ("data",), axis_types=(AxisType.Explicit,))
    shardings = [NamedSharding(mesh, spec) for spec in (P(), P(None, "data"), P("data"))]
    with jax.set_mesh(mesh):
        args = jax.device_put([ARGS[0], normal(1, 64, 64, 32), normal(2, 64, 32)], shardings)
        budget = temp_bytes(jf.jit(gradient(last), memory_budget="sqrt"), *args)
        assert temp_bytes(jf.jit(gradient(last), memory_budget=budget), *args) <= budget


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("by_scan", [True, False])
def test_under_shard_map_one_shard_is_measured(check_vma, by_scan):
    mesh = Mesh(np.array(jax.devices("cpu")[:2]), ("data",))

    def sharded(budget):
        if by_scan:
            scan = lambda w, xs, h: jf.scan(tanh_cell(w), h, xs, memory_budget=budget)[0]
            fun = gradient(scan)
        else:
            fun = jf.rewrite(gradient(last), memory_budget=budget)
        specs = {"in_specs": (P(), P(None, "data"), P("data")), "out_specs": P()}
        return jax.jit(jax.shard_map(fun, mesh=mesh, **specs, check_vma=check_vma))

    args = ARGS[0], normal(1, 36, 64, 32), normal(2, 64, 32)
    budget = temp_bytes(sharded("sqrt"), *args)
    assert temp_bytes(sharded(budget), *args) <= budget


@pytest.mark.usefixtures("on_cpu")
def test_donation_is_measured_where_the_caller_tells_of_it():
    def step(w, xs):
        return w - gradient(last)(w, xs)

    args = normal(0, 32, 32), ARGS[1]
    with pytest.raises(ValueError, match="least") as error:
        run_passes(step, *args, passes=(), memory_budget=1, donated=(0,))
    least = least_in(error)
    _, graph, _ = run_passes(step, *args, passes=(), memory_budget=least, donated=(0,))
    assert temp_bytes(jax.jit(lambda *args: emit(graph, *args), donate_argnums=0), *args) == least


def test_memory_outside_the_loops_is_reported_and_not_refused():
    def model(w, xs):
        wide = jnp.sort(last(w, xs).reshape(-1, 1) * jnp.arange(1000.0))
        return wide @ wide[0]

    with pytest.warns(RuntimeWarning, match="with the rest of its work it takes"):
        jf.jit(gradient(model), memory_budget=500_000).lower(*ARGS)


def test_estimates_decide_where_the_function_cannot_be_compiled_alone():
    def mean_gradient(budget):
        fun = jf.rewrite(lambda *a: lax.pmean(gradient(last)(*a), "i"), memory_budget=budget)
        return jax.jit(jax.vmap(fun, (None, 0), axis_name="i"))(ARGS[0], ARGS[1][None])

    with pytest.raises(ValueError, match="least") as error:
        mean_gradient(1)
    assert_close(mean_gradient(least_in(error)), mean_gradient(None))


def through_attention(attend, steps=16):
    """The gradient of a loop whose step attends, and its arguments."""

    def loss(h, xs):
        def step(h, x):
            return jnp.tanh(attend(h + x, h, h)), None

        return lax.scan(step, h, xs)[0].astype(jnp.float32).sum()

    return jax.grad(loss), normal(0, 2, 64, 2, 64).astype("f2"), np.ones(steps, "f2")


def ragged(query, key, value):
    return jf.sequence_attention(query, key, value, np.array([64, 20]))


def test_a_step_with_a_substituted_kernel_is_cut(monkeypatch):
    monkeypatch.setattr(cudnn, "applies", lambda *args: True)
    monkeypatch.setattr(cudnn, "attention", lambda qkv, lengths, is_causal: qkv[0] * qkv[1])
    monkeypatch.setattr(cudnn, "PLATFORM", "cpu")
    attend = lambda *qkv: ragged(*(x[..., :56] for x in qkv))[..., np.arange(64) % 56]
    fun, *args = through_attention(attend)
    rewritten, _, (decision,) = run_passes(fun, *args, passes=(), memory_budget="sqrt")
    assert decision.applied
    assert_close(jax.jit(rewritten)(*args), jax.jit(fun)(*args), 1e-2)


@pytest.mark.parametrize("dropout_rate", [0.0, 0.1])
def test_a_vendor_kernel_is_run_again_unless_it_draws_its_own_dropout(dropout_rate):
    kernel = Primitive("dot_product_attention_fwd_wrapper")
    kernel.def_abstract_eval(lambda x, dropout_rate: x)

    def attend(query, key, value):
        return query * kernel.bind(lax.stop_gradient(key), dropout_rate=dropout_rate)

    *_, (decision,) = run_passes(*through_attention(attend, 64), passes=(), memory_budget="sqrt")
    assert decision.applied == (not dropout_rate)


def fused(query, key, value):
    return jax.nn.dot_product_attention(query, key, value, implementation="cudnn")


@pytest.mark.skipif(
    jax.default_backend() != "gpu" or not cudnn.available(), reason="needs an NVIDIA GPU"
)
@pytest.mark.parametrize("attend", [fused, ragged])
def test_a_budget_around_cudnn_attention(attend):
    fun, *args = through_attention(attend, 144)
    budget = temp_bytes(jf.jit(fun, memory_budget="sqrt"), *args)
    assert budget < temp_bytes(jax.jit(fun), *args) / 2
    compiled = jf.jit(fun, memory_budget=budget).lower(*args).compile()
    assert "cudnn$fmha" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes <= budget
    assert_close(compiled(*args), jax.jit(fun)(*args), 2e-2)
    with pytest.raises(ValueError, match="least") as error:
        jf.jit(fun, memory_budget=1000).lower(*args)
    assert temp_bytes(jf.jit(fun, memory_budget=least_in(error)), *args) <= least_in(error)


@pytest.mark.parametrize("options", [{}, {"donate_argnums": 0}], ids=["by itself", "by hand"])
@pytest.mark.usefixtures("on_cpu")
def test_a_step_is_measured_as_it_donates(options):
    tx = optax.adam(0.1)

    def step(state, xs):
        return updater(tx)(state, gradient(last)(state[0], xs))

    state = ARGS[0], tx.init(ARGS[0])
    with pytest.raises(ValueError, match="Raise it") as error:
        jf.jit(step, memory_budget=1000, **options).lower(state, ARGS[1])
    least = least_in(error)
    assert temp_bytes(jf.jit(step, memory_budget=least, **options), state, ARGS[1]) == least
