import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_fuse as jf
from jaxopt_fuse._sequence import cudnn
from tests.sequence import checks
from tests.sequence.checks import assert_close, normal, poison

LENGTHS = np.array([3, 0, 5, 2], np.int32)
KEY_LENGTHS = np.array([2, 4, 5, 0], np.int32)

needs_cudnn = pytest.mark.skipif(
    jax.default_backend() != "gpu" or not cudnn.available(), reason="needs an NVIDIA GPU"
)


def operands(steps=5, key_steps=5, heads=2, key_heads=2, size=4, dtype=np.float32):
    shapes = [(4, steps, heads, size), *[(4, key_steps, key_heads, size)] * 2]
    return tuple(normal(*shape, seed=seed, dtype=dtype) for seed, shape in enumerate(shapes))


def poisoned(qkv, lengths, key_lengths):
    return tuple(map(poison, qkv, (lengths, key_lengths, key_lengths)))


def reference(qkv, lengths, key_lengths, is_causal=False):
    """JAX's own attention in float32, which needs finite padding."""
    output = jax.nn.dot_product_attention(
        *(x.astype(jnp.float32) for x in qkv),
        query_seq_lengths=lengths,
        key_value_seq_lengths=key_lengths,
        is_causal=is_causal,
    )
    return jnp.where(key_lengths[:, None, None, None] > 0, output, 0)


def ours(qkv, lengths, key_lengths, is_causal=False):
    return jf.sequence_attention(*qkv, lengths, key_lengths=key_lengths, is_causal=is_causal)


def with_gradients(attend, qkv, lengths, key_lengths, is_causal=False):
    """The query is the cotangent too, so poisoned operands bring a poisoned cotangent."""
    output, pull_back = jax.vjp(lambda qkv: attend(qkv, lengths, key_lengths, is_causal), qkv)
    return output, pull_back(qkv[0].astype(output.dtype))


def forward_mode(attend, qkv, lengths, key_lengths):
    return jax.jvp(lambda qkv: attend(qkv, lengths, key_lengths), (qkv,), (qkv,))


def second_derivative(attend, qkv, lengths, key_lengths):
    gradient = jax.grad(lambda qkv: (attend(qkv, lengths, key_lengths) ** 2).sum() / 64)
    return jax.jvp(gradient, (qkv,), (qkv,))


def gradient_of_a_gradient(attend, qkv, lengths, key_lengths):
    gradient = jax.grad(lambda qkv: (attend(qkv, lengths, key_lengths) ** 2).sum() / 8)
    return jax.grad(lambda qkv: sum((x**2).sum() for x in gradient(qkv)) / 8)(qkv)


def transposed_twice(attend, qkv, lengths, key_lengths):
    output, pull_back = jax.vjp(lambda qkv: attend(qkv, lengths, key_lengths), qkv)
    return output, pull_back(output), jax.linear_transpose(pull_back, output)((qkv,))


