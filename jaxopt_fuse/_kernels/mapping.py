"""Chooses how many threads take a row, by writing the kernel for each and estimating its time."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxopt_fuse._ir import Node, Value, nbytes
from jaxopt_fuse._kernels.kernel import Kernel
from jaxopt_fuse._kernels.ops import rules, scalars
from jaxopt_fuse._kernels.rows import Rows, find_rows
from jaxopt_fuse._kernels.source import Mapping, write_kernel
from jaxopt_fuse._kernels.step import Step
from jaxopt_fuse._kernels.teams import choice
from jaxopt_fuse._kernels.teams.products import Products, find_products
from jaxopt_fuse._kernels.teams.team import Team
from jaxopt_fuse._scan.blocks import block_size
from jaxopt_fuse._scan.refusal import Refusal, all_that_succeed
from jaxopt_fuse._target import (
    LARGEST_BLOCK,
    REGISTERS,
    REGISTERS_PER_THREAD,
    WARP,
    Target,
)

_MOST_SLOTS = 64  # elements of one value on one thread
_MOST_INSTRUCTIONS = 6000  # in a step, which are all unrolled
_UNROLLED_INSTRUCTIONS = 1200  # in the steps whose xs are loaded together
_LARGE_ANGLE = 45  # instructions that a sine seldom runs, but that crowd the cache all the same
_MOST_AHEAD = 32
_MOST_PRODUCTS = 2**14  # for a row in a step. More weights than that leave a processor's cache
_FULL_BLOCK = 128  # threads, once there are rows enough for every processor


class Mapped(NamedTuple):
    kernel: Kernel
    step_seconds: float
    description: str
    load_seconds: float  # to bring the weights to the chip
    layouts: dict[int, Sequence[int]]  # as a `Step` has them


def map_step(step: Step, target: Target) -> Mapped:
    """The fastest kernel for `step`. Raises a `Refusal` that names what rules all of them out."""
    ways = (functools.partial(_map_rows, step, rows, target) for rows in find_rows(step))
    return min(all_that_succeed(ways), key=lambda mapped: mapped.step_seconds)


def _map_rows(step: Step, rows: Rows, target: Target) -> Mapped:
    if rows.count >= 2**31:
        raise Refusal("large-row", "a kernel takes fewer than 2**31 rows")
    products = find_products(step, rows)
    dots = {node: _products(node, rows) for node in step.body.nodes if node.op == "dot_general"}
    if (
        others := sum(n for node, n in dots.items() if node not in products.nodes)
    ) > _MOST_PRODUCTS:
        raise Refusal("large-row", f"a row's {others:,} products in a step are for matmul units")
    options = list(_by_rows(step, rows, target)) if sum(dots.values()) <= _MOST_PRODUCTS else []
    options += _by_teams(step, rows, products, target) if products.nodes else []
    if not options and products.nodes:
        size = nbytes({product.weights.value for product in products.nodes.values()})
        raise Refusal("large-weights", f"its step and {size:,} bytes of weights don't fit the chip")
    if not options:
        reason = f"a row of {_widest(step, rows):,} elements has too much in one step for a block"
        raise Refusal("large-row", reason)
    seconds, mapping = min(options, key=lambda option: option[0])
    loading, layouts = 0.0, dict(step.layouts)
    if mapping.team:
        loading = choice.load_cycles(mapping.team) / target.clock
        layouts.update(_rows_first(step, rows))
    kernel = write_kernel(dataclasses.replace(step, layouts=layouts), rows, mapping)
    return Mapped(kernel, seconds, _describe(rows, mapping), loading, layouts)


def _rows_first(step: Step, rows: Rows) -> Iterator[tuple[int, Sequence[int]]]:
    """Stacks in which a row's elements lie far apart, as `vmap` may leave them, are transposed."""
    first_x, first_y = step.num_consts + step.num_carry, len(step.body.inputs) + step.num_carry
    for position, value in (*enumerate(step.xs, first_x), *enumerate(step.ys, first_y)):
        if rows.local_size(value) > 1 and value.ndim - 1 in rows.axes.get(value, ()):
            axes = [*sorted(rows.axes[value]), *rows.local_axes(value)]
            yield position, [0, *(1 + axis for axis in axes)]


