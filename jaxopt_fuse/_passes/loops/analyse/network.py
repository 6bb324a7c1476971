"""Tells a recurrent network, which gains from thinning, from other loops that have weights."""

import math

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir import is_float
from jaxopt_fuse._ir.mobility import first_outside
from jaxopt_fuse._ir.primitives import MATMULS, MOVABLE
from jaxopt_fuse._ir.ties import picks_among
from jaxopt_fuse._passes.loops.analyse.surroundings import Site
from jaxopt_fuse._scan.loop import Loop
from jaxopt_fuse._scan.refusal import Refusal
from jaxopt_fuse._target import LoopSize, Target

LARGEST_CELL = 4000  # operations, in one step or in one unrolled iteration


def has_weights(loop: Loop) -> bool:
    """Whether every step multiplies by the same matrix."""
    return loop.length > 1 and any(loop.weight_side(node) is not None for node in loop.body.nodes)


def may_hold_weights(loop: Loop, site: Site) -> bool:
    """Whether a generated kernel is likely to keep the recurrent weights of `loop` on the chip."""
    context, target = site.context, site.target
    if "kernels" not in context.passes or target.architecture is None or context.auto_sharded:
        return False
    sides = {node: loop.weight_side(node) for node in loop.body.nodes if loop.is_recurrent(node)}
    weights = {node.inputs[side] for node, side in sides.items() if side is not None}
    return ir.nbytes(weights) <= target.processors // 2 * target.shared_bytes


def why_not_thinned(loop: Loop, site: Site) -> Refusal | None:
    """Why a loop that `has_weights` keeps its matmuls, if it does."""
    body = loop.body
    if not loop.node.effects and any(node.op in ("scan", "while") for node in ir.walk(body)):
        return Refusal("holds-a-loop", "it holds another loop, which is considered on its own")
    if (pinned := first_outside(loop.scan.body.nodes, MOVABLE)) is not None:
        code = "has-effects" if loop.node.effects else "unknown-operation"
        return Refusal(code, f"its body calls {pinned.op}, which is not known to be safe to move")
    readers = {user for y in loop.ys for user in site.graph.users(y) if user.op == "scan"}
    if any(map(_rematerialises, [loop.node, *readers])):
        reason = "its body is under jax.checkpoint, which asks for memory to be saved"
        return Refusal("checkpointed", reason)
    invariant = ir.Graph((), (n for n in body.nodes if n.outputs[0] not in loop.varying), ())
    if any(node.op == "custom_vjp_call" for node in ir.walk(invariant)):
        reason = "a weight has a custom gradient, which must see each step's share"
        return Refusal("custom-gradient", reason)
    if len(body.nodes) > LARGEST_CELL:
        return Refusal("large-step", f"its body has over {LARGEST_CELL} operations")
    leaving = (x for x in loop.contenders if x in loop.varying and x not in loop.cycles)
    if not site.target.keeps_barriers and picks_among(body, leaving):
        reason = "it compares values with their maximum, and XLA could round them twice outside it"
        return Refusal("exact-tie", reason)

    state = [value for value in loop.carry_in if is_float(value) and value in loop.cycles]
    affected = ir.descendants(body, state)
    matmuls = [node for node in body.nodes if node.op in MATMULS]
    if affected.isdisjoint([*loop.step_ys, *(node.outputs[0] for node in matmuls)]):
        reason = "no step depends on the one before, so the loop is there to bound memory"
        return Refusal("independent-steps", reason)
    for node in filter(loop.is_recurrent, matmuls):
        if any(value in loop.varying and value not in affected for value in node.inputs):
            reason = "each step has weights of its own, as in a scan over layers"
            return Refusal("weights-per-step", reason)
    return _why_not_at_this_size(loop, site) if loop.is_on_one_device else None


def _rematerialises(scan: ir.Node) -> bool:
    return any(node.op == "remat2" for node in ir.Scan.of(scan).body.nodes)


def _why_not_at_this_size(loop: Loop, site: Site) -> Refusal | None:
    weights = activations = rows = 0
    for node in loop.body.nodes:
        if (side := loop.weight_side(node)) is None:
            continue
        weight, x, product = node.inputs[side], node.inputs[1 - side], node.outputs[0]
        # These gain more than time: accuracy, or a far better kernel.
        if weight.dtype.itemsize < 4 or node.op != "dot_general":
            return None
        weights += weight.size
        activations += max(x.size, product.size)
        summed = math.prod(weight.shape[i] for i in node.params["dimension_numbers"][0][side])
        rows = max(rows, product.size * summed // max(weight.size, 1))
    width = rows * weights / max(activations, 1)
    # Thinning saves going over the weights in every step, and goes over the activations once more.
    if rows > site.target.cached_rows and width <= rows**2 / 4:
        reason = "its batch is large beside its weights, and runs faster step by step, in cache"
        return Refusal("fits-in-cache", reason)
    if _is_tiny(
        LoopSize(rows, loop.length, loop.length * weights), site.target, site.around.repeated
    ):
        return Refusal("tiny", "it is so short and small that its matmuls run faster step by step")
    return None


def _is_tiny(size: LoopSize, target: Target, is_repeated: bool) -> bool:
    largest = target.tiny_loop if is_repeated else target.tiny_outer_loop
    return all(x <= most for x, most in zip(size, largest, strict=True))
