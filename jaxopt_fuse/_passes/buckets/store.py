"""Knows which flat buffer already holds a value, and collects values into a new one."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax import lax

from jaxopt_fuse._ir import Editor, Node, Value
from jaxopt_fuse._packing.flat import MAX_OPERANDS, join
from jaxopt_fuse._passes.buckets import views

_SMALL = 2**16
_GROUP = 2**18


class Span(NamedTuple):
    """Elements `start` to `stop` of `array`, flattened. A scalar is repeated; None is zeros."""

    array: Value | None
    start: int
    stop: int


class Store:
    def __init__(self, editor: Editor, collects_early: bool) -> None:
        self._editor = editor
        self._collects_early = collects_early
        self.held: dict[Value, Span] = {}
        self.copied: set[Value] = set()  # values that a new buffer is a copy of
        for node in editor.graph.nodes:
            if views.is_flat(node, "split"):
                self.hold(node.outputs, node.inputs[0])

    def hold(self, members: Sequence[Value], buffer: Value) -> None:
        """Note that `buffer` is `members`, one after another."""
        start = 0
        for member in members:
            if (leaf := views.unwrap(member)).size == member.size:
                self.held.setdefault(leaf, Span(buffer, start, start + member.size))
            start += member.size

    def gather(self, members: Sequence[Value | None], sizes: Sequence[int], like: Node) -> Value:
        """`members` in one buffer. Where a member is None, the buffer may hold anything."""
        spans = [self.span(member, size) for member, size in zip(members, sizes, strict=True)]
        starts = itertools.accumulate(sizes, initial=0)
        known = [(span, at) for span, at in zip(spans, starts, strict=False) if span.array]
        buffer = known[0][0].array
        assert buffer is not None
        if buffer.shape == (sum(sizes),) and all(span[:2] == (buffer, at) for span, at in known):
            return buffer
        return self.concatenate(spans, like)

    def span(self, member: Value | None, size: int) -> Span:
        if member in self.held and member.size == size:
            return self.held[member]
        if member is not None:
            self.copied.add(member)
        return Span(member, 0, size)

    def concatenate(self, spans: Sequence[Span], like: Node) -> Value:
        merged = _merge(spans)
        arrays = list(dict.fromkeys(span.array for span in merged if span.array is not None))

        fresh = [self._is_fresh(span) for span in merged]

        def concatenate(*operands: Any) -> Any:
            given: dict[Value | None, Any] = dict(zip(arrays, operands, strict=True))
            given[None] = lax.full((), 0, arrays[0].dtype)
            parts = [_take(given[span.array], span.start, span.stop) for span in merged]
            return join(list(_collect_early(parts, fresh)))

        return self._editor.call(concatenate, *arrays, like=like)[0]

    def _is_fresh(self, span: Span) -> bool:
        """Whether `span` is a small array that the step computes, such as a layer's gradient."""
        array = span.array
        return (
            self._collects_early
            and array in self.copied
            and array.node is not None
            and 1 < array.size <= _SMALL
        )


def _collect_early(parts: Sequence[Any], fresh: Sequence[bool]) -> Iterator[Any]:
    """`parts`, with fresh neighbours written out a few at a time.

    XLA would otherwise fuse the last step of every gradient into the update at the very end, and
    keep the operands of all those steps, several times the size of the gradients, until then.
    """
    for is_fresh, run in itertools.groupby(zip(parts, fresh, strict=True), key=lambda x: x[1]):
        arrays = [part for part, _ in run]
        if not is_fresh or len(arrays) == 1:
            yield from arrays
            continue
        start = used = 0
        for stop, array in enumerate(arrays, 1):
            used += array.size
            if used >= _GROUP or stop - start == MAX_OPERANDS or stop == len(arrays):
                yield lax.optimization_barrier(join(arrays[start:stop]))
                start, used = stop, 0


def _merge(spans: Sequence[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in spans:
        if merged and merged[-1].array is span.array:
            last = merged[-1]
            if last.stop == span.start or span.array is None or span.array.size == 1:
                merged[-1] = last._replace(stop=last.stop + span.stop - span.start)
                continue
        merged.append(span)
    return merged


def _take(array: Any, start: int, stop: int) -> Any:
    if array.size == stop - start:
        return array
    if array.size == 1:
        return lax.broadcast(lax.reshape(array, ()), (stop - start,))
    return lax.slice(array, (start,), (stop,))
