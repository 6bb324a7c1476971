"""From a measurement to the manual."""

import re
import shlex
import shutil

import jax
import pytest

pytest.importorskip("flax")

from examples.benchmarks import chart, cli, device_trace, measure, publish
from examples.benchmarks.manual import results as files
from examples.benchmarks.manual import waves
from examples.benchmarks.manual.sections import SECTIONS
from examples.benchmarks.workloads import scans

PAGE = (files.DOCS / "benchmarks.md").read_text(encoding="utf-8")


def test_each_table_is_what_its_results_give():
    measured = publish.read_results(files.DOCS / "results")
    assert publish.rewrite(PAGE, measured) == PAGE, "run python -m examples.benchmarks.publish"
    assert not [name for name, results in measured.items() if results["tiny"]]
    assert re.findall(r"<!-- (\w+) (\w+) -->", PAGE) == [
        (edge, name) for name in SECTIONS for edge in ("begin", "end")
    ]


def test_the_readme_quotes_only_published_speedups():
    readme = (files.DOCS.parent / "README.md").read_text(encoding="utf-8")
    assert publish.unsupported_figures(readme, PAGE) == []
    assert publish.unsupported_figures("2.6x, 21x and 1.1x", "2.6x 221x 11.1x") == ["1.1x", "21x"]


def test_the_sections_cover_every_workload_and_bar():
    parse = cli.make_parser().parse_args
    cases = {
        name for x in SECTIONS.values() for name in cli.select(parse(shlex.split(x.arguments)))
    }
    assert {name.partition("/")[0] for name in cases} == set(cli.workload_names())
    assert {case for case, _ in chart.BARS.values()} <= cases
    assert set(cli.select(parse(["mask", "scans", "simulations", "cells"]))) <= cases


def test_a_measured_section_replaces_its_own_text_and_no_other(tmp_path, capfd):
    shutil.copy(files.DOCS / "benchmarks.md", tmp_path)
    flags = ["--tiny", "--case", "last forward", "--output", str(tmp_path / "results")]
    status = measure.main(["sequence_ops", *flags, "--profile", "forward: jf."])
    assert status == 1  # since the other cases are missing
    assert re.findall(r"(\S+): [\d.]+ us in", capfd.readouterr().out) == ["jf.sequence_last"]
    publish.main(["--docs", str(tmp_path)])

    page = (tmp_path / "benchmarks.md").read_text(encoding="utf-8")
    before, section, after = re.split(r"<!-- \w+ sequence_ops -->", page)
    assert [before, after] == re.split(r"<!-- \w+ sequence_ops -->", PAGE)[::2]
    assert re.search(r"\| `sequence_last` \| [\d.,]+ / [\d.,]+ \|", section)
    assert SECTIONS["sequence_ops"].arguments in section and jax.__version__ in section
    assert "- mask/sum forward: not measured" in section


@pytest.fixture
def measure_with(monkeypatch, tmp_path):
    """Measures `transformers` with made-up outcomes; gives the status, jobs and saved cases."""

    def run(outcomes, *flags):
        started = []

        def pretend(jobs, *limits):
            started.extend(n for _, n in jobs)
            return [(("transformers", n), outcome) for n, outcome in outcomes]

        monkeypatch.setattr(waves, "run", pretend)
        status = measure.main(["transformers", "--tiny", "--output", str(tmp_path), *flags])
        return status, started, files.load(tmp_path / "transformers.json")["cases"]

    return run


def record(workload, case, rows, **facts):
    """`rows` gives each contender's time, or else all that is known of it."""
    baseline = next(iter(rows.values()))
    contenders = [
        {"name": name, **x} if isinstance(x, dict) else {"name": name, **timed(x, baseline)}
        for name, x in rows.items()
    ]
    return {"workload": workload, "case": case, "contenders": contenders, **facts}


def timed(us, baseline, **facts):
    return {"wall_us": us, "speedup": baseline / us, **facts}


