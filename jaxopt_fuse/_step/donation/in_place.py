"""Calls a program that donates, on copies of whatever the caller may still want.

One program serves every call, so sparing an array compiles nothing. A copy that is donated takes
the place of the result that `jax.jit` would allocate, so it costs no memory either.
"""

import contextlib
import contextvars
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax

from jaxopt_fuse._host.arguments import is_concrete
from jaxopt_fuse._host.warn import warn_caller
from jaxopt_fuse._packing.buffers import (
    copy_leaf,
    explain_deletion,
    in_memory,
    needs_program_to_copy,
)
from jaxopt_fuse._step.call.flat import Convention
from jaxopt_fuse._step.call.shardings import replicated
from jaxopt_fuse._step.call.signature import Arguments
from jaxopt_fuse._step.call.static import is_static
from jaxopt_fuse._step.donation import room
from jaxopt_fuse._step.donation.census import Census, Reader, paths_to_leaves, picker
from jaxopt_fuse._step.donation.copies import Copier, is_spread, shared
from jaxopt_fuse._step.donation.ledger import Ledger, Verdict
from jaxopt_fuse._step.objects.freezing import hides_parts, reveal

_Made = list[list[Any]]  # empty until the program has returned its outputs

_SETTLING_CALLS = 16  # fewer are not worth a `Reader`, which costs as much as ten short calls

_consume_all = contextvars.ContextVar("consume_all", default=False)


@contextlib.contextmanager
def consuming() -> Iterator[None]:
    """Calls in this block spare nothing, as in a loop that has settled."""
    token = _consume_all.set(True)
    try:
        yield
    finally:
        _consume_all.reset(token)


