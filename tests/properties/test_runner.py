"""The runner of long searches goes on after any fault, and says what is left to do."""

import os
import signal

import pytest

from tests.properties import kinds
from tests.properties.__main__ import MIX, summary
from tests.properties.workers import Outcome, run_all


@pytest.mark.parametrize("jobs", [1, 2])
def test_an_error_or_a_crash_costs_only_its_own_task(jobs):
    tasks = [(abs, -1), (int, "x"), (os._exit, 3), (abs, -2)]
    outcomes = {x.task: x for x in run_all("operator:call", tasks, jobs, patience=600)}
    assert [outcomes[task].result for task in tasks] == [1, None, None, 2]
    assert outcomes[int, "x"].failure.startswith("ValueError")
    assert outcomes[os._exit, 3].failure == "crashed with exit code 3"


def test_a_hung_worker_is_replaced():
    outcomes = run_all("operator:call", [(signal.pause,)] * 2, 1, patience=0.1)
    assert [outcome.failure.split(",")[0] for outcome in outcomes] == ["hung"] * 2


def test_the_time_limit_drops_what_is_unfinished():
    assert not list(run_all("operator:call", [(signal.pause,)], 1, patience=600, seconds=0.3))


def test_a_worker_that_cannot_start_stops_the_search():
    with pytest.raises(RuntimeError, match="could not start"):
        list(run_all("operator:missing", [()], 1, patience=600))


def test_the_summary_says_what_to_run_next():
    tasks = [("step", seed) for seed in range(3)]
    text = summary(tasks, [Outcome(tasks[0], ({"loops"}, 2)), Outcome(tasks[1], failure="hung")])
    assert "1 loops" in text and "Go on with --first 2" in text
    assert "Failed: --kind step --first 1 --count 1" in text


def test_each_kind_is_in_the_mix():
    assert set(MIX) == set(kinds.KINDS)
