"""Choose where a loop keeps checkpoints.

A plan is a tuple of block sizes, outermost first. `()` is the plain loop. `(20,)` keeps the carry
every 20 steps and runs those steps again in the backward pass. `(100, 10)` keeps it every 100
steps, and every 10 inside the one block that is being run again. Each entry costs one more
forward pass. Steps left over by a block size form a shorter last block.
"""

import dataclasses
import math
import numbers
from collections.abc import Iterator
from typing import Literal, TypeAlias

Budget: TypeAlias = Literal["sqrt"] | int | None
Plan: TypeAlias = tuple[int, ...]

# Deeper plans save almost nothing, and the program grows with the square of the depth.
_MAX_DEPTH = 5
# Longer blocks run faster, so a plan may take this much more memory than the leanest.
_SLACK = 1.25
# A short last block doubles the program, which is worth it only for much longer blocks.
_EVEN_BONUS = 3
# Each plan that is tried costs a compilation, so one more level has to leave at most this share.
_WORTH_A_LEVEL = 0.85


def check_budget(memory_budget: object) -> Budget:
    """Return `memory_budget` as `None`, `"sqrt"` or a positive int, or raise."""
    expected = 'memory_budget must be None, "sqrt" or a positive number of bytes such as 64 * 2**20'
    if memory_budget is None:
        return None
    if isinstance(memory_budget, str):
        if memory_budget != "sqrt":
            raise ValueError(f"{expected}, got {memory_budget!r}.")
        return "sqrt"
    if isinstance(memory_budget, bool) or not isinstance(memory_budget, numbers.Real):
        raise TypeError(
            f"{expected}, got {memory_budget!r}. It shapes the program, so it cannot be an array."
        )
    amount = float(memory_budget)
    if not 1 <= amount < math.inf:
        raise ValueError(f"{expected}, got {memory_budget!r}.")
    return int(amount)


@dataclasses.dataclass(frozen=True)
class Costs:
    """Upper estimates, in bytes, of what the reverse pass of one loop holds."""

    length: int
    residuals: int  # what one step keeps for the backward pass
    carry: int  # one checkpoint
    slices: int  # one step's inputs and outputs, of which each block has a copy
    level: int  # the carries and gradient accumulators of one level of blocks
    fixed: int  # held whatever the plan
    uneven: int = 0  # for each step, what is copied if the last block is short

    def total(self, plan: Plan) -> int:
        """Return the temporary memory of the loop under `plan`."""
        return self.fixed + self._planned(plan, self.length)

    def _planned(self, plan: Plan, length: int) -> int:
        """Return the part of the memory of `length` steps that depends on `plan`."""
        if not plan:
            return length * self.residuals
        span, inner = plan[0], plan[1:]
        count, rest = divmod(length, span)
        if not count:
            return self._planned(inner, length)
        held = count * self.carry + self.level + span * self.slices + self._planned(inner, span)
        if rest:  # XLA may give the last block buffers of its own
            held += self.carry + self.level + rest * self.slices + self._planned(inner, rest)
            held += length * self.uneven
        return held


def least_bytes(costs: Costs, *, min_depth: int = 0) -> int:
    """Return the smallest budget that `choose_plan` can meet."""
    depths = range(min_depth, _MAX_DEPTH + 1)
    return min(costs.total(plan) for depth in depths for plan in _plans(costs.length, depth))


def choose_plan(costs: Costs, budget: Literal["sqrt"] | int, *, min_depth: int = 0) -> Plan | None:
    """Return the plan that meets `budget` with the least recomputation, or None if none does."""
    if budget == "sqrt":
        plain = costs.total(())
        saving = [
            plan for plan in _plans(costs.length, 1) if min_depth or costs.total(plan) < plain
        ]
        return _fastest_lean(costs, saving) if saving else ()
    for depth in range(min_depth, _MAX_DEPTH + 1):
        fitting = [plan for plan in _plans(costs.length, depth) if costs.total(plan) <= budget]
        if fitting:
            return _fastest_lean(costs, fitting)
    return None


def leanest_plans(costs: Costs, *, min_depth: int = 0) -> list[Plan]:
    """Return the plan that holds least with at most one level of blocks, at most two, and so on."""
    best = [min([*_plans(costs.length, min_depth), *_plans(costs.length, 1)], key=costs.total)]
    for depth in range(2, _MAX_DEPTH + 1):
        deeper = min(_plans(costs.length, depth), key=costs.total, default=best[-1])
        held, before = (costs.total(plan) - costs.fixed for plan in (deeper, best[-1]))
        best.append(deeper if held <= _WORTH_A_LEVEL * before else best[-1])
    return best


def unmet_budget(budget: Budget, least: int, subject: str) -> str:
    """Word the error for a budget below `least`."""
    return (
        f"memory_budget={budget} cannot be met for {subject}: the least that can is {least} bytes. "
        'Raise it to that, pass "sqrt", or make the batch or the carry smaller.'
    )


def longest_block(length: int) -> int:
    """Return the size past which an innermost block's overhead is too small to matter."""
    return max(1, min(2 * math.isqrt(length), length // 2))


def _fastest_lean(costs: Costs, plans: list[Plan]) -> Plan:
    """Among the plans close to the leanest, prefer long blocks, and ones that leave no rest."""
    held = {plan: costs.total(plan) for plan in plans}
    limit = _SLACK * min(held.values())

    def merit(plan: Plan) -> tuple[int, int]:
        is_even = all(costs.length % span == 0 for span in plan)
        return min(plan, default=0) * (_EVEN_BONUS if is_even else 1), -held[plan]

    return max((plan for plan in plans if held[plan] <= limit), key=merit)


def _plans(length: int, depth: int) -> Iterator[Plan]:
    """Yield the plans of `depth` worth comparing: each level splits its blocks about as often."""
    if depth == 0:
        yield ()
        return
    for block in _block_sizes(length):
        if depth == 1:
            yield (block,)
            continue
        root = round((length / block) ** (1 / depth))
        for ratio in range(max(2, root - 2), root + 3):
            plan = tuple(block * ratio**level for level in reversed(range(depth)))
            if plan[0] < length:
                yield plan


def _block_sizes(length: int) -> list[int]:
    """Return a ladder of sizes a few percent apart, with the divisors of `length` among them."""
    sizes, size, largest = set(), 1, longest_block(length)
    while size <= largest:
        sizes.add(size)
        size += 1 + size // 32
    return sorted(sizes.union(size for size in range(1, largest + 1) if length % size == 0))