class Owner:
    """What all the programs of one function share."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.ledger = Ledger()
        self.copy = Copier()
        self.closed_over: Sequence[Any] = ()
        self._has_warned = False

    def warn_of_no_room(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn_caller(
                f"A second copy of the state of {self.name} does not fit on the device, so the "
                "call deletes the arrays that it replaces, even those that you still hold. To "
                "keep them, move them to the host first with jax.device_get. To silence this, "
                "name the state in donate_argnums."
            )


class InPlace:
    """Runs `program` for calls of one structure, and with the same static leaves.

    Args:
      program: Takes the runs of `convention`.
      hidden: Such a call, with whatever is static hidden.
      census: Of the same call, as it was made.
    """

    def __init__(
        self, owner: Owner, convention: Convention, program: Any, hidden: Arguments, census: Census
    ) -> None:
        self._owner, self._convention, self.program = owner, convention, program
        leaves, treedef, _ = census
        flags = list(_static_flags(hidden))
        dynamic = [index for index, flag in enumerate(flags) if not flag]
        self._inputs = picker(dynamic)
        self._statics = picker([index for index, flag in enumerate(flags) if flag])
        # A static argument may be a pytree of arrays, which `==` cannot compare.
        is_comparable = all(isinstance(x, Hashable) for x in self._statics(leaves))
        self._treedef = treedef if is_comparable else None
        self._constants = self._typed_statics(leaves) if any(flags) and is_comparable else None

        self._donated = [index for index, _ in convention.donated]
        self._given = picker(self._donated)
        paths = paths_to_leaves(treedef)
        # `args`, `kwargs` and their pair are our own, so who holds them says nothing of the caller.
        paths = [paths[dynamic[index]][2:] for index in self._donated]
        watched = {node: at for at, node in enumerate(sorted({x for p in paths for x in p}))}
        self._watched = picker(list(watched))
        self._slots = owner.ledger.slots(
            tuple(tuple(watched[node] for node in path) for path in paths),
            tuple(index in convention.expendable for index in self._donated),
        )

        order = [*convention.computed, *(output for _, output in convention.handed_back)]
        places = {output: place for place, output in enumerate(order)}
        self._returned = picker([places[output] for _, output in convention.donated])
        self._unchanged = picker([index for index, _ in convention.handed_back])
        self._placements = [convention.placement(*pair) for pair in convention.handed_back]
        self._outputs = picker([places[output] for output in range(len(order))])
        self._hides = hides_parts(convention.result)
        self._checks_always = False
        self._calls = 0
        self.reader: Reader | None = None

    def accepts(self, census: Census) -> bool:
        if census[1] is not self._treedef and (self._treedef is None or census[1] != self._treedef):
            return False
        return self._constants is None or self._typed_statics(census[0]) == self._constants

    def __call__(self, census: Census, careful: bool = False) -> Any:
        """If `careful`, look for shared buffers even where none are expected."""
        self._calls += 1
        if self.reader is None and self._treedef is not None and self._calls >= _SETTLING_CALLS:
            self.reader = Reader(self._treedef)
        inputs = self._inputs(census[0])
        made: _Made = []
        try:
            if self._donated:
                ledger, given = self._owner.ledger, self._given(inputs)
                verdict = ledger.review(self._slots, given, self._watched(census[2]))
                is_routine = verdict.stands_for is not None and not careful
                if is_routine and verdict.is_ours and not (verdict.spared or self._checks_always):
                    self._launch(inputs, made)
                else:
                    self._run_on_copies(list(inputs), verdict, is_routine, made)
                ledger.record(verdict, given, self._returned(made[0]))
            else:
                self._launch(inputs, made)
            return self._result(inputs, made[0])
        except KeyboardInterrupt as interrupt:
            if made:
                vars(interrupt)["result"] = self._result(inputs, made[0])
            raise

    def _launch(self, operands: Sequence[Any], made: _Made) -> None:
        # Ctrl-C is raised as a call returns. With `outputs = program(...)` they would be lost.
        made.extend(itertools.starmap(self.program, [self._convention.split(operands)]))

    def _result(self, inputs: Sequence[Any], outputs: Any) -> Any:
        if self._placements:
            outputs = self._outputs(outputs + self._hand_back(self._unchanged(inputs), outputs))
        result = self._convention.result.unflatten(outputs)
        return reveal(result) if self._hides else result

    def _typed_statics(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        values = self._statics(leaves)
        return list(map(type, values)), list(map(hash, values)), values

    def _run_on_copies(
        self, inputs: list[Any], verdict: Verdict, is_routine: bool, made: _Made
    ) -> None:
        spared = [] if _consume_all.get() else [self._donated[slot] for slot in verdict.spared]
        spared = [index for index in spared if is_concrete(inputs[index])]
        is_sure = is_routine and verdict.is_ours and not self._checks_always
        if spared and room.has_room([inputs[i] for i in spared], lambda: self._scratch(inputs)):
            try:
                return self._run(inputs, spared, is_sure, is_routine, made)
            except (RuntimeError, ValueError) as error:
                alive = not any(x.is_deleted() for x in filter(is_concrete, inputs))
                if not (room.is_out_of_memory(error) and alive):
                    raise
        if spared:
            self._owner.warn_of_no_room()
            is_sure = is_routine = False
        return self._run(inputs, [], is_sure, is_routine, made)

    def _run(
        self, inputs: list[Any], spared: list[int], is_sure: bool, is_routine: bool, made: _Made
    ) -> None:
        consumed = set(self._donated).difference(spared)
        if consumed and not is_sure:
            twins = shared(inputs, consumed, self._owner.closed_over)
            # XLA logs an error for a shared buffer, and can crash if it is spread over devices.
            self._checks_always = self._convention.has_lookalikes and (
                bool(twins) or any(is_spread(inputs[index]) for index in consumed)
            )
            spared = [*spared, *twins]
        operands = inputs.copy()
        copies = self._owner.copy([inputs[index] for index in spared]) if spared else []
        for index, copy in zip(spared, copies, strict=True):
            operands[index] = copy
        if self._convention.in_shardings is None:  # JAX would reuse the trace for another memory
            for index, kind in zip(self._donated, self._convention.memories, strict=True):
                operands[index] = in_memory(kind, operands[index])
        self._launch(operands, made)
        if not is_routine:
            for index in consumed:
                explain_deletion(inputs[index])

    def _scratch(self, inputs: list[Any]) -> int:
        """The bytes that the program needs besides its inputs. It is compiled only once."""
        compiled = self.program
        if hasattr(compiled, "lower"):
            compiled = compiled.lower(*self._convention.split(inputs)).compile()
        if (memory := compiled.memory_analysis()) is None:
            return 0
        return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes

    def _hand_back(self, leaves: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """Unchanged `leaves`, as arrays in the place where the program would have put them."""
        beside = outputs[0].sharding if outputs and outputs[0].committed else None
        return [
            leaf
            if place is None and isinstance(leaf, jax.Array) and (beside is None or leaf.committed)
            else _placed(leaf, place, beside)
            for leaf, place in zip(leaves, self._placements, strict=True)
        ]


def _placed(leaf: Any, place: Any, beside: Any) -> Any:
    if place is None and beside is not None:
        place = replicated(beside)
    if not isinstance(leaf, jax.Array):
        return jax.device_put(copy_leaf(leaf), place)  # on a CPU it would share NumPy's memory
    is_there = leaf.committed and place in (leaf.sharding, getattr(leaf.sharding, "spec", None))
    if is_there:
        return leaf
    return jax.device_put(in_memory("device", leaf) if needs_program_to_copy(leaf) else leaf, place)


def _static_flags(hidden: Arguments) -> Iterator[bool]:
    """For each leaf of the call that `hidden` stands for, whether it is static."""
    for node in jax.tree.leaves(hidden.values(), is_static):
        yield from [True] * len(jax.tree.leaves(node.value)) if is_static(node) else [False]
