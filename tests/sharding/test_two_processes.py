import numpy as np
import pytest

pytest.importorskip("orbax.checkpoint")

from examples.train_two_processes import OVERFLOW_STEP, main


def test_two_processes_with_a_checkpoint_match_one_without():
    first, second, alone = main(["--steps", "16"])
    np.testing.assert_equal(first, second)
    assert np.flatnonzero(first["scaler/skipped"]).tolist() == [OVERFLOW_STEP]
    np.testing.assert_array_equal(first["scaler/scale"], alone["scaler/scale"])
    np.testing.assert_allclose(first["loss"], alone["loss"], rtol=1e-2)  # sums are in float16
    assert first["loss"][-1] < first["loss"][0] / 2


def test_steps_must_be_positive(capsys):
    with pytest.raises(SystemExit):
        main(["--steps", "0"])
    assert "--steps must be at least 1" in capsys.readouterr().err
