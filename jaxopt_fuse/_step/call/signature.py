"""Arguments by position and by name."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.tree_util import PyTreeDef

Key = int | str  # a position, or a keyword


@dataclasses.dataclass(frozen=True)
class Arguments:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __getitem__(self, key: Key) -> Any:
        return self.kwargs[key] if isinstance(key, str) else self.args[key]

    def items(self) -> Iterator[tuple[Key, Any]]:
        """Every argument, in the order in which JAX flattens them."""
        yield from enumerate(self.args)
        yield from sorted(self.kwargs.items())

    def values(self) -> list[Any]:
        return [value for _, value in self.items()]

    def flatten(self) -> tuple[list[Any], PyTreeDef]:
        return jax.tree.flatten((self.args, self.kwargs))

    def apply(self, fun: Callable[..., Any]) -> Any:
        return fun(*self.args, **self.kwargs)

    def map(self, change: Callable[[Key, Any], Any]) -> "Arguments":
        return Arguments(
            tuple(change(key, value) for key, value in enumerate(self.args)),
            {key: change(key, value) for key, value in self.kwargs.items()},
        )


class Signature:
    def __init__(self, fun: Callable[..., Any]) -> None:
        try:
            parameters = list(inspect.signature(fun).parameters.values())
        except (TypeError, ValueError):  # some builtins have none
            parameters = []
        kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
        self._positional = [parameter.name for parameter in parameters if parameter.kind in kinds]
        self._by_kind = {parameter.kind: parameter.name for parameter in parameters}
        self._keywords = {x.name for x in parameters if x.kind in (kinds[1], x.KEYWORD_ONLY)}

    def name(self, key: Key) -> str:
        """What the user calls an argument."""
        if isinstance(key, str):
            return key
        return self._positional[key] if key < len(self._positional) else f"args[{key}]"

    def as_in_jax(self, key: Key) -> str:
        """What JAX's messages call it."""
        if isinstance(key, str):
            rest = self._by_kind.get(inspect.Parameter.VAR_KEYWORD, "kwargs")
            return key if key in self._keywords else f"{rest}[{key!r}]"
        rest = self._by_kind.get(inspect.Parameter.VAR_POSITIONAL, "args")
        extra = key - len(self._positional)
        return self._positional[key] if extra < 0 else f"{rest}[{extra}]"

    def is_first(self, key: Key) -> bool:
        """Whether this is the first parameter, by position or by name."""
        return key in (0, *self._positional[:1])

    def donating(self, keys: Sequence[Key]) -> dict[str, tuple[Key, ...]]:
        """The options of `jax.jit` that donate these arguments."""
        numbers, names = (tuple(x for x in keys if isinstance(x, kind)) for kind in (int, str))
        if not names:
            return {"donate_argnums": numbers}
        return {"donate_argnames": names} | ({"donate_argnums": numbers} if numbers else {})

    def select(
        self, numbers: int | Iterable[int] | None, names: str | Iterable[str] | None
    ) -> frozenset[Key]:
        """The arguments meant by a pair such as `static_argnums` and `static_argnames`.

        As in `jax.jit`, one that is left out is inferred from the other. Negative positions are
        kept, for `resolve`.
        """
        keys: set[Key] = set()
        for given in numbers, names:
            keys.update([given] if isinstance(given, int | str) else given or ())
        if numbers is None or names is None:
            for pair in enumerate(self._positional):
                if not keys.isdisjoint(pair):
                    keys.update(pair)
        return frozenset(keys)


def resolve(keys: frozenset[Key], call: Arguments) -> frozenset[Key]:
    """`keys`, with negative positions counted from the end of this call."""
    return frozenset(k + len(call.args) if isinstance(k, int) and k < 0 else k for k in keys)
