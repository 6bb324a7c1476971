"""The facts about JAX that the package relies on. A release that breaks one fails here first."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core
from jax.sharding import AxisType

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir import primitives, versions

X = np.arange(12, dtype=np.float32).reshape(4, 3)
ROW = X[0]


def last_equation(fun, *args):
    return jax.make_jaxpr(fun)(*args).eqns[-1]


def last_node(fun, *args):
    return ir.trace(fun, *args).nodes[-1]


def mesh_of(axis_type):
    return jax.make_mesh((2,), ("i",), (axis_type,), devices=jax.devices("cpu")[:2])


def per_shard(fun):
    return jax.shard_map(fun, mesh=mesh_of(AxisType.Auto), in_specs=jax.P("i"), out_specs=jax.P())


def network(w, xs):
    return lax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), xs[0], xs)[0].sum()


# The operations that passes recognise: how a user writes one, its name, and the parameters read.
SPELLINGS = [
    (lambda x: lax.broadcast(x, (2,)), "broadcast_in_dim", "broadcast_dimensions"),
    (lambda x: jnp.concatenate([x, x]), "concatenate", "dimension"),
    (lambda x: x.astype(int), "convert_element_type", "new_dtype weak_type sharding"),
    (lambda x: x @ x.T, "dot_general", "dimension_numbers precision out_sharding"),
    (lambda x: lax.dynamic_slice(x, (1, 1), (1, 1)), "dynamic_slice", "slice_sizes"),
    (lambda x: lax.dynamic_update_slice(x, x[:1], (1, 0)), "dynamic_update_slice", ""),
    (lambda x: x[np.array([2, 0])], "gather", "dimension_numbers slice_sizes"),
    (lambda x: jnp.arange(3), "iota", "dimension"),
    (lambda x: jnp.pad(x, 1), "pad", "padding_config"),
    (jnp.sum, "reduce_sum", "axes"),
    (lambda x: jnp.isfinite(x).all(), "reduce_and", "axes"),
    (jnp.ravel, "reshape", "dimensions"),
    (jnp.flip, "rev", "dimensions"),
    (lambda x: x.at[1].set(0), "scatter", "dimension_numbers mode"),
    (lambda x: x.at[1].add(1), "scatter-add", "dimension_numbers mode"),
    (lambda x: x.at[1].multiply(2), "scatter-mul", "dimension_numbers mode"),
    (lambda x: jnp.where(x > 0, x, 0), "select_n", ""),
    (lambda x: lax.slice_in_dim(x, 1, 3), "slice", "start_indices limit_indices strides"),
    (lambda x: jnp.split(x, 2), "split", "sizes axis"),
    (lambda x: jnp.stack([x, x]), "stack", "axis"),
    (jnp.unstack, "unstack", "axis"),
    (jnp.transpose, "transpose", "permutation"),
    (jax.grad(lambda x: (x * x).sum()), "add_any", ""),
    (lambda x: jax.random.bits(jax.random.key(0)), "random_bits", ""),
    (jax.nn.relu, "custom_jvp_call", ""),
    (jax.checkpoint(jnp.sin), "remat2", "jaxpr differentiated prevent_cse"),
    (lambda x: lax.map(jnp.sin, x), "scan", "jaxpr length reverse unroll"),
    (lambda x: lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x), "cond", "branches"),
    (
        lambda x: lax.while_loop(jnp.any, jnp.floor, x),
        "while",
        "cond_jaxpr cond_nconsts body_jaxpr body_nconsts",
    ),
    (
        lambda x: lax.conv(x[None], x[None], (1,), "SAME"),
        "conv_general_dilated",
        "dimension_numbers feature_group_count batch_group_count",
    ),
    (
        lambda x: per_shard(lambda x: lax.psum(x, "i"))(x),
        "shard_map",
        "jaxpr mesh in_specs out_specs newly_manual_axes check_vma",
    ),
]


@pytest.mark.parametrize(("fun", "op", "params"), SPELLINGS, ids=[op for _, op, _ in SPELLINGS])
def test_names_of_operations_and_their_parameters(fun, op, params):
    node = last_node(fun, X)
    assert node.op == op
    assert set(params.split()) <= set(node.params)
    if op in primitives.PURE:
        assert not node.effects
        hash(tuple(node.params.items()))  # or twins would silently stay apart


def test_the_primitives_in_the_elementwise_table_exist():
    found = (item for module in (lax, core.primitives) for item in vars(module).values())
    names = {item.name for item in found if isinstance(item, core.Primitive)}
    unnamed = {"log2", "one_minus_square", "stop_gradient"}
    newer = "acospi asinpi atan2pi atanpi cospi exp2m1 fma fmuladd log2p1 polynomial sinpi tanpi"
    if jax.__version_info__ < (0, 12):
        unnamed.update(newer.split())
    assert primitives.ELEMENTWISE - names <= unnamed


def test_a_scans_operands_are_constants_then_carry_then_xs():
    def fun(a, b, c, xs):
        return lax.scan(lambda h, x: ((h[1] + a.sum() + x.sum(), h[0] * 2), None), (b, c), xs)

    graph = ir.trace(fun, ROW, 1.0, 2.0, X)
    scan = ir.Scan.of(graph.nodes[-1])
    assert versions.scan_counts(scan.node.params) == (1, 2)
    shapes = [value.shape for value in scan.node.inputs]
    assert shapes == [ROW.shape, (), (), X.shape]


def test_a_fori_loop_with_known_bounds_is_a_scan():
    assert last_node(lambda x: lax.fori_loop(0, 3, lambda _, x: -x, x), X).op == "scan"


def test_a_jaxprs_constants_pair_with_its_variables():
    closed = jax.make_jaxpr(lambda x: x + ROW)(ROW)
    jaxpr, constants = versions.open_jaxpr(closed)
    assert versions.is_jaxpr(closed) and versions.is_jaxpr(jaxpr)
    assert (len(jaxpr.invars), len(jaxpr.constvars), len(constants)) == (1, 1, 1)


def test_a_nested_jit_is_plain_unless_it_has_shardings():
    sharding = jax.NamedSharding(mesh_of(AxisType.Auto), jax.P("i"))
    assert versions.is_plain_jit(last_equation(jax.jit(jnp.sin), X).params)
    for option in "in_shardings", "out_shardings":
        sharded = jax.jit(jnp.sin, **{option: sharding})
        assert not versions.is_plain_jit(last_equation(sharded, X).params)


def test_callbacks_have_effects_and_naming_an_axis_has_none():
    assert versions.has_effects(last_equation(lambda x: jax.debug.print("{}", x), X))
    graph = ir.trace(per_shard(lambda x: lax.psum(x + lax.axis_index("i"), "i")), X)
    assert not any(node.effects for node in ir.walk(graph))


def test_a_backward_scan_is_marked_as_transposed_and_runs_the_other_way():
    nodes = ir.trace(jax.grad(network), X[:3], X).nodes
    scans = [node for node in nodes if node.op == "scan"]
    marks = [(versions.is_transposed(n.origin.source), n.params["reverse"]) for n in scans]
    assert marks == [(False, False), (True, True)]


def test_a_scope_that_is_called_transpose_is_no_backward_pass():
    node = last_node(jax.named_scope("transpose")(lax.sin), X)
    assert not versions.is_transposed(node.origin.source)


def test_a_weight_gradient_is_added_up_in_the_backward_scans_carry():
    *_, node = (n for n in ir.trace(jax.grad(network), X[:3], X).nodes if n.op == "scan")
    scan = ir.Scan.of(node)
    carry, _ = scan.split_outputs(scan.body.outputs)
    assert [value.op for value in carry if value.shape == (3, 3)] == ["add_any"]


def test_only_a_differentiated_checkpoint_has_a_barrier():
    forward = lambda x: jax.checkpoint(jnp.sin)(x).sum()
    for fun, differentiated in (forward, False), (jax.grad(forward), True):
        (node,) = (node for node in ir.trace(fun, X).nodes if node.op == "remat2")
        assert node.params["differentiated"] == differentiated
        assert ("optimization_barrier" in jax.jit(fun).lower(X).as_text()) == differentiated


def test_branches_by_platform_are_marked():
    by_platform = last_node(lambda x: lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos), X)
    ordinary = last_node(lambda x: lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x), X)
    assert by_platform.params["branches_platforms"] is not None
    assert ordinary.params.get("branches_platforms") is None


def test_a_batched_while_shows_in_the_shape_of_its_predicate():
    node = last_node(jax.vmap(lambda x: lax.while_loop(jnp.any, jnp.floor, x)), X)
    assert ir.body(node.params["cond_jaxpr"]).outputs[0].shape == (4,)


def test_threefry_gives_the_same_bits_under_vmap():
    keys = jax.random.split(jax.random.key(0), 3)
    assert str(keys.dtype) == "key<fry>"
    np.testing.assert_array_equal(jax.vmap(jax.random.bits)(keys), lax.map(jax.random.bits, keys))


def test_binding_a_conversion_sets_the_weak_type():
    options = {"new_dtype": X.dtype, "weak_type": True, "sharding": None}
    (weak,) = ir.trace(lambda x: lax.convert_element_type_p.bind(x, **options), X).outputs
    assert weak.aval.weak_type


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_only_an_explicit_mesh_shows_its_partitioning_in_types(axis_type):
    array = jax.device_put(X, jax.NamedSharding(mesh_of(axis_type), jax.P("i")))
    (value,) = ir.trace(lambda x: x, array).inputs
    assert ir.is_partitioned(value) == (axis_type == AxisType.Explicit)
    assert ir.may_be_partitioned(value.aval) == (axis_type == AxisType.Auto)
    assert not ir.may_be_partitioned(jax.typeof(X))


def test_types_inside_shard_map_say_which_axes_they_vary_over():
    body = ir.body(last_node(per_shard(lambda x: lax.psum(x * 2, "i")), X).params["jaxpr"])
    assert body.inputs[0].aval.manual_axis_type.varying == {"i"}
    assert body.outputs[0].aval.manual_axis_type.varying == set()
    assert body.outputs[0].op in ("psum", "psum_invariant")


def test_a_donated_array_is_deleted_and_the_error_says_so():
    double, array = jax.jit(lambda x: 2 * x, donate_argnums=0), jnp.array(X) + 1
    double(array)
    assert array.is_deleted()
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        double(array)


def test_donating_one_buffer_twice_fails_before_anything_is_deleted():
    both, array = jax.jit(lambda x, y: (x + y, x - y), donate_argnums=(0, 1)), jnp.array(X) + 1
    both(array + 1, array + 2)
    with pytest.raises((RuntimeError, ValueError), match="donate"):
        both(array, array)
    assert not array.is_deleted()


def test_a_buffer_pointer_tells_an_alias_from_a_copy():
    array = jnp.array(X) + 1
    alias, copy = jax.device_put(array, array.sharding), array.copy()
    assert copy.unsafe_buffer_pointer() != array.unsafe_buffer_pointer()
    assert alias.unsafe_buffer_pointer() == array.unsafe_buffer_pointer()


def test_a_trace_that_raises_reaches_the_caller_and_is_not_cached():
    attempts = []

    @jax.jit
    def fun(x):
        attempts.append(x)
        if len(attempts) == 1:
            raise LookupError
        return x

    with pytest.raises(LookupError):
        fun(X)
    fun(X)
    fun(X)
    assert len(attempts) == 2