def _by_rows(step: Step, rows: Rows, target: Target) -> Iterator[tuple[float, Mapping]]:
    for threads in _group_sizes(_widest(step, rows), is_lockstep=step.test is None):
        mapping = Mapping(threads, _groups(rows, threads, target))
        kept = sum(_registers(x, rows, threads) for x in (*step.carry_in, *step.xs))
        if kept > min(REGISTERS_PER_THREAD, REGISTERS // (threads * mapping.groups)):
            continue
        kernel = write_kernel(step, rows, mapping)
        if kernel.runs_on(target) and kernel.instructions <= _MOST_INSTRUCTIONS:
            ahead = _steps_ahead(step, rows, mapping, kernel, target)
            seconds = _step_seconds(step, rows, mapping, kernel, target)
            prefetch = _steps_prefetched(step, ahead, kernel, target)
            yield seconds, dataclasses.replace(mapping, ahead=ahead, prefetch=prefetch)


def _by_teams(
    step: Step, rows: Rows, products: Products, target: Target
) -> Iterator[tuple[float, Mapping]]:
    def mapping(team: Team, ahead: int = 1) -> Mapping:
        return Mapping(team.members.size // team.members.groups, team.members.groups, ahead, team)

    def write(team: Team) -> Kernel:
        return write_kernel(step, rows, mapping(team))

    moving = nbytes([*step.xs, *step.ys]) / target.bandwidth
    for cycles, team, ahead in choice.options(step, rows, products, target, write):
        yield max(cycles / target.clock, moving), mapping(team, ahead)


def _describe(rows: Rows, mapping: Mapping) -> str:
    each = "a thread" if mapping.threads == 1 else f"{mapping.threads} threads"
    text = f"{each} for each of {rows.count:,} rows" if rows.count > 1 else each
    if mapping.team is None:
        return text
    members = mapping.team.members
    kind = "a cluster" if members.is_cluster else "a team"
    holder = "a block" if members.blocks == 1 else f"{kind} of {members.blocks} blocks"
    return f"{text}, and the weights on the chip in {holder}" + (
        f" for each {members.rows}" if 1 < members.rows < rows.count else ""
    )


def _widest(step: Step, rows: Rows) -> int:
    computed = (x for node in step.body.nodes if not rules.is_view(node) for x in node.outputs)
    return max(map(rows.local_size, [*step.carry_in, *step.xs, *step.ys, *computed]))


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
    # A thread that has several neighbouring elements to itself reads and writes them piecemeal.
    pieces = (
        min(rows.local_size(x), 4) if mapping.threads == 1 else 1 for x in (*step.xs, *step.ys)
    )
    moved = sum(nbytes([x]) * n for x, n in zip((*step.xs, *step.ys), pieces, strict=True))
    return _busy_seconds(kernel, target) + moved / target.bandwidth


def _busy_seconds(kernel: Kernel, target: Target) -> float:
    """A step's arithmetic is bound by one thread's latency, or by the processors' throughput."""
    latency = (
        target.cycles_per_instruction * kernel.instructions + target.cycles_per_wait * kernel.waits
    )
    warps = kernel.blocks * math.ceil(kernel.block_size / WARP)
    throughput = kernel.instructions * warps / (target.schedulers * target.processors)
    return max(latency, throughput) / target.clock


def _steps_ahead(step: Step, rows: Rows, mapping: Mapping, kernel: Kernel, target: Target) -> int:
    """As many as there are registers for, in two buffers, without making the code long."""
    if step.length is None or not step.xs:
        return 1
    slots = (_registers(x, rows, mapping.threads) for x in step.xs)
    resident = min(-(-kernel.blocks // target.processors) * kernel.block_size, LARGEST_BLOCK)
    registers = min(160, REGISTERS // 2 // resident)
    angles = (node.outputs[0] for node in step.body.nodes if node.op in ("cos", "sin", "tan"))
    code = kernel.instructions + _LARGE_ANGLE * sum(
        _registers(x, rows, mapping.threads) for x in angles
    )
    most = min(registers // (2 * sum(slots)), _UNROLLED_INSTRUCTIONS // max(code, 1))
    return block_size(step.length, max(min(most, _MOST_AHEAD, step.length), 1))


def _steps_prefetched(step: Step, ahead: int, kernel: Kernel, target: Target) -> int:
    """With few rows and short steps, the registers hold too few loads to keep the memory busy.

    Xs are then asked for as long before their use as they take to come.
    """
    if (step.length or 0) * nbytes(step.xs) <= target.cache_bytes:
        return 0
    seconds = max(_busy_seconds(kernel, target), nbytes(step.xs) / target.bandwidth)
    batches = math.ceil(target.memory_seconds / (ahead * seconds))
    return ahead * batches if batches > 2 else 0  # an idle memory answers in under half the time
