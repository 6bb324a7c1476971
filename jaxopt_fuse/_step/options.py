"""The settings of `jit` and `rewrite`, checked."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxopt_fuse._passes.budget.plan import check_budget
from jaxopt_fuse._passes.pipeline import check_passes
from jaxopt_fuse._passes.record import Context, platform_of

_DONATION = "donate_argnums", "donate_argnames"


@dataclasses.dataclass(frozen=True)
class Options:
    passes: tuple[str, ...]
    memory_budget: int | str | None
    debug: bool
    jax_options: Mapping[str, Any]

    @classmethod
    def checked(
        cls, passes: Iterable[str], memory_budget: Any, debug: bool = False, **jax_options: Any
    ) -> "Options":
        return cls(check_passes(passes), check_budget(memory_budget), bool(debug), jax_options)

    @property
    def donates_automatically(self) -> bool:
        return not self.debug and all(self.jax_options.get(name) is None for name in _DONATION)

    @property
    def sets_shardings(self) -> bool:
        return any(name in self.jax_options for name in ("in_shardings", "out_shardings"))

    def context(self, leaves: Iterable[Any] = ()) -> Context:
        """The setting for passes over a call with these leaves, where they are known."""
        chosen = self.jax_options.get("device") or self.jax_options.get("backend")
        return Context(platform_of(leaves, chosen), self.sets_shardings, self.memory_budget)


def require_callable(fun: Callable[..., Any], caller: str) -> None:
    if not callable(fun):
        raise TypeError(
            f"{caller} takes a function as its only positional argument; got {fun!r}. Pass "
            "settings by keyword."
        )
