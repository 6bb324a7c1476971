import json

import pytest

from examples.benchmarks import chart


def results(speedup, device="a GPU", case="gpt2", **facts):
    rows = [
        {"name": "jax.jit donated", "wall_us": speedup, "speedup": 1.0},
        {"name": "jf.jit packed", "wall_us": 1.0, "speedup": speedup, **facts},
    ]
    return {"device": device, "cases": [{"workload": "step", "case": case, "contenders": rows}]}


def test_the_latest_measurement_is_drawn_with_its_device():
    runs = [results(3.0), results(1.5), results(0.9, "another", "deep-mlp")]
    (axes,) = chart.draw_bars(chart.find_bars(runs)).axes
    ends = {bars.get_label(): [x.get_x() + x.get_width() for x in bars] for bars in axes.containers}
    assert ends == {"a GPU": [1.5], "another": [0.9]}
    assert axes.get_xlim()[0] < 0.9


def test_the_files_of_one_device_can_be_read_and_drawn(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(results(1.5)))
    speedups, devices = chart.read_speedups([tmp_path / "a.json"])
    (axes,) = chart.draw(speedups, *devices).axes
    assert [bar.get_x() + bar.get_width() for bar in axes.patches] == [1.5]


def test_a_result_that_disagrees_has_no_bar(tmp_path, capsys):
    (tmp_path / "a.json").write_text(json.dumps(results(2.0, agrees=False)))
    with pytest.raises(SystemExit):
        chart.main([str(tmp_path / "a.json"), "--output", str(tmp_path / "chart.png")])
    assert "none of the chart's cases" in capsys.readouterr().err
