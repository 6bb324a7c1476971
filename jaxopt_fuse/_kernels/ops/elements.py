"""How a rule says what one element of a result is."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jaxopt_fuse._ir import Node, Value
from jaxopt_fuse._kernels.ops import scalars
from jaxopt_fuse._kernels.ops.index import Index

At = Sequence[Index]
Reader = Callable[[At], str]  # gives text that any operator can be applied to


@dataclasses.dataclass(frozen=True)
class Fold:
    """An element that starts as `first`, and takes a `step` for each index of `shape`.

    With `merge`, the steps may be shared out among threads. `first` is then its identity.
    """

    shape: Sequence[int]
    first: str
    step: Callable[[str, At], str]
    merge: Callable[[str, str], str] | None = None


Element = str | Fold
Rule = Callable[[Node, Value, At, Sequence[Reader]], Element]


def combiner(op: str, dtype: Any) -> tuple[str, Callable[[str, str], str]]:
    """The identity of a binary operation, and the operation."""
    if op in ("max", "min"):
        first = scalars.extreme(dtype, most=op == "min")
    else:
        first = scalars.constant({"mul": 1, "and": -1}.get(op, 0), dtype)
    return first, lambda a, b: scalars.formula(op, dtype, a, b)


def choose(conditions: Sequence[str], value: str, otherwise: str) -> str:
    return f"{' && '.join(conditions)} ? {value} : {otherwise}" if conditions else value
