"""A train step that was compiled ahead of time follows the same rule as one that was not."""

from typing import Any

from jax.tree_util import PyTreeDef

from jaxopt_fuse._packing.buffers import require_alive
from jaxopt_fuse._step.call.flat import Convention
from jaxopt_fuse._step.call.signature import Arguments
from jaxopt_fuse._step.donation.census import Census, take_census
from jaxopt_fuse._step.donation.failure import FAILURES, headline, note_lost_state
from jaxopt_fuse._step.donation.in_place import InPlace, Owner
from jaxopt_fuse._step.step import Step


class CompiledCalls:
    """Calls a compiled program of `convention`, on trees with the structure of `arguments`."""

    def __init__(
        self, step: Step, owner: Owner, convention: Convention, arguments: PyTreeDef
    ) -> None:
        self._step, self._owner = step, owner
        self._convention, self._arguments = convention, arguments
        self._in_place: InPlace | None = None

    def __call__(self, compiled: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        in_place = self._in_place
        census = take_census(args, kwargs, [in_place.reader] if in_place else [])
        if in_place is None or in_place.program is not compiled or not in_place.accepts(census):
            hidden = self._step.hide_static_leaves(Arguments(args, kwargs))
            if (given := hidden.flatten()[1]) != self._arguments:
                raise TypeError(
                    f"{self._step.name} was compiled for arguments of another pytree structure. "
                    f"Lower it again for these.\nCompiled for: {self._arguments}\nGiven: {given}"
                )
            in_place = InPlace(self._owner, self._convention, compiled, hidden, census)
            self._in_place = in_place
        try:
            return self._run(in_place, census, Arguments(args, kwargs))
        except FAILURES as error:
            note_lost_state(error, self._step, Arguments(args, kwargs))
            raise

    def _run(self, in_place: InPlace, census: Census, call: Arguments) -> Any:
        try:
            return in_place(census)
        except (ValueError, RuntimeError) as error:
            if "deleted" in headline(error):
                for name, tree in self._step.named(call).items():
                    require_alive(tree, name)
            if "donate" not in headline(error):
                raise
        return in_place(census, careful=True)
