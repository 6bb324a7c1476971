import jax
import pytest


def test_a_profile_of_100_logged_steps_shows_one_copy_to_the_host():
    if jax.default_backend() != "gpu":
        pytest.skip("on CPU, reading an array copies nothing")
    from examples.benchmarks.workloads.metric_log import copies_to_host

    assert copies_to_host(tiny=True) == {
        "float(loss) on every step": 100,
        "no logging": 0,
        "MetricLog, four metrics": 1,
    }