def mapped_over_lengths(attend, qkv, lengths, key_lengths):
    both_orders = jnp.stack([key_lengths, key_lengths[::-1] // 2]).clip(max=key_lengths)
    return jax.vmap(lambda n: with_gradients(attend, qkv, lengths, n))(both_orders)


def gradient_of_value_alone_in_a_scan(attend, qkv, lengths, key_lengths):
    def layer(value, _):
        return value, attend((*qkv[:2], value), lengths, key_lengths)

    return jax.grad(lambda v: (jax.lax.scan(layer, v, length=2)[1] ** 2).sum() / 64)(qkv[2])


TRANSFORMS = [
    with_gradients,
    forward_mode,
    second_derivative,
    gradient_of_a_gradient,
    transposed_twice,
    mapped_over_lengths,
    gradient_of_value_alone_in_a_scan,
]


def expect(transform, *args):
    """On the CPU, since XLA can take minutes to compile the reference's products for a GPU."""
    args = jax.device_put(args, jax.devices("cpu")[0])
    return jax.device_get(jax.jit(functools.partial(transform, reference))(*args))


def assert_agrees(transform, qkv, lengths=LENGTHS, key_lengths=KEY_LENGTHS, tolerance=2e-5):
    """Compare on poisoned operands with the reference on clean ones; return the program."""
    args = poisoned(qkv, lengths, key_lengths), lengths, key_lengths
    compiled = jax.jit(functools.partial(transform, ours)).lower(*args).compile()
    assert_close(compiled(*args), expect(transform, qkv, lengths, key_lengths), tolerance)
    return compiled.as_text()


def test_causal_attention_and_its_gradients(strict):
    assert_agrees(functools.partial(with_gradients, is_causal=True), operands())


def test_grouped_cross_attention_in_half_precision():
    qkv = operands(key_steps=7, heads=4, dtype=jnp.bfloat16)
    assert_agrees(with_gradients, qkv, tolerance=5e-2)


def test_defaults_and_a_single_sequence():
    def spellings(qkv):
        full = np.full(4, 5, np.int32)
        return [
            (jf.sequence_attention(*qkv, LENGTHS), ours(qkv, LENGTHS, LENGTHS)),
            (jax.vmap(jf.sequence_attention)(*qkv, LENGTHS), ours(qkv, LENGTHS, LENGTHS)),
            (jf.sequence_attention(*qkv), ours(qkv, full, full)),
            (ours(qkv, None, LENGTHS), ours(qkv, full, LENGTHS)),
        ]

    for short, spelled_out in jax.jit(spellings)(operands()):
        assert_close(short, spelled_out)


def test_empty_rows_do_not_trip_debug_nans():
    with jax.debug_nans():
        results = jax.jit(functools.partial(with_gradients, ours))(operands(), LENGTHS, 0 * LENGTHS)
    assert not any(np.asarray(result).any() for result in jax.tree.leaves(results))


def test_no_mask_is_kept_for_the_backward_pass():
    saved = checks.saved_for_backward(lambda qkv: ours(qkv, LENGTHS, LENGTHS, True), operands())
    assert not [aval for aval in saved if aval.dtype == bool]


def test_bad_arguments():
    query, key, value = operands(key_steps=4)
    with pytest.raises(ValueError, match=r"key_lengths \(by default lengths\)\[2\] is 5"):
        jf.sequence_attention(query, key, value, LENGTHS)
    with pytest.raises(TypeError, match="one floating dtype"):
        jf.sequence_attention(query.astype(np.float16), key, value)
    with pytest.raises(ValueError, match=r"both \(B, S, K, H\)"):
        jf.sequence_attention(query, key, value[:, :2])
    with pytest.raises(ValueError, match="must be a multiple"):
        jf.sequence_attention(query[:, :, :1], key, value)


@pytest.mark.parametrize(
    ("options", "is_causal", "expected"),
    [
        ({}, True, True),
        ({"key_steps": 9, "key_heads": 1, "dtype": jnp.float16}, False, True),
        ({"dtype": jnp.float32}, False, False),
        ({"size": 12}, False, False),
        ({"size": 136}, False, False),
        ({"steps": 1}, False, False),
        ({"key_steps": 9}, True, False),
    ],
)
def test_when_cudnn_applies(monkeypatch, options, is_causal, expected):
    monkeypatch.setattr(cudnn, "available", lambda: True)
    qkv = operands(**{"size": 8, "dtype": jnp.bfloat16} | options)
    assert cudnn.applies(*qkv, is_causal) == expected


@pytest.mark.parametrize(("manual", "expected"), [({"a"}, False), ({"a", "b"}, True)])
def test_cudnn_needs_a_shard_map_over_all_axes(monkeypatch, manual, expected):
    monkeypatch.setattr(cudnn, "available", lambda: True)
    mesh = jax.sharding.AbstractMesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2)
    specs = {"in_specs": jax.P("a"), "out_specs": jax.P("a"), "axis_names": manual}
    verdicts = []
    ask = lambda *qkv: verdicts.append(cudnn.applies(*qkv, False)) or qkv[0]
    with jax.sharding.use_abstract_mesh(mesh):
        jax.eval_shape(jax.shard_map(ask, **specs), *operands(size=8, dtype=jnp.bfloat16))
    assert verdicts == [expected]


@pytest.mark.parametrize(
    ("of_operands", "of_lengths", "expected"), [("a", None, True), (None, "a", False)]
)
def test_cudnn_needs_lengths_that_vary_no_more_than_the_operands(
    monkeypatch, of_operands, of_lengths, expected
):
    monkeypatch.setattr(cudnn, "available", lambda: True)
    verdicts = []
    ask = lambda qkv, lengths: verdicts.append(cudnn.applies(*qkv, False, lengths))
    specs = {"in_specs": (jax.P(of_operands), jax.P(of_lengths)), "out_specs": None}
    auto = (jax.sharding.AxisType.Auto,)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((2,), ("a",), auto)):
        qkv = operands(size=8, dtype=jnp.bfloat16)
        jax.eval_shape(jax.shard_map(ask, **specs), qkv, np.ones(4, np.int32))
    assert verdicts == [expected]


