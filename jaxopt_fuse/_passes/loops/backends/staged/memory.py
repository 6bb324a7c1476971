"""Estimates the memory that a plan needs."""

from collections.abc import Collection, Iterable, Sequence

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir import frontier, nbytes
from jaxopt_fuse._ir.mobility import Kind, kind
from jaxopt_fuse._ir.primitives import MATMULS, VIEWS
from jaxopt_fuse._passes.loops.backends.staged.split_sums import partial_bytes
from jaxopt_fuse._passes.loops.thin.stages import Plan
from jaxopt_fuse._target import Target

_FRESH_SHARE = 0.9  # of partial results; XLA finds the rest in buffers that are idle at the time
_THREEFRY_WORDS = 4  # for each number drawn: a CPU runs the rounds as a loop over whole arrays


def peak_bytes(plan: Plan, counted_xs: Collection[ir.Value], target: Target) -> int:
    """The most bytes per step that are stacked at one time, results included.

    Of the body's xs only `counted_xs` take part, each until its last use.
    """
    moments = _moments(plan)
    ignored = set(plan.loop.step_xs).difference(counted_xs)
    born = dict.fromkeys(counted_xs, 0)
    dies = dict.fromkeys(counted_xs, 0)
    for time, values in enumerate(moments):
        for value in values - ignored:
            born.setdefault(value, time)
            dies[value] = time
    copies = [0] * len(moments)
    if target.allocates_eagerly:
        born = _earliest(plan, born)
        copies = [_cpu_copies(plan, values) for values in moments]
    return max(
        copies[time] + nbytes(value for value in born if born[value] <= time <= dies[value])
        for time in range(len(moments))
    )


def early_bytes(plan: Plan, steps: int) -> int:
    """What `steps` steps at once add to the arrays that a loop starts from, known beforehand.

    These are the stacks of the small loops, less the stacks and the sums that they replace.
    """
    stacks = nbytes({y for stage in plan.stages for y in stage.ys}) - nbytes(plan.loop.step_ys)
    sums = nbytes(plan.loop.carry_in[index] for index in plan.sums.terms)
    return max(steps * stacks - sums, 0)


def _earliest(plan: Plan, values: Collection[ir.Value]) -> dict[ir.Value, int]:
    """The first moment at which each array can exist, which is when a CPU makes it."""
    born = dict.fromkeys(values, 0)
    for number, stage in enumerate(plan.stages):
        carries = (plan.loop.carry_in[index] for index in stage.carries)
        later = ir.descendants(plan.loop.body, [*carries, *stage.ys])
        born.update(dict.fromkeys(later.intersection(values), 2 * number + 2))
    return born | {y: 0 for stage in plan.stages for y in stage.ys}


def _cpu_copies(plan: Plan, values: set[ir.Value]) -> int:
    """What a CPU holds per step besides `values`, in order to compute or to read them."""
    products = (node for node in plan.sums.nodes if node.op in MATMULS)
    transposed = [node.inputs[0].size for node in products if values.issuperset(node.inputs)]
    drawn = (value for value in values if value.op == "random_bits")
    matmuls = (node for node in plan.loop.body.nodes if node.op in MATMULS)
    ports = {v for n in matmuls if not plan.loop.is_recurrent(n) for v in (*n.inputs, *n.outputs)}
    widened = (value for value in values & ports if value.dtype.itemsize < 4)
    return 4 * (_size(widened) + max(transposed, default=0) + _THREEFRY_WORDS * _size(drawn))


def _size(values: Iterable[ir.Value]) -> int:
    return sum(value.size for value in values)


def scratch_bytes(plan: Plan, block: int, target: Target) -> int:
    """What a GPU holds besides the stacked arrays to run `block` steps at once, rather than one."""
    sums = [plan.loop.carry_in[index] for index in plan.sums.terms]
    total = int(_FRESH_SHARE * partial_bytes(plan, block, target))
    if block < plan.loop.length:
        # A block's share of each sum is in float32, and a narrower sum gets a float32 copy too.
        return total + sum(8 * v.size if v.dtype.itemsize < 4 else v.nbytes for v in sums)
    # A step had to write out any product that it then cut up among several sums.
    largest = max((value.size for value in sums), default=0)
    return total - max((v.nbytes for v in plan.sums.sources if v.size > largest), default=0)


def _moments(plan: Plan) -> list[set[ir.Value]]:
    """The arrays that each phase reads or writes."""
    stacked = set(plan.given)
    moments = []
    for stage in plan.stages:
        moments += [_vectorised(plan, stage.xs, stacked), {*stage.xs, *stage.ys}]
        stacked.update(stage.xs, stage.ys)
    return [*moments, _vectorised(plan, plan.wanted, stacked)]


def _vectorised(plan: Plan, wanted: Sequence[ir.Value], stacked: set[ir.Value]) -> set[ir.Value]:
    """The arrays involved in computing `wanted`, given that cheap operations fuse."""
    varying = plan.loop.varying
    written = list(wanted)
    for node in ir.ancestors(wanted, stop=stacked):
        if kind(node) is not Kind.CHEAP:
            written += [*node.inputs, *node.outputs]
    arrays = frontier(written, lambda value: value in stacked or value.op not in VIEWS)
    return {*arrays, *frontier(wanted, stacked.__contains__)} & varying
