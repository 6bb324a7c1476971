import logging
import pickle
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import block_until_ready, device_get, effects_barrier

import jaxopt_fuse as jf

READS = [
    ("float", lambda x: float(x)),
    ("int", lambda x: int(x)),
    ("int", lambda x: range(x)),
    ("bool", lambda x: 1 if x > 0 else 2),
    ("item", lambda x: x.item()),
    ("tolist", lambda x: x.tolist()),
    ("print", lambda x: print(x)),
    ("print", lambda x: f"{x:4d}"),
    ("print", lambda x: str({"loss": x})),
    ("print", lambda x: logging.makeLogRecord({"msg": "%s", "args": (x,)}).getMessage()),
    ("device_get", lambda x: jax.device_get({"a": x, "b": x})),
    ("block_until_ready", lambda x: x.block_until_ready()),
    ("block_until_ready", lambda x: jax.block_until_ready([x, x])),
    ("block_until_ready", lambda x: block_until_ready([x, x])),
    ("device_get", lambda x: device_get(x=[x, x])),
    ("effects_barrier", lambda x: effects_barrier()),
    ("asarray", lambda x: np.asarray(x)),
    ("asarray", lambda x: np.array(x.astype(jnp.bfloat16))),
    ("pickle", lambda x: pickle.loads(pickle.dumps(x))),
]


@pytest.mark.parametrize(("kind", "read"), READS)
def test_each_read_is_listed_once_with_the_users_line(kind, read):
    x = jnp.int32(3)
    with jf.find_syncs() as syncs:
        result = read(x)
    assert syncs == [(kind, __file__, read.__code__.co_firstlineno)]
    assert str(result) == str(read(x))


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x[x > 1],
        lambda x: x[None][:, x > 1],
        lambda x: x.at[x > 1].get(),
        lambda x: jnp.nonzero(x),
        lambda x: jnp.unique(x),
    ],
)
def test_a_result_whose_shape_depends_on_values_is_a_wait(read):
    x = jnp.arange(4)
    with jf.find_syncs() as syncs:
        read(x)
    assert {sync.line for sync in syncs} == {read.__code__.co_firstlineno}


def test_a_loop_that_never_waits_lists_nothing():
    step = jax.jit(lambda x: jax.block_until_ready(x + 1))
    with jf.find_syncs() as syncs, jf.MetricLog(every=2) as log:
        x = jnp.zeros(3)
        for _ in range(5):
            x = step(x)
            log.add({"x": x, "rows": x.shape[0]})
        jax.device_get(np.ones(2)), np.asarray([1, 2]), x[jnp.arange(2)], x[np.arange(3) > 0]
    assert str(syncs) == "no host reads"


def test_printing_counts_each_line():
    with jf.find_syncs() as syncs:
        for _ in range(3):
            float(jnp.ones(()))
    assert str(syncs).strip() == f"3 x {__file__}:{syncs[0].line}: float in `float(jnp.ones(()))`"


def test_nothing_stays_wrapped_even_after_an_error():
    def attributes():
        return dict(vars(type(jnp.ones(())))), np.asarray, block_until_ready.__code__

    before = attributes()
    with pytest.raises(TypeError), jf.find_syncs():
        assert attributes() != before
        float(jnp.ones(2))
    assert attributes() == before


def test_blocks_nest_and_ignore_other_threads():
    x = jnp.ones(())
    with jf.find_syncs() as outer:
        with jf.find_syncs() as inner:
            float(x)
            thread = threading.Thread(target=x.item)
            thread.start()
            thread.join()
        int(x)
    assert [sync.kind for sync in inner] == ["float"]
    assert [sync.kind for sync in outer] == ["float", "int"]