def strict_kernel(qkv, lengths, *, is_causal):
    """A kernel as awkward as cuDNN may be: reverse mode only, and NaN in every padded row."""

    def spoil(x, lengths):
        return jf.sequence_mask(x, lengths, axis=1, value=np.nan)

    @jax.custom_vjp
    def attend(qkv, lengths):
        with jax.named_scope("kernel_forward"):
            return spoil(reference(qkv, *lengths, is_causal), lengths[0])

    def backward(saved, cotangent):
        qkv, lengths = saved
        with jax.named_scope("kernel_backward"):
            (grads,) = jax.vjp(lambda qkv: reference(qkv, *lengths, is_causal), qkv)[1](cotangent)
            return tuple(map(spoil, grads, (*lengths, lengths[1]))), None

    attend.defvjp(lambda *args: (attend(*args), args), backward)
    return attend(qkv, lengths)


@pytest.fixture
def with_kernel(monkeypatch):
    """Put `strict_kernel` in cuDNN's place on the CPU, for heads of size 3, used nowhere else."""
    monkeypatch.setattr(cudnn, "applies", lambda *args: True)
    monkeypatch.setattr(cudnn, "attention", strict_kernel)
    monkeypatch.setattr(cudnn, "PLATFORM", "cpu")
    with jax.default_device(jax.devices("cpu")[0]):
        yield operands(size=3)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_substituted_kernel_supports_every_transformation(with_kernel, transform):
    program = assert_agrees(transform, with_kernel)
    assert "kernel_forward" in program
    assert ("kernel_backward" in program) == (transform is not forward_mode)


def test_a_substituted_kernel_gets_its_own_rows_of_replicated_lengths(with_kernel):
    sharding = checks.rows_sharding()
    args = jax.device_put(with_kernel, sharding), LENGTHS, KEY_LENGTHS
    compiled = jax.jit(functools.partial(with_gradients, ours)).lower(*args).compile()
    expected = jax.jit(functools.partial(with_gradients, reference))(with_kernel, *args[1:])
    assert_close(compiled(*args), expected)
    assert "kernel_backward" in compiled.as_text()
    assert not checks.moves_data_between_devices(compiled)


def test_a_substituted_kernel_under_shard_map(with_kernel):
    sharding = checks.rows_sharding()
    specs = {"in_specs": sharding.spec, "out_specs": sharding.spec}
    mapped = jax.shard_map(functools.partial(with_gradients, ours), mesh=sharding.mesh, **specs)
    args = with_kernel, LENGTHS, KEY_LENGTHS
    expected = expect(with_gradients, *args)
    assert_close(jax.jit(mapped)(*jax.device_put(args, sharding)), expected)


