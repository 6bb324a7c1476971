"""Masking loops that Python unrolled: chains of writes to consecutive slices, and stacks."""

import dataclasses
import itertools
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from jaxopt_fuse._ir import Editor, Graph, Node, Value
from jaxopt_fuse._passes.masks.evidence import has_mask, light_steps_to
from jaxopt_fuse._passes.masks.fills import as_fill
from jaxopt_fuse._passes.masks.rolling import Column, Roller
from jaxopt_fuse._passes.masks.steps import MASKING, Stacked, Steps
from jaxopt_fuse._passes.record import Context
from jaxopt_fuse._scan.indices import HostValues
from jaxopt_fuse._scan.refusal import Refusal
from jaxopt_fuse._scan.windows import (
    WRITES,
    Block,
    Window,
    Write,
    as_read,
    as_write,
    is_zeros,
)


@dataclasses.dataclass(frozen=True)
class _Link:
    """One write of a chain. The transpose of a read adds an array made by `placed_by`."""

    result: Value
    write: Write
    placed_by: str | None = None


def rewrite_unrolled(editor: Editor, host: HostValues, context: Context) -> None:
    """Replace each chain and each stack of masked slices by its vectorised form."""
    rewriter = _Rewriter(editor, host)
    for node, found in reversed(list(_find(editor.graph, host))):
        count = len(found)
        roller = Roller(Steps(editor, node, count, node.outputs[0].size), host, rewriter.sources)
        writes_slices = isinstance(found, list) and any(not link.placed_by for link in found[0])
        try:
            if isinstance(found, list):
                rewriter.chain(roller, found, always=writes_slices)
            else:
                rewriter.stack(roller, node, found)
            context.applied(node, "vectorised", f"vectorised {count} unrolled steps")
        except Refusal as reason:
            if (writes_slices or "select_n" in roller.ops) and _masks(found, host):
                context.declined(node, reason.code, f"kept {count} unrolled steps: {reason}")


def _masks(found: list[list[_Link]] | Column, host: HostValues) -> bool:
    """Whether the steps' slices come from a mask, or from a fill."""
    slices = tuple(x.write.update for s in found for x in s) if isinstance(found, list) else found
    steps = light_steps_to(slices)
    made = [*slices, *(value for node in steps for value in node.inputs)]
    return has_mask(steps) or any(as_fill(value, host) for value in made)


class _Rewriter:
    def __init__(self, editor: Editor, host: HostValues) -> None:
        self.editor, self.host = editor, host
        self.sources: dict[Node, Value] = {}

    def stack(self, roller: Roller, node: Node, pieces: Column) -> None:
        steps, rolled = roller.steps, roller.roll(pieces)
        if not isinstance(rolled, Stacked) or steps.rows is None or roller.ops.isdisjoint(MASKING):
            raise Refusal("not-masking", "the steps do not mask the slices of one array")
        axis, shape = _joined_axis(node), node.outputs[0].shape
        rolled = steps.reshape(rolled, shape[:axis] + shape[axis + 1 :])
        steps.replace(node.outputs, [steps.expand(rolled, rolled.shape, axis)])

    def chain(self, roller: Roller, links: list[list[_Link]], *, always: bool) -> None:
        """`links` has the writes of each step, in order."""
        steps, result = roller.steps, links[-1][-1].result
        if len({tuple(link.write.combine for link in step) for step in links}) > 1:
            raise Refusal("steps-differ", "the steps differ")
        block = Block.of([step[0].write.window for step in links])
        array = links[0][0].write.array or steps.call(lambda: jnp.zeros(result.shape, result.dtype))
        # No step has touched another's slice, so each may as well read the original.
        reads = list(self._own_reads(links, block))
        self.sources.update(dict.fromkeys(reads, array))
        slices = steps.take(array, block)
        for writes in zip(*([link.write for link in step] for step in links), strict=True):
            update = roller.roll(tuple(write.update for write in writes))
            slices = steps.combine(writes[0].combine, slices, update)
        if not always and roller.ops.isdisjoint(MASKING):
            raise Refusal("not-masking", "the steps do not mask")
        # Adding a padded slice adds zeros everywhere; XLA adds an updated one to its window only.
        placed_by = {link.placed_by for link in links[-1]} - {None}
        if placed_by - {"pad"}:
            slices = Stacked(steps.plus_zero(slices.value), slices.dim)
        updated = steps.put(array, block, slices)
        steps.replace([result], [steps.plus_zero(updated) if "pad" in placed_by else updated])
        for read in reads:
            self.editor.replace(read.outputs, read.with_inputs((array, *read.inputs[1:])).outputs)

    def _own_reads(self, links: list[list[_Link]], block: Block) -> Iterator[Node]:
        """The reads of the partly updated array, each of the slice that is written next."""
        rows = zip(block.rows, links, strict=True)
        versions = [(row, link, link is step[0]) for row, step in rows for link in step]
        for (_, link, _), (row, following, starts_step) in itertools.pairwise(versions):
            for user in self.editor.graph.users(link.result):
                if user is following.result.node:
                    continue
                read = as_read(user.outputs[0], self.host.one_step)
                is_own = (
                    read is not None
                    and starts_step
                    and len(user.outputs) == 1
                    and read.window.starts[0, block.axis] == row
                    and read.window.sizes[block.axis] == 1
                )
                if not is_own:
                    raise Refusal("steps-depend", "a step reads or writes another step's slice")
                yield user


