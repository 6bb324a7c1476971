"""Each kind of operation in a step, on one thread and on several."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from tests.kernels.checks import as_kernels, check
from tests.passes.loops.checks import normal, with_gradients

EDGES = np.array([0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.5, 3e9, -3e9, np.inf, -np.inf, np.nan])


def each_step(operation):
    """`operation` on every row of every step, in a loop that has a carry."""

    def loop(*xs):
        return lax.scan(lambda n, x: (n + 1, operation(*x)), jnp.int32(0), xs)

    return jax.vmap(loop)


def all_pairs(values):
    return (np.broadcast_to(x, (2, *x.shape)) for x in np.meshgrid(values, values))


def rearranging(x):
    return [
        x.T.reshape(2, 6)[:, ::2],
        x[::-1, 1:],
        jnp.concatenate([x, 2 * x[:1]]),
        jnp.stack([x[0], x[2]], 1),
        lax.pad(x, 7.0, [(1, -1, 0), (-1, 2, 2)]),
        jnp.roll(x, 1, 1),
        jnp.tile(x, (2, 1)),
        *jnp.split(x, [1], 1),
        lax.reshape(x, (2, 6), dimensions=(1, 0)),
        jnp.tril(x) + jnp.arange(4),
    ]


def reducing(x):
    signs = x > 0
    return [
        *(f(x, axis) for f in (jnp.sum, jnp.prod, jnp.max, jnp.min) for axis in (0, 1, None)),
        *(f(jnp.round(x), 1) for f in (jnp.argmax, jnp.argmin)),
        *(f(x, 1, reverse) for f in (lax.cumsum, lax.cumprod, lax.cummax) for reverse in (0, 1)),
        signs.any(0),
        signs.all(1),
        signs.sum(),
        x @ x.T,
        jnp.einsum("ij,ij->i", x, x),
    ]


def branching(x):
    first = lax.cond(x[0, 0] > 0, jnp.sin, lambda x: jnp.log(-x), x[0, 0])
    second = lax.switch((3 * x[1, 1]).astype(int), [jnp.abs, jnp.negative, jnp.square], x)
    third = lax.fori_loop(0, 3, lambda i, total: 0.5 * total + x[i], x[0])
    return first, second, third, lax.scan(lambda a, b: (a * b, a), x[0], x, reverse=True)


def solving(x):
    x = jnp.nan_to_num(x)
    matrix = jnp.sum(x[:, None] * x, -1) + jnp.eye(3)
    factor = jnp.linalg.cholesky(matrix)
    return factor, jnp.linalg.solve(matrix[::-1], x), jax.scipy.linalg.cho_solve((factor, True), x)


@pytest.mark.parametrize("threads", [1, 8, 64])
@pytest.mark.parametrize("operation", [rearranging, reducing, branching, solving])
def test_operations_on_arrays(operation, threads):
    xs = normal(5, 3, 3, 4)
    xs[1, 1, 2, 1] = np.nan
    check(each_step(operation), xs, threads=threads, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("threads", [1, 8])
def test_indices_out_of_bounds_follow_jax(threads):
    def indexing(x, i):
        modes = "clip", "fill"
        return [
            lax.dynamic_slice(x, (i[0], i[1]), (2, 2)),
            lax.dynamic_update_slice(x, -x[:2, :1], (i[0], i[1])),
            *(x.at[i].get(mode=mode) for mode in modes),
            *(x.at[i[0], i[1]].set(9.0, mode=mode) for mode in modes),
            *(x.at[:, i].add(x[:, :3], mode=mode) for mode in modes),
            x.at[i].max(0.5),
            jnp.take_along_axis(x, i[:, None], 1),
        ]

    indices = np.random.default_rng(0).integers(-6, 7, (5, 4, 3), np.int32)
    check(each_step(indexing), normal(5, 4, 3, 4), indices, threads=threads)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_floats_at_their_edges(dtype):
    unary = "abs sign floor ceil round exp log log1p expm1 tanh sqrt isfinite isnan".split()  # noqa: SIM905
    binary = "add subtract multiply divide maximum minimum power arctan2 less equal".split()  # noqa: SIM905

    def operations(x, y):
        return [
            *(getattr(jnp, name)(x) for name in unary),
            *(getattr(jnp, name)(x, y) for name in binary),
            *(f(x) for f in (lax.logistic, lax.rsqrt, lax.erf, lax.round, jax.nn.softplus)),
            *(x.astype(kind) for kind in ("bool", "int8", "int32", "uint32", "float16")),
            x**-3,
            *(jnp.signbit(jnp.nan_to_num(f(x, y))) for f in (jnp.maximum, jnp.minimum)),
        ]

    with jax.enable_x64(dtype == "float64"), np.errstate(over="ignore"):
        rounding = 8 * float(jnp.finfo(dtype).eps)
        check(each_step(operations), *all_pairs(EDGES.astype(dtype)), rtol=rounding, atol=0)


def test_functions_that_jax_writes_as_polynomials():
    def functions(x):
        special = jax.scipy.special
        return [
            *(f(x) for f in (jnp.sinc, special.ndtr, special.log_ndtr)),
            special.kl_div(abs(x), 1 + x * x),
            *(jnp.polyval(terms, x) for terms in (x, x[:1], jnp.arange(3.0))),
            jnp.polyval(jnp.arange(3), (3 * x).astype(int)),
        ]

    check(each_step(functions), normal(5, 3, 4), rtol=1e-4, atol=1e-5)


SPECIAL = "acospi asinpi atanpi bessel_i0e bessel_i1e cospi digamma exp2m1 log2p1 sinpi tanpi"


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_special_functions(dtype):
    arities = {**dict.fromkeys(SPECIAL.split(), 1), "atan2pi": 2}
    arities |= {} if dtype == "bfloat16" else {"fma": 3}  # XLA has none for a CPU

    def functions(x, y):
        inputs = {"digamma": (jnp.where(x == 0, 1, x),)}  # the releases of JAX differ there
        return {
            name: getattr(lax, name)(*inputs.get(name, (x, y, x)[:count]))
            for name, count in arities.items()
            if hasattr(lax, name)
        }

    sizes = np.array([1e-20, 0.01, 0.3, 0.9, 1.7, 7.2, 20.4, 49.9, 50.3, 100.1, 12345.6])
    values = np.concatenate([EDGES, sizes, -sizes]).astype(dtype)
    with jax.enable_x64(dtype == "float64"):
        rounding = (2 if dtype == "bfloat16" else 64) * float(jnp.finfo(dtype).eps)
        check(each_step(functions), *all_pairs(values), rtol=rounding, atol=0)


def test_digamma_at_both_zeros():
    zeros = np.array([[0.0, -0.0]] * 2, np.float32)
    _, actual = jax.jit(as_kernels(each_step(lax.digamma), zeros).fun)(zeros)
    np.testing.assert_array_equal(actual, [[-np.inf, np.inf]] * 2)


def test_the_gradients_of_likelihoods():
    stats = jax.scipy.stats

    def likelihoods(x, shape):
        shape, count = 1 + shape**2, jnp.round(3 * abs(x))
        return [
            stats.t.logpdf(x, shape),
            stats.gamma.logpdf(1 + abs(x), shape),
            stats.nbinom.logpmf(count, shape, 0.3),
            stats.vonmises.logpdf(x, shape),
        ]

    def loop(xs, shapes):
        step = lambda h, x: (0.5 * h + 0.1 * sum(likelihoods(x[0], jnp.tanh(h) + x[1])), h)
        return lax.scan(step, xs[0], (xs, shapes))

    xs = normal(2, 5, 3, 2)
    check(with_gradients(loop), xs[0], xs[1], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("threads", [1, 8])
def test_empty_parts_of_an_array(threads):
    def operations(x):
        parts = jnp.split(x, [0, 2, 2], axis=1)
        return (
            jnp.cumprod(x, 1),
            lax.associative_scan(jnp.add, x),
            lax.concatenate(parts[::-1], 1),
            lax.pad(x[:0], x[0, 0], [(1, 1, 0), (0, 0, 1)]),
        )

    def loop(xs):
        step = lambda h, x: (jnp.tanh(sum(map(jnp.mean, operations(h + x))) * h), h)
        return lax.scan(step, xs[0], xs)

    check(each_step(operations), normal(5, 3, 3, 4), threads=threads)
    check(with_gradients(jax.vmap(loop), 0), normal(5, 3, 3, 4), threads=threads, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_what_a_checkpoint_saves(dtype):
    @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names("gate"))
    def step(h, x):
        return (checkpoint_name(jax.nn.sigmoid(h + x), "gate") * (h - x),) * 2

    loop = with_gradients(lambda xs: lax.scan(step, xs[0], xs), 0)
    xs = normal(5, 3, 4).astype(dtype)
    assert "reduce_precision" in str(jax.make_jaxpr(loop)(xs))
    check(loop, xs, atol=8 * float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integers_at_their_edges(dtype):
    names = "add sub mul div rem max min shift_left shift_right_logical shift_right_arithmetic lt"

    def operations(x, y):
        return [
            *(getattr(lax, name)(x, y) for name in names.split()),
            *(x // y, x % y, x ^ y, ~x, -x, abs(x), x**3, jnp.sign(x)),
            *(x.astype(kind) for kind in ("bool", "int16", "float32")),
        ]

    limits = np.iinfo(dtype)
    values = [0, 1, 3, limits.bits, limits.max, limits.min, -1 if limits.min else 7]
    with jax.enable_x64("64" in dtype):
        check(each_step(operations), *all_pairs(np.array(values, dtype)), rtol=0, atol=0)


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey], ids=["typed", "raw"])
def test_random_numbers_have_the_same_bits(make, threads):
    def step(key, number):
        key, first, second = jax.random.split(key, 3)
        draws = [jax.random.bits(first, (2, 3), kind) for kind in ("uint8", "uint16", "uint32")]
        second = jax.random.fold_in(second, number)
        return key, (draws, jax.random.uniform(second, (3,)), jax.random.randint(first, (), -3, 99))

    def walk(key):
        key, draws = lax.scan(step, key, jnp.arange(4))
        return jax.random.key_data(key), draws

    check(jax.vmap(walk), jax.random.split(make(7), 3), threads=threads, rtol=0, atol=0)


def test_what_only_matters_before_compiling():
    def operations(x, key):
        chosen = lax.platform_dependent(x, tpu=jnp.cos, default=jnp.sin)
        return chosen, jnp.diag(x), jax.random.bits(jax.random.clone(key))

    keys = jax.random.split(jax.random.key(0), (3, 5))
    check(with_gradients(each_step(operations), 0), normal(3, 5, 4, 4), keys)


def test_distributions():
    def draws(key):
        samplers = jax.random.normal, jax.random.gumbel, jax.random.exponential
        picked = jax.random.choice(key, 4, (3,), p=jnp.array([0.1, 0.2, 0.3, 0.4]))
        bounded = jax.random.truncated_normal(jax.random.key(picked[0] - 2), -1.0, 1.0)
        return (
            picked,
            bounded,
            [f(key, (3,)) for f in samplers],
            jax.random.categorical(key, jnp.arange(4.0)),
        )

    check(each_step(draws), jax.random.split(jax.random.key(0), (3, 5)), rtol=1e-4)
