"""Follow each NaN and Inf back to the operation that made it."""

import dataclasses
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class Site:
    """One run of one operation."""

    operation: str = ""
    source: str = ""
    loops: tuple[str, ...] = ()  # the steps of the loops around it, innermost first
    backward: bool = False

    def inside(self, loop: str, step: int) -> "Site":
        """One step of the loop that runs at this site."""
        where = f"in step {step} of the {loop}" + (f" at {self.source}" if self.source else "")
        return dataclasses.replace(self, loops=(where, *self.loops))

    def __str__(self) -> str:
        parts = [f"`{self.operation}` at {self.source or 'an unknown line'}", *self.loops]
        return ", ".join([*parts, "in the backward pass"] if self.backward else parts)


class Origin(NamedTuple):
    """Where a NaN or an Inf came from."""

    time: int  # the number of operations run before
    story: str
    computed: bool  # rather than passed in, or written as a constant


class Tracked(NamedTuple):
    """An array, with the origins of the NaN and the Inf that it holds."""

    array: Any
    nan: Origin | None = None
    inf: Origin | None = None


def earliest(origins: Iterable[Origin | None]) -> Origin | None:
    return min(filter(None, origins), key=operator.attrgetter("time"), default=None)


def trace_back(array: Any, inputs: Sequence[Tracked], site: Site, time: int) -> Tracked:
    """`array`, which `site` computed from `inputs`, with its origins."""
    has_nan, has_inf = _faults_in(array)
    if not (has_nan or has_inf):
        return Tracked(array)
    nan = earliest(value.nan for value in inputs)
    inf = earliest(value.inf for value in inputs)
    if has_nan and nan is None:
        nan = _new_origin("NaN", inputs, site, time)
        if nan.computed and inf is not None:
            nan = nan._replace(story=f"{nan.story} An operand held an Inf. {inf.story}")
    if has_inf and inf is None:
        inf = _new_origin("Inf", inputs, site, time)
    return Tracked(array, nan if has_nan else None, inf if has_inf else None)


def part_of(whole: Tracked, array: Any) -> Tracked:
    """`array`, a slice of `whole`, with those of its origins that still apply."""
    if whole.nan is None and whole.inf is None:
        return Tracked(array)
    has_nan, has_inf = _faults_in(array)
    return Tracked(array, whole.nan if has_nan else None, whole.inf if has_inf else None)


def chosen_parts(which: Tracked, *cases: Tracked) -> list[Tracked]:
    """The operands of a select, less what it leaves out: a masked NaN is not to blame."""
    return [
        part_of(case, jnp.where(jnp.asarray(which.array, jnp.int32) == index, case.array, 0))
        if case.nan or case.inf
        else case
        for index, case in enumerate(cases)
    ]


def _new_origin(fault: str, inputs: Sequence[Tracked], site: Site, time: int) -> Origin:
    if any(_faults_in(value.array)[fault == "Inf"] for value in inputs):
        story = f"The {fault} was in an argument or a constant, and first entered {site}."
        return Origin(time, story, computed=False)
    return Origin(time, f"The first {fault} arose in {site}.", computed=True)


def _faults_in(array: Any) -> tuple[bool, bool]:
    """Whether `array` holds a NaN, and whether it holds an Inf."""
    if not jnp.issubdtype(getattr(array, "dtype", type(array)), jnp.inexact):
        return False, False
    has_nan, has_inf = _find_faults(array[...] if isinstance(array, jax.Ref) else array).tolist()
    return has_nan, has_inf


@jax.jit
def _find_faults(array: jax.Array) -> jax.Array:
    return jnp.stack([jnp.isnan(array).any(), jnp.isinf(array).any()])
