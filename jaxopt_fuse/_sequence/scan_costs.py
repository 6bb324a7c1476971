"""Find what reverse mode would keep of a `scan` that has not been differentiated yet."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_fuse._ir import result_types
from jaxopt_fuse._passes.budget.estimate import count_bytes, loop_costs, working_bytes
from jaxopt_fuse._passes.budget.plan import Costs, Plan, choose_plan


def scan_costs(
    step: Callable[..., Any], init: Any, xs: Any, length: int, *, is_moved: bool
) -> Costs:
    """Return the costs of the loop, supposing that every float it reads gets a gradient.

    `is_moved` says that its inputs and outputs are reordered copies of the caller's.
    """
    x = result_types(lambda: jax.tree.map(lambda leaf: leaf[0], xs))
    traced = jax.make_jaxpr(step)(init, x)
    carry = traced.in_avals[: len(jax.tree.leaves(init))]
    consts = [jax.typeof(const) for const in traced.consts]
    inputs = count_bytes(traced.in_avals[len(carry) :])
    outputs = count_bytes(traced.out_avals[len(carry) :])
    try:
        residuals, working = _reverse_mode_bytes(traced, len(carry))
    except (NotImplementedError, TypeError, ValueError):
        # Some input has no reverse-mode derivative, which is fine if the caller asks for none.
        residuals = working = 2 * working_bytes(traced.jaxpr) + count_bytes(carry)
    slices = 2 * (inputs + outputs)  # each comes with its gradient
    costs = loop_costs(
        length,
        residuals=residuals,
        carry=count_bytes(carry),
        gradients=count_bytes(filter(_is_inexact, [*consts, *carry])),
        slices=slices,
        stacked=2 * outputs + (slices if is_moved else 0),
        working=working,
    )
    # The gradient of `xs` is put together from those of the full blocks and the short one.
    return dataclasses.replace(costs, uneven=count_bytes(filter(_is_inexact, jax.tree.leaves(x))))


def sqrt_plan(costs: Costs, min_depth: int) -> Plan:
    """Return the plan for "sqrt". With no bound to keep, it ignores a copy that may not occur."""
    return choose_plan(dataclasses.replace(costs, uneven=0), "sqrt", min_depth=min_depth) or ()


def _reverse_mode_bytes(traced: Any, num_carry: int) -> tuple[int, int]:
    """Return the bytes that one step keeps for its backward pass, and that both passes compute."""
    arguments = (traced.consts, traced.in_avals[:num_carry], traced.in_avals[num_carry:])

    def step(consts: Any, carry: Any, x: Any) -> tuple[Any, Any]:
        results = jax.core.eval_jaxpr(traced.jaxpr, consts, *carry, *x)
        return results[:num_carry], results[num_carry:]

    def there_and_back(*arguments: Any) -> Any:
        results, pullback = jax.vjp(step, *arguments)
        return pullback(results)

    def kept(steps: int) -> int:
        def pullback(consts: Any, carry: Any, x: Any) -> Any:
            xs = [lax.broadcast(leaf, (steps,)) for leaf in x]
            return jax.vjp(loop, consts, carry, xs)[1]

        def loop(consts: Any, carry: Any, xs: Any) -> Any:
            return lax.scan(lambda carry, x: step(consts, carry, x), carry, xs, steps)

        return count_bytes(jax.tree.leaves(jax.eval_shape(pullback, *arguments)))

    # The difference leaves out what is kept once for the whole loop, such as the weights.
    return kept(3) - kept(2), working_bytes(jax.make_jaxpr(there_and_back)(*arguments).jaxpr)


def _is_inexact(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, jnp.inexact)
