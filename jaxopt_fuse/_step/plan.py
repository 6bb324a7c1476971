"""Everything that is decided for one signature: the rewritten graph, its result and donation."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from jaxopt_fuse._ir import Editor, Graph, Value, emit, reads_all, replay
from jaxopt_fuse._packing.layout import Layout
from jaxopt_fuse._packing.structure import LEAF, graft
from jaxopt_fuse._passes.pipeline import optimize
from jaxopt_fuse._passes.record import Context, Decision
from jaxopt_fuse._step.call.signature import Arguments, Signature
from jaxopt_fuse._step.call.static import static
from jaxopt_fuse._step.capture import Capture, Part, capture
from jaxopt_fuse._step.donation.links import Links
from jaxopt_fuse._step.donation.reuse import Reuse, find_reuse
from jaxopt_fuse._step.donation.rule import find_state
from jaxopt_fuse._step.objects.freezing import hides_parts
from jaxopt_fuse._step.repack import choose_layouts, rebuild


@dataclasses.dataclass(frozen=True)
class Plan:
    """Attributes:
    original: The user's function, between unpacking its arguments and packing its result.
    graph: The same after the passes.
    result: The structure of the result, with static leaves hidden.
    reuse: Which buffers a call could reuse; None if nobody asked.
    as_written: The jaxpr of the user's function, if `graph` is no more than a reading of it.
    """

    original: Graph
    graph: Graph
    result: PyTreeDef
    has_hidden_results: bool
    decisions: list[Decision]
    reuse: Reuse | None
    as_written: Any

    def run(self, call: Arguments, evaluate: Callable[..., Any] = emit) -> Any:
        return self.result.unflatten(evaluate(self.graph, *jax.tree.leaves(call.values())))

    def stage(self, call: Arguments) -> Any:
        """`run` as a whole program. If no pass changed it, that is the program of `jax.jit`."""
        if self.as_written is None:
            return self.run(call)
        return self.run(call, lambda graph, *x: replay(self.as_written, *x)[: len(graph.outputs)])


def make_plan(
    fun: Callable[..., Any],
    call: Arguments,
    passes: tuple[str, ...],
    context: Context,
    *,
    donate: bool,
) -> Plan:
    """Trace and rewrite `fun`. Whatever is static in `call` must be hidden in a `Static`."""
    captured = capture(fun, call, Signature(fun))
    links = Links(captured) if donate or captured.layouts else None
    state = links and find_state(captured, links)
    successors = {leaf: state.successors[leaf] for leaf in state.updated} if state else {}
    original, result = _pack_result(captured, choose_layouts(captured, links, successors))
    if donate and state and state.is_train_step and not context.donated:
        donated = find_reuse(state, call, original, result).successors
        context = dataclasses.replace(context, donated=tuple(donated))
    graph = optimize(
        original, passes, dataclasses.replace(context, may_be_differentiated=not donate)
    )
    reuse = find_reuse(state, call, graph, result) if state and donate else None
    is_unchanged = graph is captured.graph and not captured.layouts
    as_written = captured.jaxpr if is_unchanged and reads_all(graph, captured.jaxpr) else None
    return Plan(original, graph, result, hides_parts(result), context.decisions, reuse, as_written)


def _pack_result(captured: Capture, layouts: dict[Part, Layout]) -> tuple[Graph, PyTreeDef]:
    if not layouts:
        parts = (
            LEAF if isinstance(x, Value) else jax.tree.structure(static(x))
            for x in captured.outputs
        )
        return captured.graph, graft(captured.result.treedef, lambda _: next(parts))
    structures = []

    def assemble(*arrays: Any) -> Any:
        remaining = iter(arrays)
        leaves = [next(remaining) if isinstance(x, Value) else static(x) for x in captured.outputs]
        result = rebuild(captured.result, leaves, layouts)
        structures.append(jax.tree.structure(result))
        return result

    editor = Editor(captured.graph)
    graph = editor.finish(editor.call(assemble, *captured.graph.outputs))
    return graph, structures[0]
