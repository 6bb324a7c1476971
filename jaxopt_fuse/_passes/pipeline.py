"""Runs the passes in order, and carries on without one that fails."""

import dataclasses
import functools
import importlib
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence

from jaxopt_fuse._ir import Graph, may_be_partitioned, select_by_flags, verify, walk
from jaxopt_fuse._passes.limits import why_too_large
from jaxopt_fuse._passes.record import Context, UserError

Pass = Callable[[Graph, Context], Graph]

DEFAULT_PASSES = ("masks", "attention", "loops", "kernels", "buckets")


# Masking loops go first, so that they are not taken for RNNs. Loops are cut into blocks before
# the blocks are rewritten, and buckets come last, since a packed carry makes more of them.
# Each is a subpackage with a `run`, imported on first use to keep `import jaxopt_fuse` quick.
PASSES = ("masks", "attention", "budget", "loops", "buckets")


def check_passes(passes: Iterable[str]) -> tuple[str, ...]:
    """Validate the `passes` argument of `jit` and `rewrite`."""
    if isinstance(passes, str) or not isinstance(passes, Iterable):
        raise TypeError(
            f"passes must be a tuple of names, like ('buckets',), or () for none; got {passes!r}."
        )
    passes = tuple(passes)
    for name in passes:
        if not isinstance(name, str) or name not in DEFAULT_PASSES:
            raise ValueError(f"passes has no pass called {name!r}. Choose from {DEFAULT_PASSES}.")
    return passes


def optimize(graph: Graph, passes: Collection[str], context: Context) -> Graph:
    """Run the named passes on `graph`, adding their decisions to `context.decisions`."""
    whole = dataclasses.replace(context, pass_name="all")
    if _has_symbolic_shapes(graph):
        whole.declined(None, "symbolic-shapes", "some shapes are symbolic")
        return graph
    if passes and (reason := why_too_large(graph)):
        whole.declined(None, reason.code, f"left the step as it is: {reason}")
        passes = ()  # but a memory budget is still met, since the step may not run without it
    if not passes and context.memory_budget is None:
        return graph
    context = dataclasses.replace(
        context, auto_sharded=context.auto_sharded or _is_auto_sharded(graph), passes=passes
    )
    wanted = {*passes, *(["budget"] if context.memory_budget is not None else [])}
    if "kernels" in passes and context.target.architecture is not None:
        wanted.add("loops")  # of which it is a back end
    try:
        explicit = select_by_flags(graph)
    except Exception as error:  # any pass could then change what a product with flags gives
        _report(error, whole, "rewriting passes", "give `passes=()`")
        return graph
    rewritten = _run([name for name in PASSES if name in wanted], explicit, context)
    return graph if rewritten is explicit else rewritten


def _run(names: Sequence[str], graph: Graph, context: Context) -> Graph:
    if not names:
        return graph
    name, later = names[0], names[1:]
    module = importlib.import_module(f"jaxopt_fuse._passes.{name}")
    run = module.run
    if name == "budget" and isinstance(context.memory_budget, int):
        # Bytes are measured on the finished program, so this pass runs the later ones itself.
        # It may do without `loops`, which spends memory to save time.
        thrifty = functools.partial(_run, [other for other in later if other != "loops"])
        finish = functools.partial(_run, later) if "loops" in later else thrifty
        run, later = functools.partial(module.meet, finish=finish, thrifty=thrifty), ()
    attempt = dataclasses.replace(context, pass_name=name, decisions=[])
    graph = _attempt(run, graph, attempt)
    context.decisions.extend(attempt.decisions)
    return _run(later, graph, context)


def _attempt(run: Pass, graph: Graph, context: Context) -> Graph:
    try:
        rewritten = run(graph, context)
        if rewritten is not graph:
            _verify(graph, rewritten)
    except UserError:
        raise
    except Exception as error:
        context.decisions.clear()
        _report(error, context, f"{context.pass_name!r} pass", "leave the pass out of `passes`")
        return graph
    return rewritten


def _report(error: Exception, context: Context, skipped: str, remedy: str) -> None:
    fault = f"{type(error).__name__}: {error}"
    context.declined(None, "failed", f"the pass failed with {fault}")
    warnings.warn(
        f"jaxopt_fuse skipped its {skipped}, which failed with {fault}. The results are "
        "unaffected, but the step may be slower. This is a bug in jaxopt_fuse; "
        f"{remedy} to silence it.",
        RuntimeWarning,
        stacklevel=3,
    )


def _verify(before: Graph, after: Graph) -> None:
    """The tests put `verify_rewrite` in place of this."""
    verify(after)


def _is_auto_sharded(graph: Graph) -> bool:
    avals = {value.aval for value in graph.inputs}
    for node in walk(graph):
        if node.op == "sharding_constraint":
            return True
        avals.update(value.aval for value in node.inputs)
    return any(map(may_be_partitioned, avals))


def _has_symbolic_shapes(graph: Graph) -> bool:
    shapes = {value.shape for node in graph.nodes for value in (*node.inputs, *node.outputs)}
    return not all(isinstance(length, int) for shape in shapes for length in shape)
