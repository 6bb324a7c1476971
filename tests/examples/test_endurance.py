import pytest

pytest.importorskip("flax")

import jaxopt_fuse as jf
from examples.benchmarks import endurance


def test_a_reading_is_taken_after_each_share_of_the_calls(monkeypatch):
    monkeypatch.setattr(endurance, "_READINGS", 1)
    first, last = endurance.train(jf.pack, calls=20, keep_every=10)
    assert (first.calls, last.calls) == (0, 20)
    assert min(last) > 0
