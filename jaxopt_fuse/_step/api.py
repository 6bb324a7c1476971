"""`jit` and `rewrite`."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, Protocol, TypeVar, overload

import jax

from jaxopt_fuse._packing.api import close_gaps
from jaxopt_fuse._passes.pipeline import DEFAULT_PASSES
from jaxopt_fuse._step.call.programs import shared_programs
from jaxopt_fuse._step.call.signature import Arguments
from jaxopt_fuse._step.call.static import static
from jaxopt_fuse._step.capture import mimic
from jaxopt_fuse._step.jitted import Jitted
from jaxopt_fuse._step.objects.calls import call_with_objects, purify
from jaxopt_fuse._step.objects.freezing import holds_objects, reveal
from jaxopt_fuse._step.options import Options, require_callable
from jaxopt_fuse._step.plan import make_plan
from jaxopt_fuse._step.step import Step

P = ParamSpec("P")
R = TypeVar("R")


class Decorator(Protocol):
    def __call__(self, fun: Callable[P, R], /) -> Jitted[P, R]: ...


@overload
def jit(
    fun: Callable[P, R],
    /,
    *,
    passes: Iterable[str] = ...,
    memory_budget: int | str | None = ...,
    debug: bool = ...,
    target: str | None = ...,
    donate: str | None = ...,
    graph: bool | None = ...,
    graph_updates: bool | None = ...,
    **jax_jit_options: Any,
) -> Jitted[P, R]: ...
@overload
def jit(
    fun: None = None,
    /,
    *,
    passes: Iterable[str] = ...,
    memory_budget: int | str | None = ...,
    debug: bool = ...,
    target: str | None = ...,
    donate: str | None = ...,
    graph: bool | None = ...,
    graph_updates: bool | None = ...,
    **jax_jit_options: Any,
) -> Decorator: ...
def jit(
    fun: Callable[..., Any] | None = None,
    /,
    *,
    passes: Iterable[str] = DEFAULT_PASSES,
    memory_budget: int | str | None = None,
    debug: bool = False,
    target: str | None = None,
    donate: str | None = None,
    graph: bool | None = None,
    graph_updates: bool | None = None,
    **jax_jit_options: Any,
) -> Any:
    """`jax.jit` with rewrites: the same results, in less time and memory.

    The function is traced, rewritten by the `passes`, and compiled by XLA. It sees any `Packed`
    argument as its plain tree, and a result of the same structure and types comes back packed.
    Leaves that are not arrays are static. Flax nnx objects are updated in place, as by `nnx.jit`.

    A train step updates its state in place. It consumes a `Packed`, and plain arrays that it
    returned itself once the caller has been seen to let go of them; an array that the caller made,
    only if a copy would not fit. Take a `snapshot` to keep a state from the middle of a run.

    Args:
      fun: The function. Leave it out to get a decorator.
      passes: Any of "masks", "attention", "loops", "kernels" and "buckets", run in that order.
      memory_budget: "sqrt", or the most bytes of temporary memory that the function may take. Its
        differentiated scans then keep checkpoints, and recompute the steps between them.
      debug: Run the function's own operations one at a time, donate nothing, and name the
        operation and line where an error or the first NaN arises.
      target: What to plan for: None for where the call runs or is lowered, "cpu", "gpu", or a CUDA
        architecture such as "sm_90". It changes the plan, never the result.
      donate: As for `eqx.filter_jit`: "all", "all-except-first", "warn", "warn-except-first" or
        "none". It replaces automatic donation.
      graph: As for `nnx.jit`. If false, nnx objects are trees, which share no variable.
      graph_updates: As for `nnx.jit`. If false, only changes to variables reach the caller.
      **jax_jit_options: Any keyword of `jax.jit`. Giving `donate_argnums` or `donate_argnames`
        replaces automatic donation, so `donate_argnums=()` turns it off.

    Returns:
      A callable with `lower`, `trace`, `eval_shape` and `clear_cache`, as from `jax.jit`.
      Wrappers of one function with the same options share their compiled programs.

    >>> @jf.jit
    ... def step(params, x):
    ...     grads = jax.grad(lambda p: jnp.sum((x @ p["w"] + p["b"]) ** 2))(params)
    ...     return jax.tree.map(lambda p, g: p - 0.25 * g, params, grads)
    >>> params = jf.pack({"w": jnp.ones((2, 1)), "b": jnp.zeros(1)})
    >>> params = step(params, jnp.ones((1, 2)))
    >>> params["b"]
    Array([-1.], dtype=float32)
    """
    options = Options.checked(
        passes, memory_budget, debug, target, donate, graph, graph_updates, **jax_jit_options
    )

    def decorate(fun: Callable[P, R], /) -> Jitted[P, R]:
        require_callable(fun, "jit")
        return Jitted(fun, options, shared_programs(fun, options))

    return decorate if fun is None else decorate(fun)


def rewrite(
    fun: Callable[P, R],
    *,
    passes: Iterable[str] = DEFAULT_PASSES,
    memory_budget: int | str | None = None,
    target: str | None = None,
) -> Callable[P, R]:
    """The rewrites of `jit` alone, for use under your own `jax.jit`, `nnx.jit` or `shard_map`.

    `Packed` trees and nnx objects work as under `jit`. Nothing is compiled, cached or donated, and
    only JAX arrays are traced, so the caller's static arguments stay static.

    Args:
      fun: The function.
      passes: As for `jit`.
      memory_budget: As for `jit`.
      target: As for `jit`.

    >>> decay = jax.jit(jf.rewrite(lambda tree: jax.tree.map(lambda x: x / 2, tree)))
    >>> decay(jf.pack([jnp.ones(1), jnp.ones(2)]))[1]
    Array([0.5, 0.5], dtype=float32)
    """
    require_callable(fun, "rewrite")
    step = Step(fun, Options.checked(passes, memory_budget, target=target))

    @mimic(fun)
    def rewritten(*args: Any, **kwargs: Any) -> Any:
        call = Arguments(args, kwargs)
        if not holds_objects(call.values()):
            return _run_rewritten(step, *args, **kwargs)
        return call_with_objects(step, call, functools.partial(_run_rewritten, purify(step)))

    return rewritten


def _run_rewritten(step: Step, /, *args: Any, **kwargs: Any) -> Any:
    given = Arguments(args, kwargs)
    call = given.map(lambda _, tree: jax.tree.map(_hide_unless_array, close_gaps(tree)))
    context = step.options.context(jax.tree.leaves(call.values()))
    plan = make_plan(step.freezing(), call, step.options.passes, context, donate=False)
    return reveal(plan.run(call))


def _hide_unless_array(leaf: Any) -> Any:
    return leaf if isinstance(leaf, jax.Array | jax.core.Tracer) else static(leaf)
