"""Masking loops that JAX sees as loops: `scan`, and `fori_loop`, which becomes one."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np

from jaxopt_fuse._ir import Editor, Node, Scan, Value, bodies
from jaxopt_fuse._passes.masks.evidence import has_mask, writes_a_selection
from jaxopt_fuse._passes.masks.steps import MASKING, Lifted, Stacked, Steps, can_lift
from jaxopt_fuse._passes.record import Context
from jaxopt_fuse._scan import counters
from jaxopt_fuse._scan.indices import HostValues
from jaxopt_fuse._scan.refusal import Refusal
from jaxopt_fuse._scan.windows import (
    INDEXED_READS,
    WRITES,
    Block,
    as_read,
    as_write,
    is_zeros,
)

_CARRIES_STATE = "a step uses what earlier steps carried over, not just its own slice"
_UNKNOWN_INDEX = "an index is out of bounds, or not known at compile time"


def rewrite_scan(editor: Editor, host: HostValues, context: Context, scan: Scan) -> bool:
    """Replace `scan` by its vectorised form if it is a masking loop, and say whether it was."""
    if not may_mask(scan):
        return False
    try:
        _Loop(editor, host, scan).replace()
    except Refusal as reason:
        if has_mask(scan.body.nodes) or writes_a_selection(scan.body.nodes):
            context.declined(scan.node, reason.code, f"kept a loop: {reason}")
        return False
    what = "a masking loop" if has_mask(scan.body.nodes) else "a loop"
    context.applied(scan.node, "vectorised", f"vectorised {what} of {scan.length} steps")
    return True


def may_mask(scan: Scan) -> bool:
    """Whether `scan` writes slices, or does nothing heavier than select and multiply."""
    ops = {node.op for node in scan.body.nodes}
    only_masks = not ops.isdisjoint(MASKING) and all(map(_is_light, scan.body.nodes))
    return scan.length > 1 and (only_masks or not ops.isdisjoint(WRITES))


def note_while(loop: Node, context: Context) -> None:
    """Record why a `while` that may be masking stays: its indices cannot be checked."""
    nodes = [node for body in bodies(loop) for node in body.nodes]
    if any(node.op in WRITES for node in nodes) and all(map(_is_light, nodes)) and has_mask(nodes):
        context.declined(
            loop, "unknown-length", "kept a loop: its number of steps is not known at compile time"
        )


def _is_light(node: Node) -> bool:
    return can_lift(node) or node.op in WRITES or node.op in INDEXED_READS


@dataclasses.dataclass(frozen=True)
class _Buffer:
    """A whole array inside a step: a carry (or zeros, if `None`) with the step's slice changed."""

    carry: Value | None
    block: Block | None = None
    slices: Stacked | None = None


