"""Chooses a team and its tilings, by an estimate of a step's cycles. Fitted on an H100."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jaxopt_fuse._ir import Value
from jaxopt_fuse._kernels.kernel import Kernel, largest_team
from jaxopt_fuse._kernels.ops import rules, scalars
from jaxopt_fuse._kernels.rows import Rows
from jaxopt_fuse._kernels.step import Step
from jaxopt_fuse._kernels.teams.products import Products, Weights
from jaxopt_fuse._kernels.teams.source import period
from jaxopt_fuse._kernels.teams.team import VECTOR, WORDS_PER_PIECE, Members, Team, Tiling, itemsize
from jaxopt_fuse._kernels.writer import Writer
from jaxopt_fuse._target import REGISTERS, REGISTERS_PER_THREAD, WARP, Target

_BLOCK_SIZES = 128, 256, 512
_TEAM_SIZES = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64
_MOST_ROWS = 32  # of a team
_MOST_TILES = 8  # of a warp
_LEAST_SHARE = 0.25  # of shared memory, since small weights have buffers too
_SPARE_REGISTERS = 32  # for addresses and counters
_CLUSTERED_SHARE = 0.86  # of the processors; a cluster cannot straddle two groups of them

# In cycles.
_MMA = 1.6  # for each on a processor
_CROWDING = 1  # for each register that the rest of the step cannot use
_PRODUCT = 300  # two barriers, and the first and last of a chain of sums
_LOAD_LATENCY = 3000
_LOAD_PIECE = 60  # a chunk of a tile
_SHARED_BYTES_PER_CYCLE = 128
# The latency of an exchange, and the bytes that a block sends or receives in a cycle.
_CLUSTER = 350, 16
_SCATTERED = 1200, 32


class Option(NamedTuple):
    cycles: float
    team: Team
    ahead: int


def options(
    step: Step, rows: Rows, products: Products, target: Target, write: Callable[[Team], Kernel]
) -> Iterator[Option]:
    """The best tilings for each team that has room for the weights and for the rest of the step."""
    uses = collections.Counter(product.weights for product in products.nodes.values())
    weight_bytes = sum(math.prod(x.shape) * itemsize(x.format) for x in uses)
    width = period(step, rows)
    slots = functools.cache(lambda threads: functools.cache(Writer(rows, threads, width, ()).slots))
    live = functools.cache(lambda threads: _most_live(step, slots(threads)))
    rests: dict[int, Kernel] = {}  # by the threads of a row: the step of one, without its products
    for members in _teams(products, weight_bytes, target):
        threads = members.size // members.groups
        limit = min(REGISTERS // members.size, REGISTERS_PER_THREAD)
        free = limit - _SPARE_REGISTERS - live(threads)
        if free < 0:
            continue
        tilings = {}
        for weights in uses:
            share = math.prod(weights.shape) * itemsize(weights.format) / weight_bytes
            room = int(share * free), int(max(share, _LEAST_SHARE) * target.shared_bytes)
            tilings[weights] = min(
                _tilings(weights, members, *room, target), key=_cycles, default=None
            )
        if None in tilings.values():
            continue
        team = Team(members, products, tilings)  # type: ignore[arg-type]
        if threads not in rests:
            kernel = write(team)
            own = (kernel.shared_bytes - team.shared_bytes) // members.groups
            rests[threads] = dataclasses.replace(kernel, shared_bytes=own)
        rest = rests[threads]
        shared_bytes = team.shared_bytes + members.groups * rest.shared_bytes
        if shared_bytes <= target.shared_bytes:
            registers = limit - free + sum(x.registers for x in team.tilings.values())
            resident = min(
                limit // registers * (REGISTERS // members.size // limit),
                target.shared_bytes // shared_bytes,
            )
            multiplying = sum(count * _cycles(team.tilings[x]) for x, count in uses.items())
            cycles = _step_cycles(team, rest, multiplying, max(resident, 1), target)
            more = 2 * _registers(step.xs, slots(threads))
            has_room = more <= max(limit - registers, _SPARE_REGISTERS // 2)
            yield Option(cycles, team, 2 if has_room and step.xs and step.length != 1 else 1)


def load_cycles(team: Team) -> float:
    pieces = sum(x.tiles * x.chunks for x in team.tilings.values()) * team.members.size / WARP
    return _LOAD_LATENCY + pieces * _LOAD_PIECE


def _teams(products: Products, weight_bytes: int, target: Target) -> Iterator[Members]:
    """Those that could hold the weights, and that would not be mostly idle."""
    fewest = weight_bytes / (4 * REGISTERS + target.shared_bytes)
    for blocks, size in itertools.product(_TEAM_SIZES, _BLOCK_SIZES):
        is_cluster = 1 < blocks <= target.largest_cluster
        if not fewest <= blocks <= min(largest_team(target, is_cluster), max(16 * fewest, 1)):
            continue
        for count in (2**n for n in range(_MOST_ROWS.bit_length())):
            owners = min(count, 1 << blocks.bit_length() - 1)
            if count < 2 * products.rows_alike and count // owners * WARP <= size:
                yield Members(blocks, owners, count // owners, size, is_cluster)


def _tilings(
    weights: Weights, members: Members, registers: int, shared_bytes: int, target: Target
) -> Iterator[Tiling]:
    formats = dict.fromkeys([weights.format if target.has_mma else "Exact"])
    formats |= {"Exact": None} if weights.format == "TensorFloat32" else {}
    downs = [n for n in (1, 2, 3, 4, 6, 8) if members.blocks % n == 0]
    warps = [n for n in (1, 2, 4, 8, 16) if n * WARP <= members.size]
    for format, blocks_down, warps_down in itertools.product(formats, downs, warps):
        tiling = Tiling.of(weights, format, members, blocks_down, warps_down)
        if tiling is None or tiling.tiles > _MOST_TILES:
            continue
        held = (registers - 4 * tiling.tiles) // (WORDS_PER_PIECE * tiling.tiles)
        if held < tiling.chunks:
            tiling = dataclasses.replace(tiling, held=max(held, 0))
        if tiling.shared_bytes <= shared_bytes:
            yield tiling


def _cycles(tiling: Tiling) -> float:
    """Of one product, with its exchanges."""
    team, warps = tiling.members, tiling.members.size // WARP
    pieces = warps * tiling.tiles * tiling.chunks
    if tiling.format == "Exact":
        passes, work = team.rows, team.rows * (2 * pieces + 3 * warps * tiling.tiles)
    else:
        passes = math.ceil(team.rows / 8)
        work = round(passes * 2 * pieces * _MMA)
    read = passes * (tiling.overflow_bytes + warps * tiling.chunks * WARP * VECTOR)
    sums = 8 * tiling.warps_down * team.rows * tiling.width
    loads = read / _SHARED_BYTES_PER_CYCLE
    cycles = _PRODUCT + max(work, loads) + min(work, loads) / 4 + sums / _SHARED_BYTES_PER_CYCLE
    cycles += _CROWDING * tiling.registers
    if team.blocks == 1:
        return cycles
    latency, rate = _CLUSTER if team.is_cluster else _SCATTERED
    copies = team.blocks if team.is_cluster else max(team.owners, tiling.blocks_down)
    moved = team.groups * (copies * VECTOR * tiling.span + team.blocks * 4 * tiling.width)
    return cycles + 2 * latency + moved / rate


def _step_cycles(
    team: Team, rest: Kernel, multiplying: float, resident: int, target: Target
) -> float:
    """Teams that the card has no room for run after the others."""
    members = team.members
    issuing = rest.instructions * members.size / (WARP * target.schedulers)
    latency = (
        max(2 * rest.instructions, issuing) + target.cycles_per_wait * rest.waits + multiplying
    )
    is_straddling = members.is_cluster and members.blocks > 2
    at_once = int(target.processors * (_CLUSTERED_SHARE if is_straddling else 1)) // members.blocks
    turns = math.ceil(team.count / at_once)
    busy = issuing + multiplying / 2
    return math.ceil(turns / resident) * latency + (turns - math.ceil(turns / resident)) * busy


def _registers(values: Iterable[Value], slots: Callable[[Value], int]) -> int:
    return sum(slots(value) * scalars.type_of(value.dtype).words for value in values)


def _most_live(step: Step, slots: Callable[[Value], int]) -> int:
    """The registers that a thread needs for the step's values, with the next step's xs."""

    def stored(value: Value) -> Value:
        while value.node is not None and rules.is_view(value.node):
            value = value.node.inputs[0]
        return value

    live, most = set(map(stored, step.body.outputs)), 0
    for node in reversed(step.body.nodes):
        if not rules.is_view(node):
            live = live.difference(node.outputs).union(map(stored, node.inputs))
            most = max(most, _registers(live - step.in_memory, slots))
    return most + _registers(step.xs, slots)
