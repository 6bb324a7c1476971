import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import jaxopt_fuse as jf
from tests.helpers import kernels
from tests.sequence import checks
from tests.sequence.checks import assert_close, normal, poison

LENGTHS = np.array([3, 0, 5, 1], np.int32)
X = normal(4, 5, 2)
LABELS = np.random.default_rng(0).integers(0, 2, (4, 5), np.int32)

# What each op does to the valid steps of one row, and what it puts at the padded ones.
ON_ONE_ROW = {
    "mask": (lambda row: row, 0.0),
    "reverse": (lambda row: row[::-1], 0.0),
    "softmax": (lambda row: jax.nn.softmax(row, axis=0), 0.0),
    "log_softmax": (lambda row: jax.nn.log_softmax(row, axis=0), -np.inf),
    "last": (lambda row: row[-1], None),
    "sum": (lambda row: row.sum(0), None),
    "mean": (lambda row: row.mean(0), None),
    "max": (lambda row: row.max(0), None),
}


def op(name):
    return getattr(jf, f"sequence_{name}")


def row_by_row(name, x):
    fun, padding = ON_ONE_ROW[name]
    rows = [row[:length] for row, length in zip(x, LENGTHS, strict=True)]
    if padding is None:
        return jnp.stack([fun(row) if len(row) else jnp.zeros(x.shape[2:]) for row in rows])
    blank = jnp.full(x.shape[1:], padding)
    return jnp.stack([blank.at[: len(row)].set(fun(row)) if len(row) else blank for row in rows])


def with_derivatives(fun, x, tangent, cotangent):
    return *jax.jvp(fun, (x,), (tangent,)), jax.vjp(fun, x)[1](cotangent)


def every_op(x, lengths, labels, axis=1):
    results = {name: op(name)(x, lengths, axis=axis) for name in ON_ONE_ROW}
    return results | {"loss": jf.sequence_cross_entropy(x, labels, lengths, axis=axis)}


def every_op_and_gradient(x, lengths, labels):
    results, pull_back = jax.vjp(lambda x: every_op(x, lengths, labels), x)
    return results, pull_back(results)[0]


@pytest.fixture(scope="module")
def expected():
    return jax.jit(every_op_and_gradient)(X, LENGTHS, LABELS)


def test_mxnet_examples():
    x = np.arange(1, 19).reshape(3, 2, 3)
    masked = x.copy()
    masked[2, 0] = 1
    assert jf.sequence_mask(x, [2, 3], value=1).tolist() == masked.tolist()
    assert jf.sequence_reverse(x, [2, 3]).tolist() == [
        [[7, 8, 9], [16, 17, 18]],
        [[1, 2, 3], [10, 11, 12]],
        [[13, 14, 15], [4, 5, 6]],
    ]
    last = jf.sequence_last(np.arange(1, 28).reshape(3, 3, 3), [1, 2, 3])
    assert last.tolist() == [[1, 2, 3], [13, 14, 15], [25, 26, 27]]


@pytest.mark.parametrize("name", ON_ONE_ROW)
def test_values_and_derivatives_are_those_of_each_row_alone(strict, name):
    keeps_time = ON_ONE_ROW[name][1] is not None
    tangent = normal(*X.shape, seed=1)
    cotangent = normal(*X.shape, seed=2) if keeps_time else normal(4, 2, seed=2)
    dirty = poison(X, LENGTHS), poison(tangent, LENGTHS)
    dirty += (poison(cotangent, LENGTHS) if keeps_time else cotangent,)
    if name == "reverse":  # it hands padding through, which the next test checks
        fun = lambda x: jf.sequence_mask(op(name)(x, LENGTHS, axis=1), LENGTHS, axis=1)
    else:
        fun = lambda x: op(name)(x, LENGTHS, axis=1)

    def both(dirty, clean):
        return with_derivatives(fun, *dirty), with_derivatives(
            lambda x: row_by_row(name, x), *clean
        )

    assert_close(*jax.jit(both)(dirty, (X, tangent, cotangent)))


def test_reverse_is_its_own_inverse_and_transpose():
    def round_trips(x):
        once, pull_back = jax.vjp(lambda x: jf.sequence_reverse(x, LENGTHS, axis=1), x)
        return jf.sequence_reverse(once, LENGTHS, axis=1), pull_back(once)[0]

    for result in jax.jit(round_trips)(poison(X, LENGTHS)):
        np.testing.assert_array_equal(result, poison(X, LENGTHS))


def test_time_major_and_higher_rank(expected):
    x = X.swapaxes(0, 1)[:, :, None, :]
    results = jax.jit(every_op, static_argnums=3)(x, LENGTHS, LABELS.T[..., None], 0)
    for name, result in results.items():
        result = np.asarray(result).squeeze()
        assert_close(result.swapaxes(0, 1) if result.ndim == 3 else result, expected[0][name])


