"""Chooses how many threads take a row, by writing the kernel for each and estimating its time."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxopt_fuse._ir import Node, Value, nbytes
from jaxopt_fuse._kernels.ops import rules, scalars
from jaxopt_fuse._kernels.rows import Rows, find_rows
from jaxopt_fuse._kernels.source import Kernel, Mapping, write_kernel
from jaxopt_fuse._kernels.step import Step
from jaxopt_fuse._scan.blocks import block_size
from jaxopt_fuse._scan.refusal import Refusal
from jaxopt_fuse._target import (
    LARGEST_BLOCK,
    REGISTERS,
    REGISTERS_PER_THREAD,
    STATIC_SHARED_BYTES,
    WARP,
    Target,
)

_MOST_SLOTS = 64  # elements of one value on one thread
_MOST_INSTRUCTIONS = 6000  # in a step, which are all unrolled
_UNROLLED_INSTRUCTIONS = 1200  # in the steps whose xs are loaded together
_MOST_AHEAD = 32
_MOST_PRODUCTS = 2**14  # for a row in a step. More weights than that leave a processor's cache
_FULL_BLOCK = 128  # threads, once there are rows enough for every processor


class Mapped(NamedTuple):
    kernel: Kernel
    step_seconds: float
    description: str


def map_step(step: Step, target: Target) -> Mapped:
    """The fastest kernel for `step`. Raises a `Refusal` that names what rules all of them out."""
    rows = find_rows(step)
    if rows.count >= 2**31:
        raise Refusal("large-row", "a kernel takes fewer than 2**31 rows")
    dots = (node for node in step.body.nodes if node.op == "dot_general")
    if (products := sum(_products(node, rows) for node in dots)) > _MOST_PRODUCTS:
        raise Refusal("large-row", f"a row's {products:,} products in a step are for matmul units")
    computed = (x for node in step.body.nodes if not rules.is_view(node) for x in node.outputs)
    held = [*step.carry_in, *step.xs, *step.ys, *computed]
    widest = max(map(rows.local_size, held))
    options = []
    for threads in _group_sizes(widest, is_lockstep=step.test is None):
        mapping = Mapping(threads, _groups(rows, threads, target), ahead=1)
        kept = sum(_registers(x, rows, threads) for x in (*step.carry_in, *step.xs))
        if kept > min(REGISTERS_PER_THREAD, REGISTERS // (threads * mapping.groups)):
            continue
        kernel = write_kernel(step, rows, mapping)
        if kernel.shared_bytes <= STATIC_SHARED_BYTES and kernel.instructions <= _MOST_INSTRUCTIONS:
            options.append((_step_seconds(step, rows, mapping, kernel, target), mapping, kernel))
    if not options:
        reason = f"a row of {widest:,} elements has too much in one step for a block of threads"
        raise Refusal("large-row", reason)
    seconds, mapping, kernel = min(options, key=lambda option: option[0])
    mapping = dataclasses.replace(mapping, ahead=_steps_ahead(step, rows, mapping, kernel))
    each = "a thread" if mapping.threads == 1 else f"{mapping.threads} threads"
    description = f"{each} for each of {rows.count:,} rows" if rows.count > 1 else each
    return Mapped(write_kernel(step, rows, mapping), seconds, description)


def _products(dot: Node, rows: Rows) -> int:
    (summed, _), _ = dot.params["dimension_numbers"]
    return rows.local_size(dot.outputs[0]) * math.prod(dot.inputs[0].shape[i] for i in summed)


def _registers(value: Value, rows: Rows, threads: int) -> int:
    return -(-rows.local_size(value) // threads) * scalars.type_of(value.dtype).words


def _group_sizes(widest: int, is_lockstep: bool) -> Iterator[int]:
    """Rows that stop on their own cannot share a warp's barrier."""
    for threads in (2**n for n in range(LARGEST_BLOCK.bit_length())):
        fits = widest <= threads * _MOST_SLOTS and threads < 2 * widest
        is_likely = threads in (1, WARP, LARGEST_BLOCK) or widest <= 4 * threads
        if fits and is_likely and (is_lockstep or not 1 < threads < WARP):
            yield threads


def _groups(rows: Rows, threads: int, target: Target) -> int:
    """Small blocks spread few rows over many processors."""
    is_plenty = rows.count * threads >= 4 * _FULL_BLOCK * target.processors and threads == 1
    return max((_FULL_BLOCK if is_plenty else WARP) // threads, 1)


def _step_seconds(
    step: Step, rows: Rows, mapping: Mapping, kernel: Kernel, target: Target
) -> float:
    """A step is bound by one thread's latency, by the processors' throughput, or by memory."""
    latency = (
        target.cycles_per_instruction * kernel.instructions + target.cycles_per_wait * kernel.waits
    )
    warps = kernel.blocks * math.ceil(kernel.block_size / WARP)
    throughput = kernel.instructions * warps / (target.schedulers * target.processors)
    # A thread that has several neighbouring elements to itself reads and writes them piecemeal.
    pieces = (
        min(rows.local_size(x), 4) if mapping.threads == 1 else 1 for x in (*step.xs, *step.ys)
    )
    moved = sum(nbytes([x]) * n for x, n in zip((*step.xs, *step.ys), pieces, strict=True))
    return max(latency, throughput) / target.clock + moved / target.bandwidth


def _steps_ahead(step: Step, rows: Rows, mapping: Mapping, kernel: Kernel) -> int:
    """As many as there are registers for, in two buffers, without making the code long."""
    if step.length is None or not step.xs:
        return 1
    slots = (_registers(x, rows, mapping.threads) for x in step.xs)
    registers = min(160, REGISTERS // 2 // kernel.block_size)
    most = min(registers // (2 * sum(slots)), _UNROLLED_INSTRUCTIONS // max(kernel.instructions, 1))
    return block_size(step.length, max(min(most, _MOST_AHEAD, step.length), 1))
