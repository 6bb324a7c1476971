import functools
import multiprocessing
import time

import pytest

from examples.benchmarks.manual import waves
from tests.examples import jobs

HOUR = 3600


def run(named, width, turn_seconds=HOUR):
    outcomes = {}
    for name, outcome in waves.run(named, width, time.monotonic() + HOUR, turn_seconds):
        outcomes.setdefault(name, []).append(outcome)
    assert multiprocessing.active_children() == []
    return outcomes


@pytest.fixture
def sound(tmp_path):
    return lambda name: functools.partial(jobs.noting, tmp_path / "events", name)


def test_a_turn_overlaps_no_other_work(sound, tmp_path):
    outcomes = run({name: sound(name) for name in "abc"}, width=2)
    events = (tmp_path / "events").read_text().splitlines()
    assert sorted(events[:2]) == ["prepared a", "prepared b"]
    assert (
        ", ".join(events[2:]) == "began a, ended a, began b, ended b, prepared c, began c, ended c"
    )
    assert outcomes == {name: ["began", "ended"] for name in "abc"}


def test_a_job_that_fails_loses_no_result(sound):
    failing = {
        (how, when): functools.partial(jobs.failing, how, when)
        for how in ("raise", "crash")
        for when in ("preparing", "turn")
    }
    assert run({**failing, "sound": sound("a")}, width=5) == {
        ("raise", "preparing"): [waves.Failure("KeyError")],
        ("raise", "turn"): ["first", waves.Failure("KeyError")],
        ("crash", "preparing"): [waves.Failure("crashed")],
        ("crash", "turn"): ["first", waves.Failure("crashed")],
        "sound": ["began", "ended"],
    }


def test_a_job_that_never_gets_ready_leaves_time_for_the_others(sound, monkeypatch):
    monkeypatch.setattr(waves, "USUAL_TURN_SECONDS", HOUR - 0.5)
    stuck = functools.partial(jobs.failing, "hang", "preparing")
    assert run({"stuck": stuck, "sound": sound("a"), "late": sound("b")}, width=2) == {
        "stuck": [waves.Failure("out of time")],
        "sound": ["began", "ended"],
    }


def test_a_turn_that_hangs_is_ended():
    stuck = functools.partial(jobs.failing, "hang", "turn")
    outcomes = run({"stuck": stuck}, width=1, turn_seconds=0.1)
    assert outcomes["stuck"][-1] == waves.Failure("out of time")
