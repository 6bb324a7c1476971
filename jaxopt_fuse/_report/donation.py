"""What is donated and why, and the option that would donate more."""

from collections.abc import Iterator, Sequence

import jax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir.primitives import CALLS, CONTROL_FLOW, REARRANGING, SCATTERS
from jaxopt_fuse._report.borrowed import shared_with_numpy
from jaxopt_fuse._report.findings import BY_HAND, Donation, format_bytes, listed
from jaxopt_fuse._report.program import Program, with_donation
from jaxopt_fuse._step.call.signature import Key
from jaxopt_fuse._step.donation.copies import shared
from jaxopt_fuse._step.donation.reuse import Reuse
from jaxopt_fuse._step.plan import Plan

# A small array that merely has the type of a result is not worth a change to anyone's code.
_FEWEST_BYTES_OF_A_GUESS = 2**16
_KEEP_ELEMENTS = REARRANGING | SCATTERS | CALLS | CONTROL_FLOW | {"select_n"}


def find_donations(program: Program, plan: Plan) -> Iterator[Donation]:
    copied, lookalikes = _copied(program), _lookalikes(program, plan)
    for key, indices in _inputs(program).items():
        buffers = [program.buffers[index] for index in indices]
        reused = [program.buffers[index] for index in indices if index not in copied]
        reasons = dict.fromkeys(copied[index] for index in indices if index in copied)
        verdict = _reason(program, plan, indices, not lookalikes.isdisjoint(indices))
        yield Donation(
            argument=program.step.signature.name(key),
            bytes=sum(buffer.nbytes for buffer in buffers),
            offered_bytes=sum(buffer.nbytes for buffer in buffers if buffer.offered),
            reused_bytes=sum(buffer.nbytes for buffer in reused if buffer.reused),
            reason="; ".join([verdict, *reasons]),
        )


def _copied(program: Program) -> dict[int, str]:
    """Why the call copies a buffer that is donated by hand, although the program could reuse it."""
    if program.step.options.donates_automatically:
        return {}  # a settled loop passes the step's own results
    leaves = program.leaves
    reused = {i: leaves[i] for i, x in enumerate(program.buffers) if x.offered and x.reused}
    twins = dict.fromkeys(shared(leaves, reused), "a buffer that is passed twice is copied")
    return twins | dict.fromkeys(shared_with_numpy(reused), "memory shared with NumPy is copied")


def _reason(program: Program, plan: Plan, indices: Sequence[int], has_lookalike: bool) -> str:
    reuse, is_offered = plan.reuse, any(program.buffers[index].offered for index in indices)
    assert reuse is not None
    if all(isinstance(plan.graph.inputs[index].aval, jax.ref.AbstractRef) for index in indices):
        return "it is a jax.Ref, which changes in place"
    if not program.step.options.donates_automatically:
        return BY_HAND if is_offered else "not donated by hand"
    if all(index in reuse.unchanged for index in indices):
        return "it is returned unchanged"
    changed = (reuse.successors.keys() - reuse.unchanged.keys()).intersection(indices)
    if not changed and has_lookalike:
        return "a result is made from it, but is not recognised as its next value"
    if not changed:
        return "its next value is not returned, or not in the same shape and dtype"
    if not is_offered:
        if reuse.state.is_train_step:
            return "its next value is in other memory, or is an argument that is returned as it was"
        return "the function is not a train step"
    rest = "; that of another part is not recognised" if has_lookalike else ""
    if reuse.expendable.issuperset(changed):
        return f"it is packed, and its next value is returned{rest}"
    return f"its next value is returned; in place once the caller lets go of earlier results{rest}"


def advise_on_donation(program: Program, plan: Plan) -> Iterator[str]:
    assert plan.reuse is not None
    guessed = _guessed(program, plan)
    state = [key for key in state_arguments(program, plan.reuse) if key not in program.donated]
    missed = [key for key, _ in program.call.items() if key in {*state, *guessed}]
    if not missed:
        return
    names = listed([program.step.signature.name(key) for key in missed])
    options = program.step.options
    own = "`donate`" if options.donate else "`donate_argnums` and `donate_argnames`"
    if not options.donates_automatically and plan.reuse.state.is_train_step and not guessed:
        keys, change = None, f"Leaving out {own}"
    else:
        keys = [key for key, _ in program.call.items() if key in {*missed, *program.donated}]
        chosen = program.step.signature.donating(keys).items()
        change = f"`{', '.join(f'{name}={value!r}' for name, value in chosen)}`"
        change += f" in place of {own}" if options.donate else ""
    changed = Program(with_donation(program.jitted, keys), program.call)
    if (gain := changed.reused_bytes - program.reused_bytes) > 0 and not _is_worse(
        changed, program
    ):
        yield (
            f"{change} would donate {names} and reuse {format_bytes(gain)} more, if you don't "
            "need the old value after the call."
        )


def _is_worse(changed: Program, program: Program) -> bool:
    """Donation by hand takes whole arguments, and no longer hands back what is unchanged."""
    return changed.peak_bytes > program.peak_bytes + _FEWEST_BYTES_OF_A_GUESS


def state_arguments(program: Program, reuse: Reuse) -> list[Key]:
    """Those that have a leaf whose next value is returned."""
    changed = reuse.successors.keys() - reuse.unchanged.keys()
    return [key for key, indices in _inputs(program).items() if not changed.isdisjoint(indices)]


def _guessed(program: Program, plan: Plan) -> list[Key]:
    """The arguments that a result seems to replace, although no rule says so.

    Beside a gradient, only a buffer that is written to counts: a prediction replaces no batch.
    """
    has_gradient = any(node.is_backward for node in ir.walk(plan.original))
    lookalikes, found = _lookalikes(program, plan, only_written=has_gradient), []
    for key, indices in _inputs(program).items():
        matched = [program.buffers[index] for index in indices if index in lookalikes]
        matched = [buffer for buffer in matched if not buffer.offered]
        is_whole_tree = len(matched) == len(indices) > 1 and not has_gradient
        if is_whole_tree or sum(buffer.nbytes for buffer in matched) >= _FEWEST_BYTES_OF_A_GUESS:
            found.append(key)
    return found


def _lookalikes(program: Program, plan: Plan, *, only_written: bool = False) -> set[int]:
    """The inputs with no successor for which a spare result of their type is computed."""
    graph, reuse = plan.original, plan.reuse
    assert reuse is not None
    taken = {*reuse.successors.values(), *reuse.unchanged.values()}
    spare = {at: value for at, value in enumerate(graph.outputs) if at not in taken}
    found = set()
    for indices in _inputs(program).values():
        free = [i for i in indices if i not in reuse.successors and i not in reuse.unchanged]
        reached = _made_from(graph, {graph.inputs[index] for index in free}, only_written)
        for index in free:
            old = graph.inputs[index]
            for at, new in spare.items():
                if new in reached and (new.shape, new.dtype) == (old.shape, old.dtype):
                    found.add(index)
                    del spare[at]
                    break
    return found


def _made_from(graph: ir.Graph, values: set[ir.Value], only_written: bool) -> set[ir.Value]:
    """What the forward pass computes from `values`, or with `only_written` fills from them."""
    reached = set(values)
    for node in graph.nodes:
        is_followed = not node.is_backward and (node.op in _KEEP_ELEMENTS or not only_written)
        if is_followed and not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    return reached


def _inputs(program: Program) -> dict[Key, list[int]]:
    """The positions of each argument's buffers."""
    inputs: dict[Key, list[int]] = {}
    for index, buffer in enumerate(program.buffers):
        inputs.setdefault(buffer.argument, []).append(index)
    return inputs
