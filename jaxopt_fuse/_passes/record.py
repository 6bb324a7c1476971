"""What a pass is told about the program, and where it writes down what it did."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax

from jaxopt_fuse._ir import Node, source_line
from jaxopt_fuse._packing.buffers import is_concrete


class UserError(ValueError):
    """A request that cannot be met. Unlike a fault in a pass, it reaches the caller."""


@dataclasses.dataclass(frozen=True)
class Decision:
    """One rewrite that was applied or declined."""

    pass_name: str
    applied: bool
    message: str
    source: str  # the user's `file:line`, or ""


@dataclasses.dataclass(frozen=True)
class Context:
    """The setting of one run of one pass.

    Attributes:
      platform: "cpu", "gpu" or "tpu". It may guide costs, never correctness.
      auto_sharded: Whether XLA may partition values in ways that their types do not show.
      donated: The positions of the graph's inputs that the call donates.
      shardings: Where each input lies, or None where that is not known. Empty if none is.
    """

    platform: str = "cpu"
    auto_sharded: bool = False
    memory_budget: int | str | None = None
    donated: tuple[int, ...] = ()
    shardings: tuple[Any, ...] = ()
    pass_name: str = ""
    decisions: list[Decision] = dataclasses.field(default_factory=list)

    def applied(self, node: Node | None, message: str) -> None:
        """Record what was done, at the source line of `node`."""
        self._record(True, node, message)

    def declined(self, node: Node | None, reason: str) -> None:
        """Record why something that looked like a candidate was left alone."""
        self._record(False, node, reason)

    def _record(self, applied: bool, node: Node | None, message: str) -> None:
        source = "" if node is None else source_line(node)
        self.decisions.append(Decision(self.pass_name, applied, message, source))


def platform_of(leaves: Iterable[Any], chosen: Any = None) -> str:
    """Where a call on `leaves` will run, unless a device or backend was `chosen` for it."""
    placed = (x for x in leaves if is_concrete(x) and not x.is_deleted() and x.committed)
    place = (
        chosen
        or next((next(iter(leaf.devices())) for leaf in placed), None)
        or jax.config.jax_default_device  # type: ignore[attr-defined]
    )
    return (place if isinstance(place, jax.Device) else jax.local_devices(None, place)[0]).platform
