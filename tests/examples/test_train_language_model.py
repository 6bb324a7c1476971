import numpy as np
import pytest

pytest.importorskip("flax")

from examples.train_language_model import main

SMALL = ["--batch", "4", "--length", "8", "--width", "16", "--layers", "1"]


def test_both_runs_learn_the_same(tmp_path, capsys):
    path = tmp_path / "text.txt"
    path.write_bytes(("déjà vu, déjà lu\r\n" * 20).encode("utf-16"))
    baseline, ours = main([*SMALL, "--steps", "60", "--text", str(path)])
    np.testing.assert_allclose(ours.losses, baseline.losses, rtol=1e-3)
    assert len(ours.losses) == 60
    assert ours.losses[-1] < ours.losses[0] / 2
    assert "déjà" in capsys.readouterr().out.split("writes:")[1]


def test_a_state_space_model_learns_the_same():
    baseline, ours = main([*SMALL, "--steps", "40", "--model", "ssm"])
    np.testing.assert_allclose(ours.losses, baseline.losses, rtol=1e-3)
    assert ours.losses[-10:].mean() < ours.losses[0] - 0.5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--text", "no/such/file.txt"], "cannot read no/such/file.txt"),
        (["--length", "100000000"], "lower --length"),
        (["--steps", "0"], "--steps: expected a positive"),
        (["--model", "transformer", "--width", "10"], "multiple of"),
    ],
)
def test_bad_options_are_explained(flags, message, capsys):
    with pytest.raises(SystemExit):
        main(flags)
    assert message in capsys.readouterr().err