def test_no_lengths_means_full_length():
    def both(x):
        return every_op(x, None, LABELS), every_op(x, [5] * 4, LABELS)

    assert_close(*jax.jit(both)(X))


def test_vmap_over_lengths(expected):
    mapped = jax.jit(jax.vmap(every_op_and_gradient, (None, 0, None)))
    results = jax.device_get(mapped(X, np.stack([0 * LENGTHS, LENGTHS]), LABELS))
    assert_close(jax.tree.map(lambda x: x[1], results), expected)
    assert results[0]["loss"][0] == 0
    assert not results[0]["softmax"][0].any()


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_batch_sharding_stays_local(expected, axis_type):
    sharding = checks.rows_sharding(axis_type)
    args = jax.device_put((X, LENGTHS, LABELS), sharding)
    with jax.set_mesh(sharding.mesh):
        compiled = jax.jit(every_op_and_gradient).lower(*args).compile()
        results = compiled(*args)
    assert_close(results, expected)
    assert results[1].sharding.is_equivalent_to(sharding, 3)
    assert not checks.moves_data_between_devices(compiled)


def test_shard_map(expected):
    sharding = checks.rows_sharding()

    def local(x, lengths):
        results, pull_back = jax.vjp(lambda x: jf.sequence_reverse(x, lengths, axis=1), x)
        return pull_back(results)[0], jf.sequence_last(x, lengths, axis=1)

    specs = {"in_specs": sharding.spec, "out_specs": sharding.spec}
    mapped = jax.jit(jax.shard_map(local, mesh=sharding.mesh, **specs))
    assert_close(mapped(*jax.device_put((X, LENGTHS), sharding)), (X, expected[0]["last"]))


def test_no_loop_scatter_or_callback_in_either_direction():
    text = jax.jit(every_op_and_gradient).lower(X, LENGTHS, LABELS).as_text()
    assert not re.search(r"stablehlo\.(while|scatter|custom_call)", text)


def test_no_mask_is_kept_for_the_backward_pass():
    saved = checks.saved_for_backward(lambda x: every_op(x, LENGTHS, LABELS), X)
    assert not [aval for aval in saved if aval.dtype == bool and aval.size >= X.size]
    saved = checks.saved_for_backward(lambda x: jf.sequence_mask(x, LENGTHS, axis=1), X)
    assert max(aval.size for aval in saved) == len(LENGTHS)


def test_softmax_keeps_only_its_result_for_the_backward_pass():
    softmax = lambda x: jf.sequence_softmax(x, LENGTHS, axis=1)
    saved = checks.saved_for_backward(softmax, X.astype(np.float16))
    assert [aval.dtype for aval in saved if aval.size >= X.size] == [np.float16]


def test_second_derivatives():
    def curvature(fun, name):
        gradient = jax.grad(lambda x: jnp.exp(fun(name, x)).sum())
        return jax.jvp(gradient, (X,), (normal(*X.shape, seed=1),))[1]

    def both():
        ours = lambda name, x: op(name)(x, LENGTHS, axis=1)
        names = ("softmax", "max", "last")
        return [[curvature(fun, name) for name in names] for fun in (ours, row_by_row)]

    assert_close(*jax.jit(both)())


def test_mask_is_one_kernel_each_way():
    def backward(x, lengths, cotangent):
        return jax.vjp(lambda x: jf.sequence_mask(x, lengths, axis=1), x)[1](cotangent)

    x = np.ones((4, 64, 32), np.float16)
    for fun in (lambda x, lengths, _: jf.sequence_mask(x, lengths, axis=1), backward):
        assert kernels(jax.jit(fun), x, LENGTHS, x) == 1


def test_empty_rows_produce_no_nan_even_on_the_way():
    def any_nan(jaxpr, consts, *args):
        """Evaluate `jaxpr`, and look at every value in it."""
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
        found = False
        for eqn in jaxpr.eqns:
            inputs = [var.val if hasattr(var, "val") else values[var] for var in eqn.invars]
            params = eqn.primitive.get_bind_params(eqn.params)
            outputs = jax.tree.leaves(eqn.primitive.bind(*inputs, **params))
            values.update(zip(eqn.outvars, outputs, strict=True))
            for output in outputs:
                found |= output.dtype == jnp.float32 and jnp.isnan(output).any()
        return found

    def gradients(x):
        results, pull_back = jax.vjp(lambda x: every_op(x, [0, 0, 0, 0], LABELS), x)
        return pull_back(jax.tree.map(jnp.ones_like, results))

    with jax.disable_jit():  # so that nested calls are inlined
        traced = jax.make_jaxpr(gradients)(X)
    assert not jax.jit(lambda x: any_nan(traced.jaxpr, traced.consts, x))(X)
    with jax.debug_nans():
        assert not jf.sequence_softmax(X, [0, 0, 0, 0], axis=1).any()