class _Loop:
    """Interprets the body of a scan once, for all its steps."""

    def __init__(self, editor: Editor, host: HostValues, scan: Scan) -> None:
        self.scan, self.host = scan, host
        largest = max((value.size for value in (*scan.node.inputs, *scan.node.outputs)), default=0)
        self.steps = Steps(editor, scan.node, scan.length, max(largest, scan.length))
        self.values: dict[Value, Lifted | _Buffer] = {}
        self.axes: dict[Value, int] = {}  # along which each carried array is sliced

        consts, carries, xs = scan.split_inputs(scan.body.inputs)
        outer_consts, initial, outer_xs = scan.split_inputs(scan.node.inputs)
        self.initial = dict(zip(carries, initial, strict=True))
        self.next = dict(zip(carries, scan.split_outputs(scan.body.outputs)[0], strict=True))
        self.values.update(zip(consts, outer_consts, strict=True))
        self.values.update(zip(xs, (Stacked(x, 0) for x in outer_xs), strict=True))

    def replace(self) -> None:
        scan = self.scan
        for node in scan.body.nodes:
            if not _is_light(node):
                raise Refusal("not-masking", f"its steps do more than mask: they apply {node.op}")
        self.values.update({carry: self._enter(carry) for carry in self.initial})
        for node in scan.body.nodes:
            self.values[node.outputs[0]] = self._interpret(node)
        ys = scan.split_outputs(scan.body.outputs)[1]
        results = [self._leave(carry) for carry in self.initial]
        results += [self.steps.expand(self._lifted(y), y.shape, 0) for y in ys]
        self.steps.replace(scan.node.outputs, results)
        self.host.equate(scan.node.outputs, results)

    def _enter(self, carry: Value) -> Lifted | _Buffer:
        """What `carry` holds at the start of each step."""
        if self.next[carry] is carry:
            return self.initial[carry]
        stride = counters.stride_of(carry, self.next[carry])
        if stride is None:
            return _Buffer(carry)
        count = functools.partial(
            counters.at_each_step, stride=stride, length=self.scan.length, reverse=self.scan.reverse
        )
        return Stacked(self.steps.call(count, self.initial[carry]), 0)

    def _leave(self, carry: Value) -> Value:
        """What `carry` holds after the last step."""
        initial, result = self.initial[carry], self.values.get(self.next[carry])
        if not isinstance(self.values[carry], _Buffer):
            stride = counters.stride_of(carry, self.next[carry])
            if stride is None:
                return initial
            return self.steps.call(
                lambda x: counters.at_the_end(x, stride, self.scan.length), initial
            )
        if not (isinstance(result, _Buffer) and result.carry is carry):
            raise Refusal("steps-depend", "a carry is replaced whole, not one slice at a time")
        assert result.block and result.slices
        return self.steps.put(initial, result.block, result.slices)

    def _interpret(self, node: Node) -> Lifted | _Buffer:
        if node.op in WRITES:
            return self._write(node)
        operands = [self.values.get(value, value) for value in node.inputs]
        is_slice = node.op in INDEXED_READS
        if is_slice and not all(isinstance(operand, Value) for operand in operands):
            return self._read(node)
        buffers = [operand for operand in operands if isinstance(operand, _Buffer)]
        if node.op in ("add", "add_any") and len(buffers) == 2:
            return self._add(*sorted(buffers, key=lambda buffer: buffer.carry is None))
        return self.steps.apply(node, [self._lifted(value) for value in node.inputs])

    def _read(self, node: Node) -> Stacked:
        read = as_read(node.outputs[0], self._indices)
        if read is None:
            raise Refusal("unknown-index", _UNKNOWN_INDEX)
        source, block = self.values.get(read.array, read.array), Block.of([read.window])
        if isinstance(source, Stacked):
            raise Refusal("unknown-index", "a step indexes into its own slice")
        if isinstance(source, Value):
            slices = self.steps.take(source, block)
        else:
            slices = self._slices(source, block, read.array)
        return self.steps.reshape(slices, node.outputs[0].shape)

    def _write(self, node: Node) -> _Buffer:
        write = as_write(node.outputs[0], self._indices)
        if write is None or write.array is None:
            raise Refusal("unknown-index", _UNKNOWN_INDEX)
        target, block = self.values.get(write.array, write.array), Block.of([write.window])
        if isinstance(target, Value) and is_zeros(target):
            target = _Buffer(None)
        if not isinstance(target, _Buffer):
            raise Refusal(
                "steps-depend", "a step writes into an array that the loop does not carry"
            )
        old = self._slices(target, block, write.array)
        new = self.steps.combine(write.combine, old, self._lifted(write.update))
        return dataclasses.replace(target, block=block, slices=new)

    def _add(self, total: _Buffer, term: _Buffer) -> _Buffer:
        """The transpose of a read: add an array that is zero outside the step's slice."""
        if term.carry is not None or term.block is None or term.slices is None:
            raise Refusal("steps-depend", _CARRIES_STATE)
        old = self._slices(total, term.block, term.slices.value)
        new = self.steps.plus_zero(self.steps.combine("add", old, term.slices).value)
        return _Buffer(total.carry, term.block, Stacked(new, old.dim))

    def _slices(self, buffer: _Buffer, block: Block, like: Value) -> Stacked:
        """What each step finds in `block` of `buffer`."""
        if buffer.slices is not None:
            if block != buffer.block:
                raise Refusal("steps-depend", "a step reads or writes another step's slice")
            return buffer.slices
        if buffer.carry is None:
            zeros = self.steps.call(lambda: jnp.zeros(like.shape, like.dtype))
            return self.steps.take(zeros, block)
        if self.axes.setdefault(buffer.carry, block.axis) != block.axis:
            raise Refusal("steps-depend", "a step reads or writes another step's slice")
        return self.steps.take(self.initial[buffer.carry], block)

    def _lifted(self, value: Value) -> Lifted:
        lifted = self.values.get(value, value)
        if isinstance(lifted, _Buffer):
            raise Refusal("steps-depend", _CARRIES_STATE)
        return lifted

    def _indices(self, value: Value) -> np.ndarray | None:
        numbers = self.host.get(self.steps.expand(self._lifted(value), value.shape, 0))
        return None if numbers is None else numbers.reshape(self.scan.length, value.size)
