import functools
import json
import math
import sys
import types

import jax
import numpy as np
import pytest

import jaxopt_fuse as jf
from examples.benchmarks import agreement, cli, device_trace, timing
from examples.benchmarks.case import Case, Contender, Peer, Runner
from examples.benchmarks.program import Program
from jaxopt_fuse._step.donation import copies

X = np.arange(1024, dtype=np.float32)


def doubler(name="double", factor=2.0, **options):
    return Contender(name, jax.jit(lambda x: x * factor), (X,), **options)


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Run cases through the command line; give the exit status and the JSON."""

    def run(cases, *flags):
        module = types.SimpleNamespace(cases=lambda tiny: cases)
        monkeypatch.setitem(sys.modules, "examples.benchmarks.workloads.toy", module)
        monkeypatch.setattr(cli, "workload_names", lambda: ["toy"])
        path = tmp_path / "results.json"
        status = cli.main(["toy", "--tiny", "--seconds", "0.005", "--json", str(path), *flags])
        return status, json.loads(path.read_text())

    return run


def rows(results, case=0):
    return {row["name"]: row for row in results["cases"][case]["contenders"]}


def test_reports_time_memory_and_versions(run, capsys):
    case = Case("a", lambda: [doubler(), doubler("again")], floor_bytes=2 * X.nbytes)
    status, results = run([case])
    assert status == 0
    assert results["versions"]["jax"] == jax.__version__
    assert results["cases"][0]["floor_us"] > 0
    row = rows(results)["double"]
    assert (row["speedup"], row["kernels"], row["peak_bytes"]) == (1, 1, 2 * X.nbytes)
    assert len(row["laps_us"]) == case.laps
    assert "again" in capsys.readouterr().out


@pytest.mark.parametrize("factor", [2.01, math.nan])
def test_a_wrong_result_fails_the_run(run, capsys, factor):
    status, results = run([Case("a", lambda: [doubler(), doubler("wrong", factor)])])
    assert status == 1
    assert [row["agrees"] for row in rows(results).values()] == [True, False]
    assert "DISAGREES" in capsys.readouterr().out


def test_failures_are_reported_and_the_run_goes_on(run):
    contenders = [
        Contender("cannot trace", jax.jit(lambda x: x @ x[1:]), (X,)),
        Peer("cannot start", lambda: 1 / 0),
        Peer("absent", lambda: 1 / 0, requires="no_such_module"),
        doubler(),
    ]
    status, results = run([Case("broken", lambda: 1 / 0), Case("b", lambda: contenders)])
    assert status == 1
    assert "ZeroDivisionError" in results["cases"][0]["failure"]
    found = rows(results, 1)
    assert "TypeError" in found["cannot trace"]["failure"]
    assert "ZeroDivisionError" in found["cannot start"]["failure"]
    assert "no_such_module" in found["absent"]["skipped"]
    assert found["double"]["wall_us"] > 0


@pytest.mark.parametrize("jobs", ["1", "2"])
def test_state_is_carried_and_nothing_compiles_twice(run, jobs):
    step = jax.jit(lambda state, x: (state + x, x.sum()), donate_argnums=0)
    carried = Contender("step", step, (X,), lambda x: (x * 0, x), 1, lambda output: output[0])
    expected = Peer("numpy", lambda: Runner(lambda calls: None, 3 * X))
    status, results = run([Case("a", lambda: [carried, expected], check_calls=3)], "--jobs", jobs)
    assert status == 0
    assert rows(results)["step"]["late_compiles"] == 0
    assert results["compile_times_concurrent"] == (jobs == "2")


@pytest.mark.parametrize("store", [dict, jf.pack])
def test_a_train_step_is_timed_in_place(store, monkeypatch):
    def step(params):
        loss, grads = jax.value_and_grad(lambda p: (p["w"] @ p["b"]) ** 2)(params)
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), loss

    contender = Contender("step", jf.jit(step), ({"w": X, "b": X},), lambda p: (store(p),), 1)
    runner = Program(contender).start(check_calls=3)
    monkeypatch.setattr(copies.Copier, "__call__", lambda *_: pytest.fail("copied the state"))
    for calls in 1, 1, 4, 1, 4:
        runner.run(calls)


def test_a_loop_may_hand_on_its_state_only_by_returning_it():
    seen = []

    def loop(fn, args, calls):
        seen.append(float(args[0][1]))
        return (fn(*args),)

    runner = Program(doubler(loop=loop)).start(check_calls=1)
    for _ in range(3):
        runner.run(1)
    assert seen == [1, 2, 4]


def test_a_step_that_changes_its_types_is_pointed_out(run):
    step = jax.jit(lambda state: (state.astype(np.float16),))
    _, results = run([Case("a", lambda: [Contender("step", step, (X,), carry=1)])])
    assert rows(results)["step"]["late_compiles"] == 1


def test_selects_cases_and_contenders(run):
    cases = [Case("skip", lambda: 1 / 0), Case("keep", lambda: [doubler(), doubler("other")])]
    status, results = run(cases, "--case", "keep", "--only", "oth")
    assert (status, len(results["cases"]), list(rows(results))) == (0, 1, ["other"])


@pytest.mark.parametrize("flags", [("--case", "z"), ("--only", "z"), ("--jobs", "0")])
def test_rejects_bad_options(run, flags):
    with pytest.raises(SystemExit, match="2"):
        run([Case("a", lambda: [doubler()])], *flags)


def test_a_control_repeats_the_baseline_on_state_of_its_own(run):
    step = jax.jit(lambda x: (x + 1,), donate_argnums=0)
    contenders = [doubler(), Contender("count", step, (X,), carry=1)]
    status, results = run([Case("a", lambda: contenders)], "--only", "count", "--control")
    assert status == 0
    assert list(rows(results)) == ["count", "count again"]
    assert rows(results)["count again"]["distance"] == 0


def test_profile_lists_kernels(run):
    status, results = run([Case("a", lambda: [doubler()])], "--profile")
    row = rows(results)["double"]
    assert status == 0
    assert row["device_us"] > 0
    assert row["top_kernels"][0]["count"] == 1


def test_a_call_that_runs_no_kernel_can_be_profiled(run):
    idle = Contender("idle", jax.jit(lambda x: (x,), donate_argnums=0), (X,), carry=1)
    status, results = run([Case("a", lambda: [idle])], "--profile")
    assert status == 0
    assert rows(results)["idle"]["device_us"] == 0


def test_device_time_counts_overlapping_kernels_once():
    spans = [
        (0, 4000, "fusion_1"),
        (1000, 1000, "copy"),
        (3000, 3000, "fusion_2"),
        (9000, 2000, "a"),
    ]
    summary = device_trace.summarize([device_trace.Event(*span) for span in spans], calls=2)
    assert summary["device_us"] == 4
    assert summary["top_kernels"][0] == {"name": "fusion", "us": 3.5, "count": 1}


def test_stopwatch_leaves_out_the_cost_of_filling_the_pipeline(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(timing, "time", clock)

    def run(calls):
        clock.now += 0.003 + 0.01 * calls

    stopwatch = timing.Stopwatch(run, lap_seconds=0.06)
    stopwatch.lap()
    assert stopwatch.seconds_per_call() == pytest.approx([0.01])


def test_stopwatch_is_not_misled_by_a_slow_first_call(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(timing, "time", clock)

    def run(calls):
        clock.now += 0.001 * calls if clock.now else 1.0

    assert timing.Stopwatch(run, lap_seconds=0.06).calls >= 60


@pytest.mark.parametrize("per_call", [0.005, 0.05])
def test_stopwatch_leaves_out_the_cost_of_taking_over(monkeypatch, per_call):
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now, last=None)
    monkeypatch.setattr(timing, "time", clock)

    def run(name, calls):
        clock.now += per_call * calls + (0.01 if clock.last != name else 0)
        clock.last = name

    stopwatches = [timing.Stopwatch(functools.partial(run, name), 0.03) for name in "ab"]
    for stopwatch in stopwatches:
        stopwatch.lap()
    assert [s.seconds_per_call()[0] for s in stopwatches] == pytest.approx([per_call] * 2)


def test_distance_sees_small_leaves_and_other_shapes():
    assert agreement.distance([X, np.ones(1)], [X, np.zeros(1)]) == 1
    assert agreement.distance([X], [X.reshape(2, -1)]) == math.inf
    assert agreement.distance([], []) == math.inf
