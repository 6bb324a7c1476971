"""Small linear algebra in basic operations agrees with LAPACK, fires, and declines near misses."""

import functools
import itertools

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._scan import small_matrices
from jaxopt_fuse._scan.linalg import expand_linalg
from tests.helpers import assert_trees_equal, assert_trees_match, count_ops

LIBRARY = {"cholesky", "custom_linear_solve", "lu", "lu_pivots_to_permutation", "triangular_solve"}
OPTIONS = ("left_side", "lower", "transpose_a", "unit_diagonal")

cholesky = functools.partial(lax.linalg.cholesky, symmetrize_input=False)
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="compares with LAPACK's choices")


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def definite(*shape, dtype=np.float32):
    root = normal(*shape, shape[-1], dtype=dtype)
    return root @ root.mT + np.eye(shape[-1], dtype=dtype)


def ops(graph):
    return {node.op for node in ir.walk(graph)}


def expanded(fun, *args, without=LIBRARY):
    """`fun` after the expansion, which must have removed every operation in `without`."""
    jaxpr, shapes = jax.make_jaxpr(fun, return_shape=True)(*args)
    original = ir.read(jaxpr)
    graph = expand_linalg(original, 8)
    ir.verify(graph)
    assert graph is not original
    assert not ops(graph) & without
    return lambda *args: jax.tree.unflatten(jax.tree.structure(shapes), ir.emit(graph, *args))


def check(fun, *args, without=LIBRARY, tolerance=1e-4):
    actual = jax.jit(expanded(fun, *args, without=without))(*args)
    assert_trees_match(actual, jax.jit(fun)(*args), rtol=tolerance, atol=tolerance)


def spoiled(matrix):
    """Copies of `matrix` with each element in turn made zero, NaN, Inf and -Inf."""
    places = np.eye(matrix.size, dtype=bool).reshape(-1, *matrix.shape)
    return np.concatenate([np.where(places, x, matrix) for x in (0, np.nan, np.inf, -np.inf)])


@pytest.mark.parametrize("shape", [(1, 1), (2, 3, 4, 4), (5, 4, 2), (5, 2, 4), (5, 3, 1)], ids=str)
def test_lu(shape, strict):
    check(lax.linalg.lu, normal(*shape))


@on_cpu
def test_ties_and_zero_pivots_go_as_in_lapack():
    # Every 3 x 3 matrix of -1, 0 and 1. Most have ties, many are singular, and all are exact.
    every = np.array(list(itertools.product([-1, 0, 1], repeat=9)), np.float32).reshape(-1, 3, 3)
    check(lax.linalg.lu, every, tolerance=0)
    check(cholesky, every, tolerance=0)


@pytest.mark.parametrize(
    "build", [lambda a, b: a, lambda a, b: 0.1 * a + 0.3 * b + 0.1 * a * b], ids=["given", "fused"]
)
def test_the_factors_fit_the_permutation_where_rounding_breaks_a_tie(build):
    a, b = np.random.default_rng(0).integers(-4, 5, (2, 40_000, 4, 4)).astype(np.float32)
    fun = expanded(lambda a, b: lax.linalg.lu(build(a, b)), a, b)
    factors, _, order = map(np.asarray, jax.jit(fun)(a, b))
    product = (np.tril(factors, -1) + np.eye(4)) @ np.triu(factors)
    np.testing.assert_allclose(
        product, np.take_along_axis(build(a, b), order[..., None], 1), atol=1e-4
    )


def test_what_computes_a_matrix_is_not_repeated_in_the_kernels_that_choose_its_pivots():
    graph = ir.trace(small_matrices.lu, normal(4, 4))
    assert [user.op for user in graph.users(graph.inputs[0])] == ["optimization_barrier"]


@on_cpu
def test_a_row_cancels_its_multiple_exactly():
    a = np.array([[1, 2], [3, 6]], np.float32)
    check(lax.linalg.lu, np.stack([a, a[::-1], a.T, 7 * a]), tolerance=0)


