"""Replaces the per-leaf work of one graph by bucket-wide work, earliest first."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax import lax

from jaxopt_fuse._ir import Editor, Graph, Node, Value, is_float
from jaxopt_fuse._packing.flat import cut
from jaxopt_fuse._passes.buckets import segments, views
from jaxopt_fuse._passes.buckets.analysis import Analysis
from jaxopt_fuse._passes.buckets.batches import find_batches
from jaxopt_fuse._passes.buckets.staging import stage_vectors
from jaxopt_fuse._passes.buckets.store import Store
from jaxopt_fuse._passes.buckets.totals import Total, compute_total, find_totals
from jaxopt_fuse._passes.buckets.widen import Widener
from jaxopt_fuse._passes.record import Context

_Note = tuple[str, str]  # a decision's code and message


class Fuser:
    def __init__(self, analysis: Analysis, context: Context) -> None:
        self.analysis = analysis
        self.context = context
        self.editor = Editor(analysis.graph)
        self.widener = Widener(
            self.editor, analysis, Store(self.editor, context.target.launches_kernels)
        )
        self._notes: list[tuple[int, Node | None, _Note]] = []
        self._changed = False
        self._reduced: set[Value] = set()  # what per-leaf reductions are computed from

    def run(self) -> Graph:
        for _, fuse in sorted(self._jobs(), key=lambda job: job[0]):
            fuse()
        graph = self.editor.finish()
        self._changed = graph is not self.analysis.graph
        for edit, node, note in self._notes:
            if self.editor.dropped(edit):
                self.context.declined(
                    node, "leaves-depend", "one leaf of a bucket needs the result for another"
                )
            else:
                self.context.applied(node, *note)
        return stage_vectors(graph, self.context.target)

    def repeats_work(self) -> bool:
        """After `run`: whether some floating-point value is now computed in two places."""
        needed = self.editor.needed
        return self._changed and any(
            is_float(value) and (count > 1 or value.node in needed)
            for value, count in self.widener.twins.items()
        )

    def _jobs(self) -> list[tuple[int, Callable[[], None]]]:
        """Each fusion, with the position at which its last member is computed."""
        order = self.analysis.graph.order
        jobs: list[tuple[int, Callable[[], None]]] = []
        taken: set[Node] = set()
        for total in find_totals(self.analysis, pack_tiny=not self.context.auto_sharded):
            taken.update(term.reduction for group in total.groups for term in group)
            jobs.append((order[total.node], functools.partial(self._total, total)))
        for batch in find_batches(self.analysis, taken):
            jobs.append((max(map(order.__getitem__, batch)), functools.partial(self._batch, batch)))
            self._reduced |= self.analysis.ingredients(node.inputs[0] for node in batch)
        for node, members in self.analysis.joins.items():
            producers = [views.unwrap(member).node for member in members]
            if self.analysis.touches_bucket(members) and taken.isdisjoint(producers):
                last = max(order[producer] for producer in producers if producer is not None)
                jobs.append((last, functools.partial(self._update, node, members)))
        return jobs

    def _total(self, total: Total) -> None:
        count = sum(map(len, total.groups))
        message = f"merged {count} per-leaf reductions of one total into {len(total.groups)}"
        result = compute_total(total, self.widener)
        self._replace(total.node.outputs, [result], total.node, ("merged-total", message))

    def _batch(self, batch: Sequence[Node]) -> None:
        leaves, results = [node.inputs[0] for node in batch], [node.outputs[0] for node in batch]
        target = self.context.target
        reduce = functools.partial(
            segments.reduce_segments,
            sizes=[leaf.size for leaf in leaves],
            op=batch[0].op,
            spare_work=target.launch_bytes if target.launches_kernels else 0,
        )
        (flat,) = self.editor.call(reduce, self.widener.widen(leaves, batch[0]), like=batch[0])
        self.widener.store.hold(results, flat)
        note = "batched-reductions", f"batched {len(batch)} per-leaf reductions"
        pieces = self._cut(flat, results, batch[0])
        self._replace(results, pieces, batch[0], note)

    def _update(self, node: Node, members: Sequence[Value]) -> None:
        widener, store = self.widener, self.widener.store
        before = widener.operations
        leaves = [views.unwrap(member) for member in members]
        flat = widener.widen(members, node, is_written=self._is_written_first(leaves))
        source = next((leaf.node for leaf in leaves if leaf in self.analysis.anchored), node)
        fused = widener.operations - before
        if fused:
            note = (
                "fused-update",
                f"fused {fused} operations on {len(members)} leaves into one bucket update",
            )
        elif store.copied.isdisjoint(leaves):
            note = "reused-bucket", f"reused {len(members)} leaves that a bucket already held"
        else:
            self.context.declined(
                source, "leaves-differ", f"{len(members)} leaves are each updated differently"
            )
            return
        self._replace(node.outputs, [flat], source, note)

        # Whatever else reads a member now reads the bucket, so that nothing is computed twice.
        pieces = {
            leaf: piece
            for leaf, piece in zip(leaves, self._cut(flat, members, node), strict=True)
            if leaf.size == piece.size and leaf not in store.copied and leaf not in store.held
        }
        store.hold(members, flat)
        self._replace(list(pieces), list(pieces.values()))

    def _is_written_first(self, leaves: Sequence[Value]) -> bool:
        """Whether to keep the update of a bucket out of the kernel of a reduction that reads it.

        In there, each thread goes through the update of many elements, one after another, and
        takes so many registers that half as many threads run. It then waits on every load.
        """
        target = self.context.target
        is_large = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) > target.launch_bytes
        return target.keeps_barriers and is_large and not self._reduced.isdisjoint(leaves)

    def _cut(self, flat: Value, members: Sequence[Value], like: Node) -> list[Value]:
        shapes = [
            leaf.shape if (leaf := views.unwrap(member)).size == member.size else member.shape
            for member in members
        ]
        return self.editor.call(functools.partial(cut, shapes=shapes), flat, like=like)

    def _replace(
        self,
        old: Sequence[Value],
        new: Sequence[Value],
        node: Node | None = None,
        note: _Note | None = None,
    ) -> None:
        """Replace those of `old` that can keep their type: nothing makes a value weakly typed."""
        pairs = {}
        for before, after in zip(old, new, strict=True):
            if after.aval.weak_type and not before.aval.weak_type:
                (after,) = self.editor.call(_strengthen, after, like=before.node)
            if after.aval.weak_type == before.aval.weak_type:
                pairs[before] = after
        edit = self.editor.replace(pairs, pairs.values())
        if pairs and note:
            self._notes.append((edit, node, note))


def _strengthen(array: Any) -> Any:
    return lax.convert_element_type(array, array.dtype)
