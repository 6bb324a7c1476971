"""Keeps track of which arrays a function returned, and of whether its caller lets go of them.

A plain array is consumed only if the function returned it, and its predecessor, which the function
also returned, is gone. Weak references tell both. Reference counts then tell when the caller
departs from its habit: `best = state` gives the state one more holder than it had on the calls
that were safe. Counts are only ever compared with earlier counts, so it doesn't matter how many
references an interpreter or a wrapper adds to each call.
"""

import dataclasses
import functools
import itertools
import operator
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxopt_fuse._packing.buffers import explain_deletion

_LONGEST_MEMORY = 16  # calls
_NOTHING = itertools.repeat(None)


@dataclasses.dataclass(frozen=True, eq=False)
class Slots:
    """The donated inputs of a program.

    Attributes:
      paths: For each, the positions among the reference counts of itself and its containers.
      expendable: For each, whether it is consumed unless somebody is seen to keep it.
    """

    paths: Sequence[Sequence[int]]
    expendable: Sequence[bool]


class _Habit(NamedTuple):
    """What the caller did with the earlier values of one leaf.

    Attributes:
      holders: The number of references to the latest, or None if the caller made it.
      usual: The number that values have had which were gone by the next call.
      seen: For how many calls that has been so.
      streak: For how many calls in a row values with more references have been gone too.
      kept: The numbers of references that values had which were not gone.
    """

    holders: int | None = None
    usual: int | None = None
    seen: int = 0
    streak: int = 0
    kept: frozenset[int] = frozenset()

    def interrupted(self) -> "_Habit":
        """This habit, for a value that the caller made in place of the latest.

        The loop may go on as before, so what was usual still is. It may also be a new run, with
        another way to call, which `kept` could bar from ever becoming the habit.
        """
        return _Habit(usual=self.usual, seen=self.seen)

    def after(self, is_gone: bool) -> "_Habit":
        """This habit, now that we know what became of the latest value."""
        if self.holders is None:
            return self
        if not is_gone:
            return self._replace(streak=0, kept=self.kept | {self.holders})
        if self.usual is None or self.holders < self.usual:
            return self._replace(usual=self.holders, seen=1, streak=0)
        if self.holders == self.usual:
            return self._replace(seen=min(self.seen + 1, _LONGEST_MEMORY), streak=0)
        if self.holders in self.kept:
            return self
        # More references may be a new way to call, or a state that is kept for just one step.
        if self.streak + 1 < self.seen:
            return self._replace(streak=self.streak + 1)
        return self._replace(usual=self.holders, streak=0)


@functools.lru_cache(maxsize=1024)
def _judge(habit: _Habit, is_gone: bool, holders: int, expendable: bool) -> tuple[bool, _Habit]:
    """Whether to consume a value that we returned, given whether the one before it `is_gone`."""
    has_let_go = habit.holders is not None and is_gone
    habit = habit.after(is_gone)._replace(holders=holders)
    is_usual = habit.usual is None or holders <= habit.usual
    return is_usual and (expendable or has_let_go), habit


@dataclasses.dataclass(slots=True)
class Verdict:
    """What to do with the donated inputs of one call.

    Attributes:
      spared: The slots whose arrays must outlive the call.
      is_ours: Whether the function returned each of the others, which then share no buffer.
      stands_for: What was seen of the call, if seeing the same again leads to the same verdict.
    """

    slots: Slots
    spared: list[int]
    is_ours: bool
    habits: list[_Habit]
    stands_for: tuple[Any, ...] | None = None

    @property
    def is_all_returned(self) -> bool:
        """Whether the calls it stands for are given just what the one before them returned."""
        return self.stands_for is not None and all(self.stands_for[0])


@dataclasses.dataclass(slots=True)
class _Receipt:
    """One call: weak references to what it was given and what it returned, slot by slot."""

    verdict: Verdict
    given: Sequence[Any]
    returned: Sequence[Any]
    watch: Any  # removes this receipt when its first result is gone


class Ledger:
    """The calls of one function whose results are alive. It keeps no array alive."""

    def __init__(self) -> None:
        self._receipts: dict[int, _Receipt] = {}
        self._latest: _Receipt | None = None
        self._slots: weakref.WeakValueDictionary[Any, Slots] = weakref.WeakValueDictionary()

    def slots(self, paths: tuple[tuple[int, ...], ...], expendable: tuple[bool, ...]) -> Slots:
        """Programs with the same state share these, so a verdict holds when they take turns."""
        return self._slots.setdefault((paths, expendable), Slots(paths, expendable))

    def review(self, slots: Slots, arrays: Sequence[Any], counts: Sequence[int]) -> Verdict:
        """Decide about `arrays`. In a steady loop this runs no Python code for each of them."""
        receipt = self._receipts.get(id(arrays[0]), self._latest)
        seen = habits = None
        if receipt is not None and receipt.verdict.slots is slots:
            habits = receipt.verdict.habits
            ours = list(map(operator.is_, arrays, map(operator.call, receipt.returned)))
            gone = list(map(operator.is_, map(operator.call, receipt.given), _NOTHING))
            seen = ours, gone, counts
            if seen == receipt.verdict.stands_for:
                return receipt.verdict
        verdict = self._review_each(slots, arrays, counts, habits or [_Habit()] * len(arrays))
        if seen is not None and verdict.habits == habits:
            is_aligned = seen[0] == [habit.holders is not None for habit in verdict.habits]
            verdict.stands_for = seen if is_aligned else None
        return verdict

    def record(self, verdict: Verdict, given: Sequence[Any], returned: Sequence[Any]) -> None:
        """Note a call that has been made."""
        receipts, key = self._receipts, id(returned[0])
        earlier = receipts.pop(id(given[0]), None)  # an array that comes again is the caller's
        if earlier is not None and earlier.verdict is verdict and verdict.is_all_returned:
            before = earlier.returned
        else:
            before = _weak_references(given)
        watch = weakref.ref(returned[0], functools.partial(receipts.pop, key))
        # Python collects garbage once enough more objects are made than freed. Freeing the old
        # references first keeps the new ones from setting that off on every call.
        self._latest = earlier = None
        after = list(map(weakref.ref, returned))
        self._latest = receipts[key] = _Receipt(verdict, before, after, watch)

    def _review_each(
        self, slots: Slots, arrays: Sequence[Any], counts: Sequence[int], habits: Sequence[_Habit]
    ) -> Verdict:
        found = (self._latest, *map(self._receipts.get, map(id, arrays)))
        origins = {
            id(result()): (habit, given())
            for receipt in {id(x): x for x in found if x is not None}.values()
            for result, given, habit in zip(
                receipt.returned, receipt.given, receipt.verdict.habits, strict=True
            )
        }
        verdict = Verdict(slots, [], True, [])
        for slot, array in enumerate(arrays):
            consume = slots.expendable[slot]
            if id(array) in origins:
                habit, previous = origins[id(array)]
                holders = sum(map(counts.__getitem__, slots.paths[slot]))
                consume, habit = _judge(habit, previous is None, holders, consume)
                explain_deletion(previous)
            else:
                habit = habits[slot].interrupted()
                verdict.is_ours &= not consume
            verdict.habits.append(habit)
            if not consume:
                verdict.spared.append(slot)
        return verdict


def _weak_references(values: Sequence[Any]) -> Sequence[Any]:
    try:
        return list(map(weakref.ref, values))
    except TypeError:  # a Python or NumPy scalar
        return [weakref.ref(x) if type(x).__weakrefoffset__ else _gone for x in values]


def _gone() -> None:
    """Stands for a weak reference to a value that can't have one."""