SPOILABLE = {
    "lu": lambda a: lax.linalg.lu(a)[0],
    "cholesky": cholesky,
    "inv": jnp.linalg.inv,
    "slogdet": lambda a: jnp.linalg.slogdet(a)[1],
    "solve_triangular": lambda a: jsl.solve_triangular(a, a.mT),
}


@on_cpu
@pytest.mark.parametrize("name", SPOILABLE)
def test_zeros_nans_and_infinities(name):
    fun, a = SPOILABLE[name], spoiled(definite(3))
    actual, expected = (np.asarray(jax.jit(f)(a)) for f in (expanded(fun, a), fun))
    is_reference_lapack = np.isnan(cholesky(np.diag(np.float32([1, np.nan])))[0, 0])
    compared = np.isfinite(actual) | is_reference_lapack
    np.testing.assert_allclose(actual[compared], expected[compared], rtol=1e-4, atol=1e-4)
    is_finite = lambda x: np.isfinite(x).reshape(len(a), -1).all(1)
    ordinary = is_finite(a) & is_finite(expected)
    assert ordinary.any() and is_finite(actual)[ordinary].all()


def test_only_a_matrix_that_is_not_definite_becomes_nan(strict):
    matrices = np.stack([definite(3), np.diag([1, 1, -1]), np.ones((3, 3))], dtype=np.float32)
    check(cholesky, matrices)
    factors = jax.jit(expanded(cholesky, matrices))(matrices)
    assert np.isnan(factors[:, 0, 0]).tolist() == [False, True, True]


def test_pivots_to_permutation():
    pivots = np.array(list(itertools.product(range(4), repeat=3)), np.int32)
    check(lambda x: lax.linalg.lu_pivots_to_permutation(x, 4), pivots)


@pytest.mark.parametrize("lower", [False, True])
def test_every_triangular_solve_reads_its_triangle_only(lower, strict):
    def solves(a, b):
        results = []
        for left, transpose, unit in itertools.product([False, True], repeat=3):
            options = dict(zip(OPTIONS, (left, lower, transpose, unit), strict=True))
            read = np.tri(3, k=-unit, dtype=bool)[None]
            poisoned = jnp.where(read if lower else read.mT, a, np.nan)
            results.append(lax.linalg.triangular_solve(poisoned, b if left else b.mT, **options))
        return results

    check(solves, definite(2, 3), normal(2, 3, 10))


SOLVERS = {
    "solve": jnp.linalg.solve,
    "inv": lambda a, b: jnp.linalg.inv(a) @ b,
    "slogdet": lambda a, b: jnp.linalg.slogdet(a)[1] * b,
    "cho_solve": lambda a, b: jsl.cho_solve(jsl.cho_factor(a), b),
    "lu_solve": lambda a, b: jsl.lu_solve(jsl.lu_factor(a), b, trans=1),
    "logpdf": lambda a, b: jax.scipy.stats.multivariate_normal.logpdf(b, 0 * b, a),
}


def with_gradient(solver):
    return jax.value_and_grad(lambda a, b: jnp.sum(jnp.sin(solver(a, b))), (0, 1))


@pytest.mark.parametrize("name", SOLVERS)
def test_a_solver_and_its_gradient_under_vmap(name):
    a = definite(4, 3) if name in ("cho_solve", "logpdf") else normal(4, 3, 3, seed=2)
    check(jax.vmap(with_gradient(SOLVERS[name])), a, normal(4, 3), tolerance=1e-3)


def test_det_and_its_gradient():
    check(jax.value_and_grad(jnp.linalg.det), normal(4, 4))


@pytest.mark.parametrize("in_axes", [(0, None), (None, 1)], ids=["matrices", "right sides"])
def test_a_solve_keeps_no_gather_or_sort(in_axes):
    a = normal(5, 3, 3) if in_axes[0] == 0 else normal(3, 3)
    b = normal(3, 2, seed=1) if in_axes[1] is None else normal(3, 5, 2, seed=1)
    fun = jax.vmap(with_gradient(jnp.linalg.solve), in_axes)
    check(fun, a, b, without=LIBRARY | {"gather", "scatter", "sort", "while"}, tolerance=1e-3)


