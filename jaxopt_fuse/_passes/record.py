"""What a pass is told about the program, and where it writes down what it did."""

import dataclasses
from collections.abc import Collection
from typing import Any

from jaxopt_fuse._ir import Graph, Node, is_per_device, source_line
from jaxopt_fuse._target import CPU, Target


class UserError(ValueError):
    """A request that cannot be met. Unlike a fault in a pass, it reaches the caller."""


@dataclasses.dataclass(frozen=True)
class Decision:
    """One rewrite that was applied or declined."""

    pass_name: str
    applied: bool
    message: str
    source: str  # the user's `file:line`, or ""
    code: str  # a short, stable name for what was done or for the reason
    listing: str = dataclasses.field(default="", repr=False)  # a generated kernel's source


@dataclasses.dataclass(frozen=True)
class Context:
    """The setting of one run of one pass.

    Attributes:
      target: What to plan for. It may guide costs, never correctness.
      auto_sharded: Whether XLA may partition values in ways that their types do not show.
      donated: The positions of the graph's inputs that the call donates.
      shardings: Where each input lies, or None where that is not known. Empty if none is.
      may_be_differentiated: Whether a derivative may yet be taken around the program.
      passes: Those that are to run.
    """

    target: Target = CPU
    auto_sharded: bool = False
    memory_budget: int | str | None = None
    donated: tuple[int, ...] = ()
    shardings: tuple[Any, ...] = ()
    may_be_differentiated: bool = False
    passes: Collection[str] = ()
    pass_name: str = ""
    decisions: list[Decision] = dataclasses.field(default_factory=list)

    def inside(self, graph: Graph) -> "Context":
        """This context, for a body at any depth."""
        return dataclasses.replace(self, auto_sharded=False) if is_per_device(graph) else self

    def applied(self, node: Node | None, code: str, message: str, listing: str = "") -> None:
        """Record what was done, at the source line of `node`."""
        self._record(True, node, code, message, listing)

    def declined(self, node: Node | None, code: str, reason: str) -> None:
        """Record why something that looked like a candidate was left alone."""
        self._record(False, node, code, reason)

    def _record(
        self, applied: bool, node: Node | None, code: str, message: str, listing: str = ""
    ) -> None:
        source = "" if node is None else source_line(node)
        self.decisions.append(Decision(self.pass_name, applied, message, source, code, listing))
