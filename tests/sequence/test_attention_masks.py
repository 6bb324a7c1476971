"""Attention with `mask=`, `key_mask=` and `segment_ids=`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxopt_fuse as jf
from tests.passes.loops.checks import QUICK, evaluate
from tests.sequence import checks
from tests.sequence.checks import assert_close, flags, poison
from tests.sequence.test_attention import LENGTHS, operands

MASK = flags("00111", "00000", "11011", "11111")
KEY_MASK = flags("01101", "11111", "00010", "00000")
PREFIXES = np.arange(5) < LENGTHS[:, None]
FULL = np.ones((4, 5), bool)
SEGMENTS = np.array([[0, 0, 1, 1, 2], [5, 5, 5, 5, 5], [1, 2, 2, 1, 1], [-1, 0, 0, 7, 7]], np.int32)


def reference(qkv, queries, keys, segment_ids=None, is_causal=False):
    """JAX's own attention in float32, with the mask spelled out query by query."""
    seen = np.zeros((4, 1, queries.shape[1], keys.shape[1]), bool)
    for row, _, t, s in np.ndindex(seen.shape):
        together = segment_ids is None or segment_ids[row, t] == segment_ids[row, s]
        in_order = s <= t or not is_causal
        seen[row, 0, t, s] = queries[row, t] and keys[row, s] and together and in_order
    output = jax.nn.dot_product_attention(*(x.astype(jnp.float32) for x in qkv), mask=seen)
    return jnp.where(seen.any((1, 3))[..., None, None], output, 0)


def with_derivatives(attend, qkv):
    """The operands are the tangents and the cotangent too, which are then poisoned alike."""
    output, tangent = jax.jvp(attend, (qkv,), (qkv,))
    return output, tangent, jax.vjp(attend, qkv)[1](qkv[0].astype(output.dtype))


def expected(qkv, *args):
    return evaluate(lambda qkv: with_derivatives(lambda x: reference(x, *args), qkv), qkv)


def ours(qkv, options, is_causal=False):
    attend = lambda qkv: jf.sequence_attention(*qkv, **options, is_causal=is_causal)
    return with_derivatives(attend, qkv)


@pytest.mark.parametrize(
    ("options", "queries", "keys", "is_causal"),
    [
        ({"mask": MASK}, MASK, MASK, False),
        ({"key_mask": KEY_MASK}, FULL, KEY_MASK, True),
        ({"mask": MASK, "key_lengths": LENGTHS, "segment_ids": SEGMENTS}, MASK, PREFIXES, False),
        ({"lengths": LENGTHS, "segment_ids": SEGMENTS}, PREFIXES, PREFIXES, True),
    ],
)
def test_each_query_sees_only_its_own_keys(strict, options, queries, keys, is_causal):
    qkv = operands()
    dirty = tuple(map(poison, qkv, (queries, keys, keys)))
    assert_close(
        evaluate(lambda *args: ours(*args, is_causal), dirty, options),
        expected(qkv, queries, keys, options.get("segment_ids"), is_causal),
    )


def test_grouped_cross_attention_in_half_precision():
    qkv, keys = operands(key_steps=3, heads=4, size=8, dtype=jnp.bfloat16), KEY_MASK[:, 1:4]
    dirty = tuple(map(poison, qkv, (PREFIXES, keys, keys)))
    actual = evaluate(ours, dirty, {"lengths": LENGTHS, "key_mask": keys})
    assert actual[0].dtype == jnp.bfloat16
    assert_close(actual, expected(qkv, PREFIXES, keys), tolerance=5e-2)


def test_nan_stays_in_its_segment():
    qkv, others = operands(), SEGMENTS != 1
    run, wanted = jax.jit(ours, compiler_options=QUICK), expected(qkv, others, others, SEGMENTS)
    for spoiled in range(3):
        dirty = tuple(poison(x, others) if i == spoiled else x for i, x in enumerate(qkv))
        actual = jax.device_get(run(dirty, {"segment_ids": SEGMENTS}))
        assert np.isnan(actual[0][~others]).all()
        assert_close(actual[0][others], np.asarray(wanted[0])[others])
        assert_close(actual[2], wanted[2])


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_batch_sharding_stays_local(axis_type):
    sharding, options = checks.rows_sharding(axis_type), {"mask": MASK, "segment_ids": SEGMENTS}
    args = jax.device_put((operands(), options), sharding)
    with jax.set_mesh(sharding.mesh):
        compiled = jax.jit(ours).lower(*args).compile(QUICK)
        actual = compiled(*args)
    assert_close(actual, expected(operands(), MASK, MASK, SEGMENTS))
    assert not checks.moves_data_between_devices(compiled)


def test_single_sequences_under_vmap_do_not_trip_debug_nans():
    attend = jax.vmap(lambda qkv, options: jf.sequence_attention(*qkv, **options))
    options = {"mask": MASK, "key_mask": KEY_MASK, "segment_ids": SEGMENTS}
    with jax.debug_nans():
        actual = attend(operands(), options)
    wanted = evaluate(lambda qkv: reference(qkv, MASK, KEY_MASK, SEGMENTS), operands())
    assert_close(actual, wanted)


def test_no_mask_of_the_scores_is_kept_for_the_backward_pass():
    attend = lambda qkv: jf.sequence_attention(*qkv, mask=MASK, segment_ids=SEGMENTS)
    saved = checks.saved_for_backward(attend, operands())
    assert max(aval.size for aval in saved if aval.dtype == bool) == MASK.size


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask": MASK, "lengths": LENGTHS}, ValueError, "Give lengths or mask, not both"),
        ({"key_mask": MASK, "key_lengths": LENGTHS}, ValueError, "key_lengths or key_mask, not"),
        ({"mask": MASK}, ValueError, "mask cannot describe both.*key_mask"),
        ({"key_mask": MASK}, ValueError, r"key_mask must have shape \(4, 3\)"),
        ({"key_mask": 1.0 * MASK}, TypeError, "key_mask must be boolean"),
        ({"key_lengths": MASK}, TypeError, "pass it as key_mask="),
        ({"segment_ids": MASK}, TypeError, "segment_ids must be integers"),
        ({"segment_ids": SEGMENTS.T}, ValueError, r"segment_ids must have shape \(4, 5\)"),
        ({"segment_ids": SEGMENTS}, ValueError, "segment_ids cannot describe both"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        jf.sequence_attention(*operands(key_steps=3), **options)