def test_a_gather_or_sort_beside_a_solve_need_not_be_a_permutation():
    def fun(a, index):
        x = jsl.solve_triangular(a, a.T)
        filled = x.at[index].get(mode="fill")
        return x[index], x[:, index], filled, lax.sort_key_val(index, jnp.arange(4))

    args = definite(4), np.array([7, -1, 2, -1], np.int32)
    check(fun, *args, without=LIBRARY | {"sort"})
    assert count_ops(expand_linalg(ir.trace(fun, *args), 8), "gather") == 1


@pytest.mark.parametrize("name", ["solve", "cho_solve", "slogdet"])
def test_the_result_has_the_original_derivative(name):
    a, b = definite(4), normal(4)
    after = with_gradient(expanded(SOLVERS[name], a, b))
    assert_trees_match(jax.jit(after)(a, b), jax.jit(with_gradient(SOLVERS[name]))(a, b))


def test_a_custom_derivative_is_entered_and_kept():
    fun = jax.custom_vjp(lambda a: cholesky(a))
    fun.defvjp(lambda a: (fun(a), None), lambda _, cotangent: (7 * cotangent,))
    a = definite(2)
    after = expanded(fun, a)
    assert_trees_equal(jax.grad(lambda a: after(a).sum())(a), jnp.full((2, 2), 7, np.float32))


def test_the_bodies_of_a_scan_and_its_gradient():
    def loss(a, xs):
        return lax.scan(lambda h, x: (jnp.linalg.solve(a + jnp.diag(h**2), x), h), xs[0], xs)[1]

    check(with_gradient(loss), definite(2), normal(5, 2), without=LIBRARY | {"gather", "sort"})


def test_float64(x64):
    both = lambda a, b: (jnp.linalg.solve(a, b), lax.linalg.lu(a), cholesky(a))
    check(both, definite(2, 3, dtype=np.float64), normal(3, dtype=np.float64), tolerance=1e-12)


@pytest.mark.parametrize("name", ["solve", "cholesky"])
def test_it_is_as_accurate_as_lapack_on_ill_conditioned_matrices(name):
    rotations = np.linalg.qr(normal(500, 5, 5, dtype=np.float64)).Q
    a = (rotations * np.logspace(0, -4, 5) @ rotations.mT).astype(np.float32)
    a = (a + a.mT) / 2
    args = (a, normal(500, 5, 2, seed=1)) if name == "solve" else (a,)
    fun = getattr(jnp.linalg, name)
    exact = getattr(np.linalg, name)(*(x.astype(np.float64) for x in args))
    ours, theirs = (np.asarray(jax.jit(f)(*args)) - exact for f in (expanded(fun, *args), fun))
    assert np.linalg.norm(ours) <= 2 * np.linalg.norm(theirs)


def is_left_alone(fun, *args):
    graph = ir.trace(fun, *args)
    return expand_linalg(graph, 4) is graph


@pytest.mark.parametrize("fun", [lax.linalg.lu, cholesky, jnp.linalg.inv, jnp.linalg.slogdet])
def test_large_and_complex_matrices_are_left_alone(fun):
    assert not is_left_alone(fun, definite(4))
    assert is_left_alone(fun, definite(5))
    assert is_left_alone(fun, definite(4).astype(np.complex64))


def test_other_near_misses_are_left_alone():
    a = definite(3)
    assert is_left_alone(lax.linalg.triangular_solve, *[a.astype(jnp.bfloat16)] * 2)
    assert is_left_alone(lax.linalg.lu, normal(0, 0))
    assert is_left_alone(lax.linalg.lu, normal(2, 5))
    assert is_left_alone(lambda a: jax.scipy.sparse.linalg.cg(a, a[0]), a)
    assert is_left_alone(lambda a, index: (a[index], jnp.argsort(index)), a, jnp.arange(3))


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_partitioned_matrices_are_left_alone_but_shards_are_not(kind):
    mesh = jax.make_mesh((2,), ("rows",), axis_types=(kind,))
    a = jax.device_put(definite(4, 2), NamedSharding(mesh, P("rows")))
    with jax.set_mesh(mesh):
        assert is_left_alone(lax.linalg.lu, a)
        check(jax.shard_map(cholesky, in_specs=P("rows"), out_specs=P("rows")), a)
