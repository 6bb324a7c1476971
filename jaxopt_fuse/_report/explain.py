"""`explain`: compile a function with and without `jit`'s help, and compare."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax

from jaxopt_fuse._host.arguments import as_flag
from jaxopt_fuse._packing.api import open_tree, unpacked_shapes
from jaxopt_fuse._packing.buffers import require_alive
from jaxopt_fuse._report import measure as measuring
from jaxopt_fuse._report.advice import advise
from jaxopt_fuse._report.donation import find_donations
from jaxopt_fuse._report.program import Program, with_donation, with_options
from jaxopt_fuse._report.report import Report
from jaxopt_fuse._report.stalls import find_stalls, loop_steps
from jaxopt_fuse._step.api import jit
from jaxopt_fuse._step.branches import advising_statics
from jaxopt_fuse._step.call.signature import Arguments
from jaxopt_fuse._step.jitted import Jitted
from jaxopt_fuse._step.objects.calls import freeze

_FLAGS_THAT_STOP_DONATION = "jax_debug_nans", "jax_debug_infs", "jax_disable_jit"


def explain(fun: Callable[..., Any], /, *args: Any, measure: bool = False, **kwargs: Any) -> Report:
    """Say what `jf.jit` does to a function on these arguments, and what to try next.

    The function is compiled twice: as `jax.jit` would compile it, on unpacked arguments, and as
    `jf.jit` does. Advice may take further compilations. No argument is consumed or changed.

    Args:
        fun: A `jf.jit` function, or any other, which is then explained with the default options.
        *args: Its arguments. Without `measure`, arrays may be `jax.ShapeDtypeStruct`s.
        measure: Also run both versions, to time them and compare their results. Any side effects
            of `fun` then happen many times.
        **kwargs: Its keyword arguments.

    Returns:
        A `Report` of rewrites, costs before and after, donation, stalls and advice. It prints as
        tables, shows as HTML in a notebook, and gives JSON data through `.to_dict()`.

    Raises:
        TypeError: If `fun` is not callable, or an argument is a tracer, or is only a shape
            although `measure` is set.

    Example:
        >>> def step(params, x):
        ...     grads = jax.grad(lambda p: jnp.sum((x @ p["w"] + p["b"]) ** 2))(params)
        ...     return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)
        >>> params = jf.pack({"w": jnp.ones((4, 2)), "b": jnp.zeros(2)})
        >>> report = jf.explain(step, params, jnp.ones((3, 4)))
        >>> report.before.buffers, report.after.buffers, report.donation[0].reused_bytes
        (3, 2, 40)
    """
    measure = as_flag(measure, "measure")
    jitted, call = _as_jitted(fun, Arguments(args, kwargs))
    _check_arguments(jitted, call, measure)
    flags = [name for name in _FLAGS_THAT_STOP_DONATION if getattr(jax.config, name)]
    with jax.debug_nans(False), jax.debug_infs(False), jax.disable_jit(False):
        return _compare(jitted, call, measure, flags)


def _compare(jitted: Jitted[..., Any], call: Arguments, measure: bool, flags: list[str]) -> Report:
    if takes_objects := jitted._takes_objects(call):
        call = freeze(jitted._step, call)
        jitted = cast(Jitted[..., Any], jitted._pure)

    step = jitted._step
    hidden = step.hide_static_leaves(call)
    with advising_statics(hidden, step.signature):
        plan = step.plan(hidden, step.context(hidden), donate=True)
    after = Program(jitted, call)
    before = _baseline(jitted, call, will_run=measure)
    steps = loop_steps(plan.original)
    return Report(
        function=step.name,
        device=after.device,
        rewrites=list(plan.decisions),
        before=before.costs(steps),
        after=after.costs(steps),
        donation=list(find_donations(after, plan)),
        stalls=list(find_stalls(plan.graph)),
        advice=advise(after, plan, flags),
        measurement=measuring.measure(before, after, takes_objects) if measure else None,
    )


def _as_jitted(fun: Any, call: Arguments) -> tuple[Jitted[..., Any], Arguments]:
    if not callable(fun):
        raise TypeError(
            f"explain takes the function, fun, and then its arguments, as in explain(step, state, "
            f"batch); got a {type(fun).__name__} first."
        )
    inner, whole = fun, call
    while isinstance(inner, functools.partial):
        whole = Arguments(inner.args + whole.args, inner.keywords | whole.kwargs)
        inner = inner.func
    if isinstance(getattr(inner, "__func__", None), Jitted):  # a bound method
        inner, whole = inner.__func__, Arguments((inner.__self__, *whole.args), whole.kwargs)
    if not isinstance(inner, Jitted):
        return jit(fun), call
    return with_options(inner, debug=False) if inner._step.options.debug else inner, whole


def _check_arguments(jitted: Jitted[..., Any], call: Arguments, measure: bool) -> None:
    for key, tree in call.items():
        name = jitted._step.signature.name(key)
        require_alive(tree, name)
        for path, leaf in jax.tree.leaves_with_path(tree):
            where = name + jax.tree_util.keystr(path)
            if isinstance(leaf, jax.core.Tracer):
                raise TypeError(f"{where} is being traced. Call explain outside any jit or grad.")
            if measure and isinstance(leaf, jax.ShapeDtypeStruct):
                raise TypeError(f"{where} is only a shape, and measure=True needs real arrays.")


def _baseline(jitted: Jitted[..., Any], call: Arguments, *, will_run: bool) -> Program:
    """What `jax.jit` makes of the function, given the same JAX options and plain arguments."""
    plain = with_options(jitted, passes=(), memory_budget=None)
    if jitted._step.options.donates_automatically:
        plain = with_donation(plain, ())
    static = jitted._step.static_keys(call)
    unpack = open_tree if will_run else unpacked_shapes
    return Program(plain, call.map(lambda key, tree: tree if key in static else unpack(tree)))
