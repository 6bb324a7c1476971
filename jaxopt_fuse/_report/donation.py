"""What is donated and why, and the option that would donate more."""

from collections.abc import Iterator, Sequence

import jax

from jaxopt_fuse._report.findings import Donation, format_bytes, listed
from jaxopt_fuse._report.program import Program, with_donation
from jaxopt_fuse._step.call.signature import Key
from jaxopt_fuse._step.donation.reuse import Reuse
from jaxopt_fuse._step.plan import Plan

# A small array that merely has the type of a result is not worth a change to anyone's code.
_FEWEST_BYTES_OF_A_GUESS = 2**16


def find_donations(program: Program, reuse: Reuse) -> Iterator[Donation]:
    for key, indices in _inputs(program).items():
        buffers = [program.buffers[index] for index in indices]
        yield Donation(
            argument=program.step.signature.name(key),
            bytes=sum(buffer.nbytes for buffer in buffers),
            offered_bytes=sum(buffer.nbytes for buffer in buffers if buffer.offered),
            reused_bytes=sum(buffer.nbytes for buffer in buffers if buffer.reused),
            reason=_reason(program, reuse, key, indices),
        )


def _reason(program: Program, reuse: Reuse, key: Key, indices: Sequence[int]) -> str:
    if not program.step.options.donates_automatically:
        return "donated by hand" if key in program.donated else "not donated by hand"
    if all(index in reuse.unchanged for index in indices):
        return "it is returned unchanged"
    if reuse.successors.keys().isdisjoint(indices):
        return "its next value is not returned"
    if key not in program.donated:
        if reuse.state.is_train_step:
            return "it is also returned as it was, or its next value is in other memory"
        return "the function is not a train step"
    if reuse.expendable.issuperset(reuse.successors.keys() & indices):
        return "it is packed, and its next value is returned"
    return "its next value is returned; in place once the caller lets go of earlier results"


def advise_on_donation(program: Program, plan: Plan, reuse: Reuse) -> Iterator[str]:
    missed = [key for key in _replaced(program, plan, reuse) if key not in program.donated]
    if not missed:
        return
    names = listed([program.step.signature.name(key) for key in missed])
    by_hand = not program.step.options.donates_automatically
    if by_hand and reuse.state.is_train_step:
        keys, change = None, "Leaving out `donate_argnums` and `donate_argnames`"
    else:
        keys = [key for key, _ in program.call.items() if key in {*missed, *program.donated}]
        options = program.step.signature.donating(keys).items()
        change = f"`{', '.join(f'{name}={value!r}' for name, value in options)}`"
    changed = Program(with_donation(program.jitted, keys), program.call)
    if (gain := changed.reused_bytes - program.reused_bytes) > 0:
        yield (
            f"{change} would donate {names} and reuse {format_bytes(gain)} more, if you don't "
            "need the old value after the call."
        )


def state_arguments(program: Program, reuse: Reuse) -> list[Key]:
    """Those that have a leaf whose next value is returned."""
    changed = reuse.successors.keys() - reuse.unchanged.keys()
    return [key for key, indices in _inputs(program).items() if not changed.isdisjoint(indices)]


def _replaced(program: Program, plan: Plan, reuse: Reuse) -> list[Key]:
    """The state or, failing that, the one argument that has the types of part of the result."""
    if (found := state_arguments(program, reuse)) or any(
        x.is_backward for x in plan.original.nodes
    ):
        return found
    result = plan.result.unflatten(plan.graph.outputs)
    parts = [result, *result] if isinstance(result, tuple | list) else [result]
    returned = [[(x.shape, x.dtype) for x in jax.tree.leaves(part)] for part in parts]
    for key, indices in _inputs(program).items():
        values = [plan.graph.inputs[index] for index in indices]
        is_worth_it = len(values) > 1 or values[0].nbytes >= _FEWEST_BYTES_OF_A_GUESS
        if is_worth_it and [(x.shape, x.dtype) for x in values] in returned:
            found.append(key)
    return found if len(found) == 1 else []


def _inputs(program: Program) -> dict[Key, list[int]]:
    """The positions of each argument's buffers."""
    inputs: dict[Key, list[int]] = {}
    for index, buffer in enumerate(program.buffers):
        inputs.setdefault(buffer.argument, []).append(index)
    return inputs
