"""The contenders that most cases share: one function under `jax.jit` and under `jf.jit`."""

from collections.abc import Callable
from typing import Any

import jax

import jaxopt_fuse as jf
from examples.benchmarks.case import Args, Contender, whole_output


def fresh(fun: Callable[..., Any]) -> Callable[..., Any]:
    """`fun` under a new identity, so that no contender finds another's trace in JAX's cache."""

    def call(*args: Any) -> Any:
        return fun(*args)

    return call


def stateless(
    fun: Callable[..., Any], args: Args, result: Callable[[Any], Any] = whole_output
) -> list[Contender]:
    """Contenders for a function that is called on the same arguments each time."""
    return [
        Contender("jax.jit", jax.jit(fresh(fun)), args, result=result),
        Contender("jf.jit", jf.jit(fresh(fun)), args, result=result),
    ]


def stateful(
    step: Callable[..., Args], init: Callable[[Any], Any], args: Args, result: Callable[[Any], Any]
) -> list[Contender]:
    """Contenders for `state, *outputs = step(state, *inputs)`, starting from `init(args[0])`."""

    def packed_init(variables: Any) -> Any:
        return jf.pack(init(variables))

    plain, packed = starting_from(init), starting_from(packed_init)
    return [
        Contender("jax.jit donated", donating(step), args, plain, carry=1, result=result),
        Contender("jf.jit packed", jf.jit(fresh(step)), args, packed, carry=1, result=result),
        Contender("jf.jit plain", jf.jit(fresh(step)), args, plain, carry=1, result=result),
    ]


def donating(step: Callable[..., Args]) -> Any:
    """The baseline: `jax.jit` with the state donated by hand."""
    return jax.jit(fresh(step), donate_argnums=0)


def starting_from(init: Callable[[Any], Any]) -> Callable[..., Args]:
    """A `Contender.setup` that builds the state from the first argument."""
    return lambda variables, *inputs: (init(variables), *inputs)