def _find(graph: Graph, host: HostValues) -> Iterator[tuple[Node, list[list[_Link]] | Column]]:
    """The last node of each chain with its steps, and each stack with its pieces, last first."""
    seen: set[Node | None] = set()
    for node in reversed(graph.nodes):
        if node in seen:
            continue
        found: list[list[_Link]] | Column = ()
        if node.op in ("concatenate", "stack"):
            found = _pieces(graph, node, seen)
        elif node.op in WRITES or node.op in ("add", "add_any"):
            found = _follow_chain(graph, node.outputs[0], host)
            seen.update(link.result.node for step in found for link in step)
        if len(found) > 1:
            yield node, found


def _joined_axis(node: Node) -> int:
    return node.params["axis" if node.op == "stack" else "dimension"]


def _pieces(graph: Graph, node: Node, seen: set[Node | None]) -> Column:
    """The single slices that `node` joins. JAX concatenates many pieces in stages."""
    if node.op == "stack":
        return node.inputs
    axis, pieces, stages = _joined_axis(node), [], []
    pending = list(reversed(node.inputs))
    while pending:
        piece = pending.pop()
        stage = piece.node if piece.op == "concatenate" and graph.use_count(piece) == 1 else None
        if piece.shape[axis] == 1:
            pieces.append(piece)
        elif stage is not None and _joined_axis(stage) == axis:
            stages.append(stage)
            pending += reversed(stage.inputs)
        else:
            return ()
    seen.update(stages)
    return tuple(pieces)


def _follow_chain(graph: Graph, value: Value, host: HostValues) -> list[list[_Link]]:
    """The writes that end in `value` and walk along one axis, grouped by step."""
    steps: list[list[_Link]] = []
    heading: np.ndarray | None = None
    link = _as_link(value, host, None)
    while link is not None:
        if not steps:
            steps.append([link])
        elif (move := _move(link.write.window, steps[-1][0].write.window)) is None:
            break
        elif not move.any():
            steps[-1].insert(0, link)
        elif heading is None or (move == heading).all():
            heading = move
            steps.append([link])
        else:
            break
        array = link.write.array
        if array is None or _is_needed_whole(graph, array, link, host):
            break
        link = _as_link(array, host, link.placed_by)
    return steps[::-1]


def _move(earlier: Window, later: Window) -> np.ndarray | None:
    """How far `later` lies from `earlier`, if it is the same slice or the next along one axis."""
    move = later.starts[0] - earlier.starts[0]
    is_slice = (np.array(later.sizes)[move != 0] == 1).all()
    return move if earlier.sizes == later.sizes and is_slice and np.abs(move).sum() <= 1 else None


def _is_needed_whole(graph: Graph, array: Value, link: _Link, host: HostValues) -> bool:
    """Whether anything but `link` and reads of windows uses `array`."""
    others = [user for user in graph.users(array) if user is not link.result.node]
    reads = (user.outputs and as_read(user.outputs[0], host.one_step) for user in others)
    return array in graph.returned or not all(reads)


def _as_link(value: Value, host: HostValues, next_placed_by: str | None) -> _Link | None:
    if value.node is not None and value.op in ("add", "add_any"):
        for total, term in itertools.permutations(value.node.inputs):
            write = _placed(term, host) if total.shape == term.shape else None
            if write is not None:
                return _Link(value, dataclasses.replace(write, array=total), term.op)
        return None
    if value.op == next_placed_by and (write := _placed(value, host)):  # the first term of a sum
        return _Link(value, write, value.op)
    write = as_write(value, host.one_step) if value.op in WRITES else None
    return None if write is None else _Link(value, write)


def _placed(value: Value, host: HostValues) -> Write | None:
    """`value` as an addition to zeros, if it is zero outside one window."""
    write = as_write(value, host.one_step)
    if write is None or write.combine == "mul" or not is_zeros(write.array):
        return None
    return dataclasses.replace(write, combine="add")
