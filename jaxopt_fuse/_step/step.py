"""The user's function with its options: which arguments are static, and how to plan a call."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax

from jaxopt_fuse._packing.buffers import as_shape
from jaxopt_fuse._passes.record import Context
from jaxopt_fuse._step.call.signature import Arguments, Key, Signature, resolve
from jaxopt_fuse._step.call.static import hide_statics, is_static, static
from jaxopt_fuse._step.capture import mimic, name_of
from jaxopt_fuse._step.mutation import guard_static_leaves
from jaxopt_fuse._step.objects.freezing import freeze_new
from jaxopt_fuse._step.options import Options
from jaxopt_fuse._step.plan import Plan, make_plan


class Step:
    def __init__(self, fun: Callable[..., Any], options: Options) -> None:
        self.fun = fun
        self.options = options
        self.name = name_of(fun)
        self.signature = Signature(fun)
        given = options.jax_options.get
        self._static = self.signature.select(given("static_argnums"), given("static_argnames"))
        self._donated = self.signature.select(given("donate_argnums"), given("donate_argnames"))

    def static_keys(self, call: Arguments) -> frozenset[Key]:
        return resolve(self._static, call)

    def donated_by_hand(self, call: Arguments) -> frozenset[Key]:
        donate = self.options.donate
        if donate is None or donate == "none":
            return resolve(self._donated, call)
        keys = {key for key, _ in call.items()} - self.static_keys(call)
        spares_first = donate.endswith("except-first")
        return frozenset(k for k in keys if not (spares_first and self.signature.is_first(k)))

    def quietly(self, lower: Callable[..., Any]) -> Callable[..., Any]:
        """`lower`, without JAX's warning of unused donations if `donate` says so."""
        if self.options.donate not in ("all", "all-except-first"):
            return lower

        def quiet(*args: Any, **kwargs: Any) -> Any:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Some donated buffers were not usable")
                return lower(*args, **kwargs)

        return quiet

    def dynamic(self, call: Arguments) -> list[Any]:
        """The arguments that the user did not declare static."""
        static_keys = self.static_keys(call)
        return [tree for key, tree in call.items() if key not in static_keys]

    def without_static_arguments(self, call: Arguments) -> Arguments:
        static_keys = self.static_keys(call)
        args = tuple(tree for key, tree in enumerate(call.args) if key not in static_keys)
        return Arguments(args, {k: x for k, x in call.kwargs.items() if k not in static_keys})

    def named(self, call: Arguments) -> dict[str, Any]:
        """The arguments that are not declared static, by what the user calls them."""
        static_keys = self.static_keys(call)
        return {self.signature.name(key): x for key, x in call.items() if key not in static_keys}

    def hide_static_leaves(self, call: Arguments) -> Arguments:
        """`call` as `jax.jit` can take it; the same object if it already could."""
        static_keys, name = self.static_keys(call), self.signature.name
        hidden = call.map(lambda key, x: x if key in static_keys else hide_statics(x, name(key)))
        unchanged = all(a is b for a, b in zip(hidden.values(), call.values(), strict=True))
        return call if unchanged else hidden

    def hide_static_arguments(self, call: Arguments) -> Arguments:
        static_keys = self.static_keys(call)
        return call.map(lambda key, x: static(x) if key in static_keys and not is_static(x) else x)

    def as_shapes(self, call: Arguments) -> Arguments:
        """A call whose static leaves are hidden, with no hold on its arrays."""
        static_keys = self.static_keys(call)
        return call.map(lambda key, x: x if key in static_keys else jax.tree.map(as_shape, x))

    def context(self, call: Arguments) -> Context:
        """The setting for passes over a call whose static leaves are hidden."""
        hidden, by_hand = self.hide_static_arguments(call), self.donated_by_hand(call)
        keys = [key for key, tree in hidden.items() for _ in jax.tree.leaves(tree)]
        leaves, _ = hidden.flatten()
        return dataclasses.replace(
            self.options.context(leaves),
            donated=tuple(index for index, key in enumerate(keys) if key in by_hand),
        )

    def plan(self, call: Arguments, context: Context, *, donate: bool) -> Plan:
        """Trace and rewrite a call whose static leaves are hidden. It consumes no argument."""
        passes = () if self.options.debug else self.options.passes
        with guard_static_leaves(self.named(call)):
            hidden = self.hide_static_arguments(call)
            return make_plan(self.freezing(), hidden, passes, context, donate=donate)

    def freezing(self) -> Callable[..., Any]:
        """The function, with the nnx objects that it makes frozen, so that they keep their ties."""

        @mimic(self.fun)
        def fun(*args: Any, **kwargs: Any) -> Any:
            result = self.fun(*args, **kwargs)
            return freeze_new(result, self.options.jax_options.get("out_shardings"))

        return fun