def test_resuming_measures_only_what_is_incomplete(measure_with, tmp_path):
    gpt, bert = (record("transformers", name, {"jax.jit": 2.0}) for name in ("gpt", "bert"))
    status, started, cases = measure_with([(0, gpt), (1, bert), (1, waves.Failure("crashed"))])
    assert (status, started, cases) == (1, [0, 1], [gpt, {**bert, "failure": "crashed"}])
    assert measure_with([(1, bert)], "--resume", str(tmp_path)) == (0, [1], [gpt, bert])

    path = tmp_path / "transformers.json"
    files.save({**files.load(path), "device": "another card"}, path)
    assert measure_with([(1, bert)], "--resume", str(tmp_path))[:2] == (1, [0, 1])


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["mask", "--tiny"], "--output"),
        (["cells", "cpu"], "is measured on a"),
        (["cells", "--tiny", "--output", "unused", "--case", "z"], "no case"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_measured(flags, advice, capsys):
    with pytest.raises(SystemExit, match="2"):
        measure.main(flags)
    assert advice in capsys.readouterr().err


def lines(section, *cases):
    return "\n".join(SECTIONS[section].tables({"cases": cases})).splitlines()


def test_only_figures_that_agree_with_a_sound_baseline_are_shown():
    graph, broken = "torch CUDA graph", {"failure": "KeyError"}
    ours = {"name": "jf.jit", **timed(2000, 2000)}
    assert lines(
        "cells",
        record("cells", "lstm/float32/8x4x2", {"jax.jit": 9000, "jf.jit": 2000, graph: 2500}),
        record("cells", "gru", {"jax.jit": 9000, "jf.jit": ours | {"agrees": False}, graph: 10}),
        record("cells", "relu", {"jax.jit": broken, "jf.jit": ours, graph: {"skipped": "absent"}}),
    ) == [
        "| Case | `jax.jit` | `jf.jit` | cuDNN as a CUDA graph | Share of its time |",
        "| --- | --: | --: | --: | --: |",
        "| LSTM, float32, 8 x 4 x 2 | 9,000 | 2,000 (4.5x) | 2,500 | 0.80 |",
        "| GRU | 9,000 | failed | 10.0 | |",
        "| ReLU RNN | failed | failed | | |",
    ]


def test_a_scan_has_its_floor_and_the_time_per_step_of_each_kernel():
    forward, backward = "loop_0123456789ab", "loop_000000000000"
    spans = [(9, 300e3, backward), (0, 50e3, forward), (5, 900e3, "loop_add_fusion")]
    profile = device_trace.summarize([device_trace.Event(*span) for span in spans], calls=1)
    ours = timed(400, 8000, **profile)
    mapped = record("scans", "a/vmap", {"jax.jit": 8000, "jf.jit": ours}, steps=100, floor_us=250)
    by_hand = record("scans", "a/batched", {"jax.jit": 900, "jf.jit": 300})
    assert (
        lines("scans", mapped, by_hand)[2]
        == "| `a` | 8,000 | 400 (20x) | 3.00x | 250 | 0.50, 3.0 |"
    )


@pytest.mark.parametrize(("name", "arrays"), [("gae", 3), ("linear", 6), ("spiking", 3)])
def test_the_floor_of_a_scan_counts_its_inputs_once_for_each_pass(name, arrays):
    first, *_ = scans.WORKLOADS[name].shapes()
    assert scans.bytes_moved(name, tiny=False) == arrays * 4 * first.size


def test_attention_is_compared_with_the_call_that_it_wraps():
    times = {"dense mask": 900, "jf.sequence_attention": 120, "bare cuDNN with lengths": 100}
    assert "1.20 times" in lines("sequence_attention", record("mask", "attention", times))[-1]


def test_work_that_grows_with_the_leaves_is_shown_in_seconds():
    call, trace = record("", "call", {"a": 15}), record("", "trace/9-leaves", {"a": 25e5})
    shown = lines("overhead", call, trace)
    assert shown[2:] == [
        "| a | 15.0 |",
        "| Case | a, s |",
        "| --- | --: |",
        "| Trace, 9 leaves | 2.5 |",
    ]


def test_a_saved_failure_holds_no_path(tmp_path):
    failed = record("a", "b", {"c": {"failure": "OSError: /somewhere/x"}})
    files.save({"device": "cpu", "cases": [failed]}, tmp_path / "a.json")
    assert files.faults(*files.load(tmp_path / "a.json")["cases"]) == ["a/b, c: OSError"]
