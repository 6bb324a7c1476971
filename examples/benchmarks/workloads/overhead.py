"""What jaxopt_fuse itself costs on the host: per call, and per leaf on first use."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import optax

import jaxopt_fuse as jf
from examples.benchmarks import agreement, data, lineups
from examples.benchmarks.case import Case, Contender, Peer, Runner
from examples.benchmarks.workloads.update import update_with

_MOMENTUM = optax.sgd(0.1, momentum=0.9)


def cases(tiny: bool) -> Iterator[Case]:
    """The cost of a call; then of tracing, and of a first use, for trees of growing size."""
    yield Case("call", partial(_call_contenders, 4 if tiny else 192))
    for leaves in (4, 8) if tiny else (500, 1500, 5000):
        yield Case(f"trace/{leaves}-leaves", partial(_trace_contenders, leaves), laps=2)
    for leaves in (4,) if tiny else (300, 1000, 3000):
        yield Case(f"first-use/{leaves}", partial(_first_use_contenders, leaves), laps=2)


def _tree(leaves: int) -> dict[str, Any]:
    return {f"leaf_{i}": data.normal((2, 1 + i % 4), seed=i) for i in range(leaves)}


def _call_contenders(leaves: int) -> list[Contender]:
    """The device has next to nothing to do. The first two rows run the same program on the same
    buffers, so the difference between them is the wrapper's."""
    params = _tree(leaves)

    def decay(state: Any) -> tuple[Any]:
        return (jax.tree.map(lambda leaf: leaf - 1e-6 * leaf, state),)

    def result(output: Any) -> Any:
        return agreement.change(output[0], params)

    donated, packed, plain = lineups.stateful(decay, dict, (params,), result)
    return [
        replace(packed, name="jax.jit packed", fn=donated.fn),
        replace(packed, fn=jf.jit(lineups.fresh(decay), donate_argnums=0)),
        replace(plain, fn=jf.jit(lineups.fresh(decay), donate_argnums=0)),
        replace(donated, fn=lineups.donating(decay)),
    ]


def _trace_contenders(leaves: int) -> list[Peer]:
    """Here one call is one trace and lowering of a momentum update; XLA compiles nothing."""
    step, init = update_with(_MOMENTUM)

    def start(jit: Callable[..., Any], store: Callable[[Any], Any]) -> Runner:
        params = _tree(leaves)
        state = jax.eval_shape(lambda params: store(init(params)), params)

        def run(calls: int) -> None:
            for _ in range(calls):
                jit(lineups.fresh(step)).lower(state, params)

        return Runner(run)

    return [
        Peer("jax.jit donated", partial(start, lineups.donating, tuple)),
        Peer("jf.jit packed", partial(start, jf.jit, jf.pack)),
        Peer("jf.jit plain", partial(start, jf.jit, tuple)),
    ]


def _first_use_contenders(leaves: int) -> list[Peer]:
    """AdamW state for that many parameters. Each call starts with nothing traced or compiled."""
    step, init = update_with(optax.adamw(0.1))

    def start(use: Callable[[Any, Any], Any]) -> Runner:
        state = init(jax.device_put(_tree(leaves)))
        packed = jf.pack(state)

        def run(calls: int) -> None:
            for _ in range(calls):
                jax.clear_caches()
                jax.block_until_ready(use(state, packed))

        return Runner(run)

    def first_call(state: Any, packed: Any) -> Any:
        return jf.jit(lineups.fresh(step))(jf.snapshot(packed), state[0])

    return [
        Peer("jf.pack", partial(start, lambda state, _: jf.pack(state))),
        Peer("jf.unpack", partial(start, lambda _, packed: jf.unpack(packed))),
        Peer("jf.jit packed", partial(start, first_call)),
    ]
