"""Per-leaf reductions, such as the norms behind a trust ratio, that can run as one."""

import collections
from collections.abc import Container, Hashable

from jaxopt_fuse._ir import Node, Value
from jaxopt_fuse._passes.buckets import views
from jaxopt_fuse._passes.buckets.survey import Survey


def find_batches(survey: Survey, taken: Container[Node]) -> list[list[Node]]:
    """Groups of reductions, one per leaf of a bucket and in its order, leaving out `taken`."""
    # Two reductions with equally many reductions above them cannot depend on each other.
    rounds: dict[Value, int] = {}
    repeats: collections.Counter[Hashable] = collections.Counter()
    batches: dict[Hashable, dict[int, Node]] = {}
    for node in survey.graph.nodes:
        depth = max((rounds.get(value, 0) for value in node.inputs), default=0)
        if views.is_total(node) and node not in taken:
            leaf = views.unwrap(node.inputs[0])
            if seat := survey.seats.get(leaf):
                depth += 1
                types = leaf.dtype, leaf.aval.manual_axis_type
                kind = node.op, types, seat.bucket, survey.form.get(leaf), depth
                repeats[kind, seat.position] += 1
                batches.setdefault((kind, repeats[kind, seat.position]), {})[seat.position] = node
        if depth:
            rounds.update(dict.fromkeys(node.outputs, depth))
    return [[batch[at] for at in sorted(batch)] for batch in batches.values() if len(batch) > 1]
