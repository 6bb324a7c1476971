"""Find each forward scan, the backward scans that read its residuals, and what they cost."""

import dataclasses
from collections.abc import Iterable

from jaxopt_fuse._ir import Graph, Node, Scan, Value, walk
from jaxopt_fuse._ir.primitives import CALLS, PURE
from jaxopt_fuse._ir.versions import open_jaxpr
from jaxopt_fuse._passes.budget.measure import count_bytes, loop_costs, working_bytes
from jaxopt_fuse._passes.budget.plan import Costs

# Running one of these again in its place gives the same result, if all in its bodies do.
_REPEATABLE = (
    PURE
    | CALLS
    | frozenset(
        """
    all_gather axis_index cholesky cond cumlogsumexp custom_linear_solve eval_jaxpr fft lu name
    optimization_barrier platform_index pmax pmin ppermute psum psum_invariant reduce_window_max
    reduce_window_min reduce_window_sum reshard scan scatter scatter-add scatter_add
    sharding_constraint sort top_k triangular_solve while
    """.split()  # noqa: SIM905
    )
)


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """A differentiated scan.

    Attributes:
      residuals: The stacked outputs of `forward` that only `backwards` read.
      kept: Its other stacked outputs that are read at all.
      backwards: Each backward scan, with those of its stacked outputs that are read.
      obstacle: Why the loop cannot be run again, or None.
    """

    forward: Scan
    residuals: list[Value]
    kept: list[Value]
    backwards: list[tuple[Scan, list[Value]]]
    costs: Costs
    obstacle: str | None


def find_loops(graph: Graph) -> list[Loop]:
    """Return the differentiated scans among the nodes of `graph`."""
    scans = {node: Scan.of(node) for node in graph.nodes if node.op == "scan"}
    unclaimed = {node: scan for node, scan in scans.items() if node.is_backward}
    loops = []
    # From the last layer down: a backward scan may also read the outputs of the layer below.
    for forward in reversed([scan for node, scan in scans.items() if node not in unclaimed]):
        ys = _live_ys(graph, forward)
        residuals = [y for y in ys if _is_residual(graph, y, forward, unclaimed)]
        if residuals and forward.length > 0:
            readers = dict.fromkeys(node for y in residuals for node in graph.users(y))
            backwards = [unclaimed.pop(node) for node in readers]
            kept = [y for y in ys if y not in residuals]
            costs = _costs(graph, forward, backwards, residuals)
            used = [(scan, _live_ys(graph, scan)) for scan in backwards]
            loops.append(Loop(forward, residuals, kept, used, costs, _obstacle(forward, backwards)))
    return loops[::-1]


def _live_ys(graph: Graph, scan: Scan) -> list[Value]:
    return [y for y in scan.split_outputs(scan.node.outputs)[1] if graph.use_count(y)]


def _is_residual(graph: Graph, y: Value, forward: Scan, backwards: dict[Node, Scan]) -> bool:
    def unwinds(scan: Scan) -> bool:
        consts, init, _ = scan.split_inputs(scan.node.inputs)
        return scan.reverse != forward.reverse and y not in (*consts, *init)

    readers = graph.users(y)
    return y not in graph.returned and all(
        n in backwards and unwinds(backwards[n]) for n in readers
    )


def _obstacle(forward: Scan, backwards: list[Scan]) -> str | None:
    if any(scan.node.effects for scan in (forward, *backwards)):
        return "its step has side effects, which must happen once"
    for node in walk(forward.body):
        if node.op not in _REPEATABLE:
            return f"its step calls {node.op}, which may not give the same result twice"
    return None


def _costs(graph: Graph, forward: Scan, backwards: list[Scan], residuals: list[Value]) -> Costs:
    def per_step(values: Iterable[Value]) -> int:
        return count_bytes(values) // forward.length

    def carry_bytes(scan: Scan) -> int:
        return count_bytes(scan.split_outputs(scan.node.outputs)[0])

    scans = [forward, *backwards]
    read = {x for scan in scans for x in scan.split_inputs(scan.node.inputs)[2]}
    written = {y for scan in scans for y in _live_ys(graph, scan)}
    others = (read | written).difference(residuals)
    return loop_costs(
        forward.length,
        residuals=per_step(residuals),
        carry=carry_bytes(forward),
        gradients=sum(map(carry_bytes, backwards)),
        slices=per_step(others),
        stacked=per_step(v for v in others if v.node is not None and v not in graph.returned),
        working=sum(working_bytes(open_jaxpr(scan.node.params["jaxpr"])[0]) for scan in scans),
    )
