"""A rollout of a policy and an adaptive solver, each batched by `vmap` and by hand."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from examples.benchmarks import data, lineups
from examples.benchmarks.case import Case, Contender
from examples.models.scans import FORMS
from examples.models.simulations import cart_pole, van_der_pol

HIDDEN = 32


def cases(tiny: bool) -> Iterator[Case]:
    """2,048 players for 1,000 steps, and 4,096 oscillators for ten units of time."""
    players, steps = (3, 20) if tiny else (2048, 1000)
    for form in FORMS:
        yield Case(f"cart-pole/{form}", partial(rollouts, players, steps, form), 0.02, steps=steps)
    size = (3, 0.5) if tiny else (4096, 10.0)
    for form in FORMS:
        yield Case(f"van-der-pol/{form}", partial(oscillators, *size, form))


def rollouts(players: int, steps: int, form: str = "vmap") -> list[Contender]:
    """One rounding can change an action and all that follows, so only the means are compared."""
    policy = data.normal((4, HIDDEN)), data.normal((HIDDEN,)) / 10, data.normal((HIDDEN, 2)) / 10
    keys = np.arange(2 * players, dtype=np.uint32).reshape(players, 2)
    play: Any = jax.vmap(partial(cart_pole, steps=steps), (None, 0))
    if form != "vmap":
        play, keys = partial(cart_pole, steps=steps, players=(players,)), keys[0]
    return lineups.stateless(play, (policy, keys), lambda result: jax.tree.map(np.mean, result))


def oscillators(count: int, duration: float, form: str = "vmap") -> list[Contender]:
    """The stiffer an oscillator, the more steps it takes."""
    dampings = np.linspace(0.5, 4, count, dtype=np.float32)
    solve = partial(van_der_pol, duration=duration)
    return lineups.stateless(jax.vmap(solve) if form == "vmap" else solve, (dampings,))
