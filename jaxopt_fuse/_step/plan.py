"""Everything that is decided for one signature: the rewritten graph, its result and donation."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from jaxopt_fuse._ir import Editor, Graph, Value, emit
from jaxopt_fuse._passes.pipeline import optimize
from jaxopt_fuse._passes.record import Context, Decision
from jaxopt_fuse._step.call.signature import Arguments, Key, Signature
from jaxopt_fuse._step.call.static import static
from jaxopt_fuse._step.capture import Capture, capture
from jaxopt_fuse._step.donation.rule import Donation, decide
from jaxopt_fuse._step.donation.succession import Succession
from jaxopt_fuse._step.repack import choose_layouts, rebuild


@dataclasses.dataclass(frozen=True)
class Plan:
    """Attributes:
    original: The user's function, between unpacking its arguments and packing its result.
    graph: The same after the passes.
    result: The structure of the result, with static leaves hidden.
    donations: What the dataflow says about each argument; empty if nobody asked.
    """

    original: Graph
    graph: Graph
    result: PyTreeDef
    has_static_results: bool
    decisions: list[Decision]
    donations: dict[Key, Donation]

    @property
    def donated(self) -> frozenset[Key]:
        return frozenset(key for key, donation in self.donations.items() if donation.donated)

    def run(self, call: Arguments, evaluate: Callable[..., Any] = emit) -> Any:
        return self.result.unflatten(evaluate(self.graph, *jax.tree.leaves(call.values())))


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
    succession = Succession(captured) if donate or captured.layouts else None
    original, result = _pack_result(captured, succession)
    donations = decide(captured, succession) if succession and donate else {}
    graph = optimize(original, passes, context)
    has_statics = not all(isinstance(leaf, Value) for leaf in captured.outputs)
    return Plan(original, graph, result, has_statics, context.decisions, donations)


def _pack_result(captured: Capture, succession: Succession | None) -> tuple[Graph, PyTreeDef]:
    layouts = choose_layouts(captured, succession.links) if succession else {}
    structures = []

    def assemble(*arrays: Any) -> Any:
        remaining = iter(arrays)
        leaves = [next(remaining) if isinstance(x, Value) else static(x) for x in captured.outputs]
        result = rebuild(captured.result, leaves, layouts)
        structures.append(jax.tree.structure(result))
        return result

    graph = captured.graph
    if layouts:
        editor = Editor(graph)
        graph = editor.finish(editor.call(assemble, *graph.outputs))
    else:
        assemble(*graph.outputs)
    return graph, structures[0]