def test_a_substituted_kernel_keeps_no_scores_for_the_backward_pass(with_kernel):
    saved = checks.saved_for_backward(lambda qkv: ours(qkv, LENGTHS, KEY_LENGTHS), with_kernel)
    assert [aval.shape for aval in saved if aval.ndim > 1] == [with_kernel[0].shape] * 3


def assert_exports(qkv, lengths, key_lengths, tolerance, platform):
    """With fixed rows and with any number of them, and differentiable after it was stored."""
    args = qkv, lengths, key_lengths
    expected = expect(with_gradients, *args)
    for shapes in args, jax.export.symbolic_args_specs(args, "rows, ..."):
        exported = jax.export.export(jax.jit(ours), platforms=[platform])(*shapes)
        stored = exported.serialize(vjp_order=1)
        call = lambda *args, stored=stored: jax.export.deserialize(stored).call(*args[:3])
        assert_close(with_gradients(call, *args), expected, tolerance)


def test_an_export_holds_the_plain_function(with_kernel):
    export = jax.export.export(jax.jit(ours), platforms=["cpu"])
    assert "custom_call" not in export(with_kernel, LENGTHS, KEY_LENGTHS).mlir_module()
    assert_exports(with_kernel, LENGTHS, KEY_LENGTHS, 2e-5, "cpu")


def test_a_kernel_for_another_platform_is_not_compiled(with_kernel, monkeypatch):
    monkeypatch.setattr(cudnn, "PLATFORM", "tpu")
    assert "kernel_forward" not in assert_agrees(with_gradients, operands(size=3, heads=4))


def test_cudnn_is_given_an_even_number_of_steps(monkeypatch):
    attend, steps = jax.nn.dot_product_attention, []

    def watched(*qkv, implementation, **options):
        steps.extend(array.shape[1] for array in qkv)
        return attend(*qkv, **options)

    qkv, lengths = operands(key_steps=7), np.array([5, 1, 3, 2], np.int32)
    expected = attend(*qkv, query_seq_lengths=lengths, key_value_seq_lengths=lengths + 2)
    monkeypatch.setattr(jax.nn, "dot_product_attention", watched)
    assert_close(cudnn.attention(qkv, (lengths, lengths + 2), is_causal=False), expected)
    assert steps == [6, 8, 8]


GPU_LENGTHS = np.array([130, 0, 200, 1], np.int32), np.array([67, 9, 200, 0], np.int32)
gpu_operands = functools.partial(operands, steps=200, key_steps=200, size=64, dtype=jnp.float16)


@needs_cudnn
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_cudnn_under_every_transformation(transform):
    assert "cudnn$fmha" in assert_agrees(transform, gpu_operands(), *GPU_LENGTHS, tolerance=2e-2)


@needs_cudnn
@pytest.mark.parametrize(
    ("options", "is_causal"),
    [
        ({"dtype": jnp.bfloat16}, True),
        ({"key_steps": 333, "heads": 4}, False),
        ({"steps": 201, "key_steps": 201, "size": 8, "key_heads": 1}, True),
        ({"size": 128}, False),
    ],
)
def test_cudnn_shapes(options, is_causal):
    transform = functools.partial(with_gradients, is_causal=is_causal)
    program = assert_agrees(transform, gpu_operands(**options), *GPU_LENGTHS, tolerance=1e-1)
    assert "cudnn$fmhaSoftmaxBackward" in program


@needs_cudnn
def test_export_where_cudnn_applies():
    assert_exports(gpu_operands(), *GPU_LENGTHS, 2e-2, "cuda")


@needs_cudnn
def test_cudnn_is_left_out_of_a_program_for_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        qkv = gpu_operands(dtype=jnp.bfloat16)
        assert "cudnn$fmha" not in assert_agrees(with_gradients, qkv, *GPU_LENGTHS, tolerance=1e-1)
