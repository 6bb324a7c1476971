import json

import pytest

from examples.benchmarks import chart


def results(folder, name, speedup, device="a GPU"):
    rows = [
        {"name": "jax.jit donated", "speedup": 1.0},
        {"name": "jf.jit packed", "speedup": speedup},
    ]
    case = {"workload": "step", "case": "gpt2", "contenders": rows}
    (folder / name).write_text(json.dumps({"device": device, "cases": [case]}))
    return folder / name


def test_the_latest_measurement_is_drawn(tmp_path):
    paths = [results(tmp_path, "old", 3.0), results(tmp_path, "new", 1.5)]
    speedups, devices = chart.read_speedups(paths)
    (axes,) = chart.draw(speedups, *devices).axes
    assert [bar.get_width() for bar in axes.patches] == [1.5]


def test_devices_are_not_mixed(tmp_path, capsys):
    with pytest.raises(SystemExit):
        chart.main([str(results(tmp_path, "a", 2.0)), str(results(tmp_path, "b", 2.0, "another"))])
    assert "different devices" in capsys.readouterr().err
