import jax
import numpy as np
import pytest


def test_float16_reaches_the_accuracy_of_float32_through_forced_overflows():
    pytest.importorskip("sklearn")
    from examples import train_float16

    full, half = train_float16.main(["--steps", "300"])
    skipped = half.history["scaler/skipped"]
    assert skipped[74::75].all()
    assert skipped.sum() > 4  # the backward pass overflowed too
    assert not full.history["scaler/skipped"].any()
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(half.batch_stats))
    assert full.accuracy > 0.96
    assert half.accuracy > full.accuracy - 0.01
