import functools
import gc
import signal
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxopt_fuse as jf
from jaxopt_fuse._host import window


@functools.partial(jax.jit, donate_argnums=0)
def advance(count):
    return count + 1


def count_to(log, steps):
    count = jnp.zeros((), jnp.int32)
    for _ in range(steps):
        log.add({"count": count})
        count = advance(count)


@pytest.fixture
def transfers(monkeypatch):
    """The identity of each array that is sent to the host."""
    array_type, sent = type(jnp.zeros(())), []
    send = array_type.copy_to_host_async
    monkeypatch.setattr(array_type, "copy_to_host_async", lambda x: (sent.append(id(x)), send(x)))
    return sent


def test_mixed_dtypes_and_nesting_arrive_bit_for_bit_in_one_transfer(transfers, strict):
    values = np.array([[0.1, -0.0, np.nan], [np.inf, 3.0, 1e-4]])
    expected = {
        "f32": values.astype(np.float32),
        "half/f16": values[:, 0].astype(np.float16),
        "half/bf16": values.astype(jnp.bfloat16),
        "ints/0": np.array([2**31 - 1, -(2**24) - 1], np.int32),
        "ints/1": np.array([[[-3]], [[4]]], np.int8),
        "flag": np.array([True, False]),
        "complex": np.array([[1 + 2j, 3j], [-1j, 5]], np.complex64),
        "empty": np.zeros((2, 0), np.float32),
    }
    with jf.MetricLog() as log:
        for step in range(2):
            row = {name: jnp.asarray(column[step]) for name, column in expected.items()}
            row["half"] = {"f16": row.pop("half/f16"), "bf16": row.pop("half/bf16")}
            row["ints"] = [row.pop("ints/0"), row.pop("ints/1")]
            log.add(row)
    assert len(transfers) == 1
    assert log.history.keys() == expected.keys()
    for name, column in log.history.items():
        assert (column.dtype, column.shape) == (expected[name].dtype, expected[name].shape)
        assert column.tobytes() == expected[name].tobytes()


def test_64_bit_values_keep_every_bit(x64):
    with jf.MetricLog() as log:
        log.add({"f": jnp.float64(1 + 2**-50), "i": jnp.int64(2**60 + 1)})
    assert log.history["f"][0] == 1 + 2**-50
    assert log.history["i"][0] == 2**60 + 1


def test_host_values_are_copied_and_never_reach_a_device(transfers):
    reused = np.zeros(2)
    with jf.MetricLog(every=2) as log:
        for step in range(3):
            reused[:] = step
            log.add({"step": step, "reused": reused})
    assert not transfers
    assert log.history["step"].tolist() == [0, 1, 2]
    assert log.history["reused"].tolist() == [[0, 0], [1, 1], [2, 2]]


def test_a_python_number_may_become_an_array():
    with jf.MetricLog() as log:
        for value in (0, jnp.int32(1), jnp.float32(2.5)):
            log.add(value)
    assert log.history["value"].tolist() == [0, 1, 2.5]


def test_values_survive_donation_and_each_window_is_one_transfer(transfers):
    flushed = []
    with jf.MetricLog(every=300, on_flush=flushed.append) as log:
        count_to(log, 700)
    assert len(transfers) == 3
    assert [len(rows["count"]) for rows in flushed] == [300, 300, 100]
    assert np.concatenate([rows["count"] for rows in flushed]).tolist() == list(range(700))
    assert log.history["count"].tolist() == list(range(700))


def test_logging_does_not_prevent_donation():
    count = jnp.zeros((), jnp.int32)
    with jf.MetricLog(every=1) as log:
        log.add(count)
        advance(count)
    assert count.is_deleted()


def test_nothing_compiles_after_the_first_step(caplog):
    with jf.MetricLog(every=7) as log:
        with jax.log_compiles():
            count_to(log, 2)
            assert "_write_row" in caplog.text
            caplog.clear()
            count_to(log, 30)
            log.flush()
        assert "Compiling" not in caplog.text


def test_add_returns_while_the_step_is_still_running():
    @jax.jit
    def slow(x, steps):
        return jax.lax.fori_loop(0, steps, lambda _, x: jnp.tanh(x @ x), x).sum()

    # A GPU runs a data-dependent loop before the call returns, so this one is on the CPU.
    x, flushed = jax.device_put(np.ones((256, 256), np.float32), jax.devices("cpu")[0]), []
    with jf.MetricLog(every=2, on_flush=flushed.append) as log:
        log.add(slow(x, 0))
        log.flush()
        loss = slow(x, 1000)
        for _ in range(5):
            log.add(loss)
        assert not loss.is_ready()
        assert len(flushed) == 1
    assert len(log.history["value"]) == 6


def test_rows_are_delivered_by_a_later_add_and_on_flush_may_read_history():
    seen = []
    log = jf.MetricLog(every=2, on_flush=lambda rows: seen.append(len(log.history["count"])))
    count_to(log, 2)
    jax.block_until_ready([x for x in jax.live_arrays() if x.dtype == np.uint8])
    count_to(log, 1)
    assert seen == [2]
    assert len(log.history["count"]) == 2
    log.flush()
    log.flush()
    assert seen == [2, 3]


def test_on_flush_cannot_change_the_history():
    with jf.MetricLog(on_flush=lambda rows: rows.pop("count").fill(-1)) as log:
        count_to(log, 2)
    assert log.history["count"].tolist() == [0, 1]


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_leaving_on_an_exception_flushes(error):
    flushed = []
    with pytest.raises(error), jf.MetricLog(on_flush=flushed.append) as log:
        count_to(log, 3)
        raise error
    assert flushed[0]["count"].tolist() == [0, 1, 2]


