"""Inside `shard_map`, gradients are summed a bucket at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax

import jaxopt_fuse as jf
from jaxopt_fuse import _ir as ir
from tests.helpers import assert_trees_match, count_ops, run_passes
from tests.sharding.meshes import assert_same_outcome, collectives, make_mesh, normal, place

TX = optax.adam(1e-2)


def count_sums(graph):
    return count_ops(graph, "psum") + count_ops(graph, "psum_invariant")


def local_step(state, x, *, checked):
    def loss_fn(params):
        h = x
        for layer in params:
            h = jnp.tanh(h @ layer["w"] + layer["b"])
        return lax.pmean(jnp.mean(h**2), "x") if checked else jnp.mean(h**2)

    params, opt_state = state
    grads = jax.grad(loss_fn)(params)  # JAX sums these itself when it checks what varies
    updates, opt_state = TX.update(grads if checked else lax.pmean(grads, "x"), opt_state)
    return optax.apply_updates(params, updates), opt_state


def setting(kind, checked):
    mesh = make_mesh(kind)
    params = [{"w": normal(i, 4, 4), "b": normal(i + 3, 4)} for i in range(3)]
    state = place(mesh, (params, TX.init(params)))
    specs = {"in_specs": (P(), P("x")), "out_specs": P()}
    spread = functools.partial(jax.shard_map, mesh=mesh, check_vma=checked, **specs)
    step = functools.partial(local_step, checked=checked)
    return spread, step, state, place(mesh, normal(9, 8, 4), "x")


@functools.cache
def baseline(kind, checked):
    spread, step, state, x = setting(kind, checked)
    compiled = jax.jit(spread(step)).lower(state, x).compile()
    assert count_sums(ir.trace(spread(step), state, x)) == 6
    return compiled(state, x), collectives(compiled)


@pytest.mark.parametrize(("kind", "checked"), [("Auto", True), ("Explicit", False)])
@pytest.mark.parametrize("where", ["around", "inside"])
@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
def test_one_sum_per_bucket(kind, checked, where, packed):
    spread, step, state, x = setting(kind, checked)
    state = jf.pack(state) if packed else state
    jitted = jf.jit(spread(step)) if where == "around" else jax.jit(spread(jf.rewrite(step)))
    traced = jitted.trace(state, x)
    graph, compiled = ir.read(traced.jaxpr), traced.lower().compile()
    assert count_sums(graph) == 1
    assert count_ops(graph, "sqrt") == (1 if packed else 6)
    expected, allowed = baseline(kind, checked)
    assert collectives(compiled) <= allowed
    assert_same_outcome(compiled(state, x), expected)


def rewritten(body, *arrays):
    """How many sums are left of `body`, after checking its values and gradient."""
    mapped = jax.shard_map(body, mesh=make_mesh(), in_specs=P("x"), out_specs=P())
    fast, graph, decisions = run_passes(mapped, *arrays, passes=("buckets",))

    def with_gradient(fun):
        total = lambda first: sum(jnp.sum(y**2) for y in fun(first, *arrays[1:]))
        return jax.jit(lambda: (fun(*arrays), jax.grad(total)(arrays[0])))()

    assert_trees_match(with_gradient(fast), with_gradient(mapped))
    return count_sums(graph), [decision.code for decision in decisions if decision.applied]


def test_sums_that_need_each_other_stay_apart():
    def body(a, b):
        first, second = lax.psum((a, b), "x")
        return lax.psum((a * first, b + second), "x")

    assert rewritten(body, normal(0, 8), normal(1, 4, 3)) == (2, ["merged-psums"] * 2)


def test_dtypes_and_other_collectives_stay_apart():
    def body(a, n):
        return lax.psum(a, "x"), lax.psum(n, "x"), lax.pmax(n, "x")

    assert rewritten(body, normal(0, 8), np.arange(4, dtype=np.int32)) == (2, [])


def test_large_arrays_are_not_copied():
    body = lambda a, b, c: lax.psum((a, b, c), "x")
    mapped = jax.shard_map(body, mesh=make_mesh(), in_specs=P("x"), out_specs=P())
    shapes = [jax.ShapeDtypeStruct((n,), np.float32) for n in (4, 8, 2**23)]
    _, graph, decisions = run_passes(mapped, *shapes, passes=("buckets",))
    assert count_sums(graph) == 2
    assert [decision.code for decision in decisions] == ["large-psum", "merged-psums"]
