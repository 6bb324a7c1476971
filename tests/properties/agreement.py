"""Decides whether two compilations of one program do the same maths.

Results that agree to a few ulp pass. Any others must be at most twice as far from a float64
reference as those of `jax.jit`, give or take rounding. One call says little about that distance,
since `jax.jit` may be exact by luck, so both are measured on several rescalings of the arguments.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from tests.helpers import to_numpy
from tests.properties.arithmetic import is_float
from tests.properties.reference import in_float64

ULPS = 4
_RESCALINGS = np.linspace(0.93, 1.07, 15)


def rounding_of(dtype, rows=0):
    """A few ulp of `dtype`, and the error of a float32 sum of `rows` terms taken one by one.

    A scan sums a weight's gradient over the batch and then over time. One matmul over both has a
    longer chain of additions, and on a CPU it can be several times less accurate.
    """
    return ULPS * float(jnp.finfo(dtype).eps) + rows**0.5 / 2 * float(np.finfo(np.float32).eps)


def assert_same_maths(ours, theirs, reference, args, rounding, *, may_lose_nans=False):
    """The three functions take NumPy `args`, which are in float64 for `reference`.

    `rounding` is a relative error that is always allowed. With `may_lose_nans`, a NaN that only
    `theirs` has is no fault.
    """
    expected, actual = theirs(*args), ours(*args)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(expected)]
    leaves = zip(paths, jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    doubtful = [i for i, leaf in enumerate(leaves) if not _is_close(*leaf, may_lose_nans)]
    if not doubtful:
        return
    samples = [_distances(ours, theirs, reference, _rescale(args, k)) for k in _RESCALINGS]
    for index in doubtful:
        our_errors, their_errors, sizes = np.array([sample[index] for sample in samples]).T
        error, usual = np.median(our_errors), np.quantile(their_errors, 0.75)
        # A small result may be a sum of terms near 1 that cancel.
        assert error <= 2 * usual + rounding * max(np.median(sizes), 1), (
            f"result{paths[index]} is {error:.3g} from the float64 reference, and that of jax.jit "
            f"{usual:.3g}, for values up to {np.median(sizes):.3g}"
        )


def assert_agrees(rewritten, fun, args, options=None, rows=0):
    """`assert_same_maths` for any function of arrays. `rows` is as for `rounding_of`."""
    ours, theirs = (jax.jit(f, compiler_options=options) for f in (rewritten, fun))

    @functools.cache
    def build_reference():
        reference = in_float64(fun, args, options)
        # One that was far from both would excuse any difference between them.
        results = map(jax.tree.leaves, (theirs(*args), reference(*args)))
        for expected, exact in zip(*results, strict=True):
            if is_float(expected):
                allowed = float(jnp.finfo(expected.dtype).eps) ** 0.5 * max(_largest(exact, 0), 1)
                assert _largest(expected, exact) <= allowed, "the reference is of another program"
        return reference

    reference = lambda *args: build_reference()(*args)
    assert_same_maths(ours, theirs, reference, args, rounding_of(np.float32, rows))


def assert_as_accurate(rewritten, fun, args, options=None):
    """One call of each, for results of many elements. Only a few ulp of each result are allowed."""
    actual, expected = (jax.jit(f, compiler_options=options)(*args) for f in (rewritten, fun))
    with jax.enable_x64(True):
        wide = jax.tree.map(lambda x: _wide(x) if is_float(x) else x, args)
        exact = jax.jit(fun, compiler_options=options)(*wide)
    for ours, theirs, truth in zip(*map(jax.tree.leaves, (actual, expected, exact)), strict=True):
        if not _is_close("", ours, theirs, may_lose_nans=False):
            slack = rounding_of(theirs.dtype) * _largest(truth, 0)
            assert _largest(ours, truth) <= 2 * _largest(theirs, truth) + slack


def _is_close(path, actual, expected, may_lose_nans):
    """Whether two leaves agree to a few ulp. Raises if they differ in more than rounding."""
    assert jax.typeof(actual) == jax.typeof(expected), f"result{path} changed its type"
    if not is_float(expected):
        np.testing.assert_array_equal(to_numpy(actual), to_numpy(expected), f"result{path}")
        return True
    tolerance = rounding_of(expected.dtype)
    actual, expected = _wide(actual), _wide(expected)
    if may_lose_nans:
        actual = np.where(np.isnan(expected), np.nan, actual)
    specials = [np.where(np.isfinite(x), 0, x) for x in (actual, expected)]
    np.testing.assert_array_equal(*specials, f"the NaNs and infinities of result{path}")
    return _largest(actual, expected) <= tolerance * _largest(expected, 0)


def _distances(ours, theirs, reference, args):
    """For each leaf: our error, that of `jax.jit`, and the size of its values."""
    wide = jax.tree.map(lambda x: _wide(x) if is_float(x) else x, args)
    results = [jax.tree.leaves(result) for result in (ours(*args), theirs(*args), reference(*wide))]
    return [
        (_largest(actual, exact), _largest(expected, exact), _largest(exact, 0))
        if is_float(expected)
        else None
        for actual, expected, exact in zip(*results, strict=True)
    ]


def _rescale(args, factor):
    """Ties, zeros and NaNs stay where they are."""
    return jax.tree.map(lambda x: np.array(_wide(x) * factor, x.dtype) if is_float(x) else x, args)


def _wide(leaf):
    return np.array(leaf).astype(np.float64)


def _largest(a, b):
    """The largest finite difference."""
    with np.errstate(invalid="ignore"):
        difference = np.abs(_wide(a) - _wide(b))
    return np.max(difference, initial=0, where=np.isfinite(difference))