def test_a_failing_last_flush_does_not_hide_the_first_error():
    with pytest.raises(KeyError) as caught, jf.MetricLog(on_flush=lambda rows: 1 / 0) as log:
        log.add(1)
        raise KeyError
    assert "ZeroDivisionError" in caught.value.__notes__[0]
    with pytest.raises(ZeroDivisionError), log:
        log.add(2)


def test_ctrl_c_in_the_middle_of_add_loses_no_earlier_step():
    value = jnp.float32(1)
    with jf.MetricLog(every=500) as log:
        log.add(value)
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for _ in range(20):
            added = 0
            with pytest.raises(KeyboardInterrupt), jf.MetricLog(every=500) as log:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.002, 1.0)
                while True:
                    log.add(value)
                    added += 1
            assert log.history.get("value", np.zeros(0)).sum() in (added, added + 1)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def test_device_memory_stays_flat_over_100_000_steps():
    def live_bytes():
        log.flush()
        gc.collect()
        return sum(x.nbytes for x in jax.live_arrays())

    with jf.MetricLog() as log:
        count_to(log, 1_000)
        early = live_bytes()
        count_to(log, 99_000)
        assert len(log._in_flight) <= 2
        assert live_bytes() <= early
    assert len(log.history["count"]) == 100_000


def test_large_metrics_are_sent_early(monkeypatch, transfers):
    monkeypatch.setattr(window, "MAX_WINDOW_BYTES", 8)
    with jf.MetricLog(every=10**9) as log:
        count_to(log, 5)
    assert len(transfers) == 3


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_replicated_partitioned_and_stray_metrics(axis_type, transfers):
    devices = jax.devices("cpu")
    mesh = Mesh(np.array(devices), ("x",), axis_types=(axis_type,))
    metrics = {
        "replicated": jax.device_put(np.float32(2), NamedSharding(mesh, P())),
        "rows": jax.device_put(np.arange(8, dtype=np.int32), NamedSharding(mesh, P("x"))),
        "stray": jax.device_put(np.float32(5), devices[3]),
    }
    with jf.MetricLog() as log:
        log.add(metrics)
        with jax.set_mesh(mesh):
            log.add(metrics)
    assert len(transfers) == 1
    for name, value in metrics.items():
        np.testing.assert_array_equal(log.history[name], [value, value])


def test_a_stuck_scale_warns_once_and_other_uses_of_the_word_do_not():
    with warnings.catch_warnings(record=True) as caught, jf.MetricLog(every=1) as log:
        warnings.simplefilter("always")
        for step, stuck in enumerate([False, False, True, True]):
            log.add({"robot": {"stuck": True}, "amp": {"stuck": stuck, "total_skipped": step}})
            log.flush()
            assert len(caught) == (step >= 2)
    assert "loss scale is stuck" in str(caught[0].message)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("every", [0, -1, 2.5, True, None])
def test_bad_every(every):
    with pytest.raises(ValueError, match="`every`"):
        jf.MetricLog(every)


def test_a_metric_may_appear_on_only_some_steps():
    seen = []

    def note(rows):
        seen.append({name: log.steps[name][-len(x) :].tolist() for name, x in rows.items()})

    with jf.MetricLog(every=4, on_flush=note) as log:
        for step in range(9):
            val = {"val": {"loss": jnp.float32(-step)}} if step in (1, 2, 8) else {}
            log.add({"loss": None if step == 5 else jnp.float32(step), **val})
    assert log.history["loss"].tolist() == log.steps["loss"].tolist() == [0, 1, 2, 3, 4, 6, 7, 8]
    assert log.history["val/loss"].tolist() == [-1, -2, -8]
    assert log.steps["val/loss"].tolist() == [1, 2, 8]
    assert seen == [
        {"loss": [0, 1, 2, 3], "val/loss": [1, 2]},
        {"loss": [4, 6, 7]},
        {"loss": [8], "val/loss": [8]},
    ]


def test_an_occasional_metric_keeps_its_shape():
    log = jf.MetricLog()
    log.add({"val": jnp.ones(2)}), log.add({"loss": 1.0})
    with pytest.raises(ValueError, match=r"'val' had shape \(2,\)"):
        log.add({"val": jnp.ones(3)})


def test_bad_metrics_are_named_and_leave_the_log_usable():
    with pytest.raises(TypeError, match="`on_flush`"):
        jf.MetricLog(on_flush=3)
    with jf.MetricLog() as log:
        log.add({"a": jnp.ones(2)})
        for metrics, error, message in [
            ({"a": jnp.ones(3)}, ValueError, r"'a' had shape \(2,\)"),
            ({"a": "text"}, TypeError, "'a' is a str"),
            ({"a": jax.random.key(0)}, TypeError, "key_data"),
            ({"a": jnp.ones(2, jnp.int4)}, TypeError, "8 bits"),
            ({"a/b": 1, "a": {"b": 2}}, ValueError, "both be called 'a/b'"),
        ]:
            with pytest.raises(error, match=message):
                log.add(metrics)
        with pytest.raises(TypeError, match="Return the metrics"):
            jax.jit(log.add)({"a": jnp.ones(2)})
        log.add({"a": jnp.ones(2)})
    assert log.history["a"].shape == (2, 2)