def test_batches_without_steps_or_rows():
    results = jax.jit(every_op)(X[:, :0], 0 * LENGTHS, LABELS[:, :0])
    for name in ("last", "sum", "mean", "max"):
        assert_close(results[name], np.zeros((4, 2)))
    assert results["loss"] == 0
    assert jax.eval_shape(every_op, X[:0], LENGTHS[:0], LABELS[:0])["last"].shape == (0, 2)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_accumulates_in_float32(strict, dtype):
    def reductions(x):
        return jf.sequence_sum(x / 64, [4096]), jf.sequence_mean(x, [4099])

    total, mean = jax.jit(reductions)(np.full((4100, 1), 64, dtype))
    assert (total.dtype, mean.dtype) == (dtype, dtype)
    assert (total.item(), mean.item()) == (4096, 64)


@pytest.mark.parametrize("dtype", [bool, jnp.uint8, jnp.int32, jnp.bfloat16, jnp.complex64])
def test_result_dtypes_follow_numpy(strict, dtype):
    x = jax.ShapeDtypeStruct((5, 4), dtype)
    like = {"mask": jnp.copy, "reverse": jnp.copy, "last": jnp.copy, "sum": jnp.sum}
    like |= {"mean": jnp.mean} | ({} if dtype == jnp.complex64 else {"max": jnp.max})
    for name, plain in like.items():
        assert jax.eval_shape(op(name), x, LENGTHS).dtype == jax.eval_shape(plain, x).dtype


def test_max_of_integers_and_of_minus_infinity():
    assert jf.sequence_max(np.array([[-128, 7]], np.int8), [1], axis=1).tolist() == [-128]
    gradient = jax.jit(jax.grad(lambda x: jf.sequence_max(x, [2], axis=1).sum()))
    assert gradient(np.full((1, 4), -np.inf)).tolist() == [[0.5, 0.5, 0, 0]]


def test_mask_value_may_be_an_array_and_has_a_gradient():
    gradient = jax.jit(jax.grad(lambda v: jf.sequence_mask(X, LENGTHS, axis=1, value=v).sum()))
    assert gradient(np.zeros(2)).tolist() == [20 - LENGTHS.sum()] * 2


@pytest.mark.parametrize("padded_label", [-100, 10**6])
def test_cross_entropy_is_the_mean_over_valid_tokens(strict, padded_label):
    valid = np.arange(5) < LENGTHS[:, None]
    labels = np.where(valid, LABELS, padded_label)

    def plain(x):
        return optax.softmax_cross_entropy_with_integer_labels(x[valid], LABELS[valid]).mean()

    def both(dirty, clean):
        ours = lambda x: jf.sequence_cross_entropy(x, labels, LENGTHS, axis=1)
        return with_derivatives(ours, dirty, dirty, 1.0), with_derivatives(plain, clean, clean, 1.0)

    assert_close(*jax.jit(both)(poison(X, LENGTHS), X))


def test_cross_entropy_of_a_valid_label_outside_the_vocabulary_is_nan():
    logits = np.zeros((1, 1, 200), jnp.bfloat16)
    loss = lambda label: jf.sequence_cross_entropy(logits, np.full((1, 1), label, np.int8))
    assert loss(127).dtype == jnp.float32
    assert_close(loss(127), np.log(200))
    assert np.isnan(loss(-100))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jf.sequence_mask(LABELS, value=-np.inf), ValueError, "cannot hold"),
        (lambda: jf.sequence_mask(X, value=np.ones(3)), ValueError, "does not broadcast"),
        (lambda: jf.sequence_mask(X, value=None), TypeError, "value must be a number"),
        (lambda: jf.sequence_max(X + 1j), TypeError, "must be real"),
        (lambda: jf.sequence_cross_entropy(X, X), ValueError, "one-hot"),
        (lambda: jf.sequence_cross_entropy(X, X[..., 0]), TypeError, "integer class"),
        (lambda: jf.sequence_cross_entropy(X[0], LABELS[0]), ValueError, "logits must be"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("op", [jf.sequence_softmax, jf.sequence_log_softmax])
def test_a_softmax_that_loads_no_padding(monkeypatch, op, axis):
    lengths = np.array([0, 1, 3, 4])
    x = jf.sequence_mask(normal(4, 4, 3), lengths, axis=axis, value=np.nan)

    def results(**valid):
        output, pull_back = jax.vjp(lambda x: op(x, axis=axis, **valid), x)
        return output, pull_back(x)

    expected = results(mask=~np.isnan(x[..., 0]))
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda x, cuda, default: cuda(x))
    with jax.disable_jit():
        assert_close(results(lengths=lengths), expected)


@pytest.mark.parametrize("op", [jf.sequence_softmax, jf.sequence_log_softmax])
def test_a_softmax_over_a_symbolic_number_of_steps_that_may_be_none(op):
    fun, args = lambda x, lengths: op(x[1:], lengths), (normal(4, 2), np.int32([1, 3]))
    exported = jax.export.export(jax.jit(fun))(*jax.export.symbolic_args_specs(args, ("t, b", "b")))
    assert_close(exported.call(*args), fun(*args))
