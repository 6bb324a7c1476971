"""Flax nnx objects as arguments: shared parts stay shared, and changes reach the caller.

The objects of a call are frozen into pytrees. A pure function thaws them, runs the user's, and
returns the state of those that changed, which is then written to the caller's objects. That state
has the structure of its argument, so donation needs no rule of its own.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxopt_fuse._step.call.shardings import AsArguments
from jaxopt_fuse._step.call.signature import Arguments, Key
from jaxopt_fuse._step.capture import mimic
from jaxopt_fuse._step.donation.failure import withdraw_note
from jaxopt_fuse._step.mutation import call_guarded
from jaxopt_fuse._step.objects.freezing import (
    Freezer,
    broadcast,
    flax_nnx,
    is_whole,
    nodes,
    thaw,
    value_of,
)
from jaxopt_fuse._step.objects.frozen import Frozen, Outline, is_frozen
from jaxopt_fuse._step.objects.modes import require_no_aliases, require_one_sharding_each
from jaxopt_fuse._step.step import Step

_TAG = "jaxopt_fuse"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Outcome:
    """What happened to the argument objects besides their variables' values.

    Attributes:
      graphdefs: The graph of each, if that changed and the caller is to see it.
      variables: Failing that, the structure of each variable whose metadata changed, by the
        position of its object and its own.
    """

    graphdefs: tuple[Any, ...] | None = None
    variables: tuple[tuple[int, int, Any], ...] = ()


def purify(step: Step) -> Step:
    """The step that takes frozen objects, and returns their new state beside the user's result."""

    @mimic(step.fun)
    def pure(*args: Any, **kwargs: Any) -> Any:
        if not step.options.updates_graphs:
            return _run_on_variables(step, Arguments(args, kwargs))
        with flax_nnx().update_context(_TAG):
            return _run_thawed(step, Arguments(args, kwargs))

    options = dict(step.options.jax_options)
    if step.options.sets_shardings:
        options["out_shardings"] = AsArguments, None, options.get("out_shardings")
    return Step(pure, dataclasses.replace(step.options, jax_options=options))


def freeze(step: Step, call: Arguments) -> Arguments:
    """`call` as `purify(step)` takes it. The objects are not touched."""
    with flax_nnx().split_context() as context:
        return _freeze_arguments(Freezer(context, step.options.mode), step, call)


def call_with_objects(step: Step, call: Arguments, pure: Callable[..., Any]) -> Any:
    """Call `pure`, which stands for `purify(step)`, and carry out the changes that it reports."""
    nnx = flax_nnx()
    with nnx.update_context(_TAG):
        with nnx.split_context(_TAG) as context:
            freezer = Freezer(context, step.options.mode)
            frozen = _freeze_arguments(freezer, step, call)
        returned = None
        try:
            returned = frozen.apply(pure)
            return _carry_out(freezer, *returned)
        except KeyboardInterrupt as interrupt:
            returned = returned or getattr(interrupt, "result", None)
            if returned is not None:  # or else the objects would be left holding deleted arrays
                vars(interrupt)["result"] = _carry_out(freezer, *returned)
                withdraw_note(interrupt)
            raise


def _carry_out(freezer: Freezer, states: Sequence[Any], outcome: _Outcome, result: Any) -> Any:
    if outcome.graphdefs is None:
        _assign(freezer.holders, states, outcome)
        return result
    with flax_nnx().merge_context(_TAG, False) as context:
        for graphdef, old, new in zip(outcome.graphdefs, freezer.frozen, states, strict=True):
            context.unflatten(graphdef, list((new or old).values))
        return thaw(context, result)


def _assign(holders: Sequence[Sequence[Any]], states: Sequence[Any], outcome: _Outcome) -> None:
    variable = flax_nnx().Variable
    for held, state in zip(holders, states, strict=True):
        for holder, value in zip(held, state.values, strict=True) if state else ():
            if isinstance(holder, variable) and not holder.ref:
                holder.set_raw_value(value)
    for index, position, structure in outcome.variables:
        holder = holders[index][position]
        holder.update_from_state(structure.unflatten(jax.tree.leaves(holder)))


def copy_objects(step: Step, call: Arguments) -> Arguments:
    """`call`, with objects of its own that share the arrays."""
    frozen = freeze(step, call)
    with flax_nnx().merge_context() as context:
        return _map_dynamic(step, frozen, lambda _, tree: thaw(context, tree))


@dataclasses.dataclass(frozen=True)
class _Thawed:
    """An argument object inside the trace, and what it held before the user's function ran."""

    name: str
    node: Any
    outline: Outline
    before: tuple[list[Any], Any]
    rule: Any
    always_returns: bool  # because its old arrays are donated, or are to be placed anew

    def state(self, now: Frozen) -> Frozen | None:
        """What the caller needs in order to bring its own object up to date."""
        if now.outline.paths != self.outline.paths:
            return now
        (old, structure), (new, treedef) = self.before, jax.tree.flatten(list(now.values))
        is_same = treedef == structure and all(map(operator.is_, old, new))
        return None if is_same and not self.always_returns else Frozen(self.outline, now.values)

    def kept_its_graph(self, now: Frozen) -> bool:
        return now.outline.graphdef == self.outline.graphdef.with_same_outer_index()


def _run_thawed(step: Step, frozen: Arguments) -> tuple[list[Frozen | None], _Outcome, Any]:
    with flax_nnx().merge_context(_TAG, True) as context:
        call = _map_dynamic(step, frozen, lambda _, tree: thaw(context, tree))
    objects = _find_thawed(step, frozen, call)
    result = call_guarded(step.fun, call, step.named(call), may_change=is_whole)
    with flax_nnx().split_context(_TAG) as context:
        freezer = Freezer(context, step.options.mode)
        pairs = [(thawed, freezer.one(thawed.node, thawed.rule)) for thawed in objects]
        result = freezer.tree(result, step.options.jax_options.get("out_shardings"))
    only_values_changed = (
        len(freezer.frozen) == len(objects)
        and all(map(_are_assignable, freezer.holders))
        and all(thawed.kept_its_graph(now) for thawed, now in pairs)
    )
    graphdefs = None if only_values_changed else tuple(now.outline.graphdef for _, now in pairs)
    states = [thawed.state(now) for thawed, now in pairs]
    return states, _Outcome(graphdefs), result


def _run_on_variables(step: Step, frozen: Arguments) -> tuple[list[Frozen | None], _Outcome, Any]:
    """Without graph updates. Objects in the result are left to be frozen as new ones."""
    nnx, mode = flax_nnx(), step.options.mode
    with nnx.merge_context() as context:
        call = _map_dynamic(step, frozen, lambda _, tree: thaw(context, tree))
    objects = _find_thawed(step, frozen, call)
    with nnx.split_context() as context:
        freezer = Freezer(context)
        for thawed in objects:
            freezer.one(thawed.node, None)
    before: list[list[Any]] = [list(map(jax.tree.structure, held)) for held in freezer.holders]
    require_no_aliases(mode, step.named(call))
    result = call_guarded(step.fun, call, step.named(call), may_change=is_whole)
    require_no_aliases(mode, step.named(call), result)
    states = [
        thawed.state(Frozen(thawed.outline, list(map(value_of, held))))
        for thawed, held in zip(objects, freezer.holders, strict=True)
    ]
    changed = tuple(
        (index, position, structure)
        for index, held in enumerate(freezer.holders)
        for position, structure in enumerate(map(jax.tree.structure, held))
        if before[index][position] != structure
    )
    return list(map(_without_refs, states)), _Outcome(variables=changed), result


def _without_refs(state: Frozen | None) -> Frozen | None:
    """A `jax.Ref` cannot be returned, and has been changed in place anyway."""
    return jax.tree.map(lambda leaf: None if isinstance(leaf, jax.Ref) else leaf, state)


def _find_thawed(step: Step, frozen: Arguments, call: Arguments) -> list[_Thawed]:
    static_keys, donated = step.static_keys(call), step.donated_by_hand(call)
    prefixes, found = _argument_shardings(step, call), []
    for (key, tree), given in zip(call.items(), frozen.values(), strict=True):
        if key in static_keys or not any(map(is_frozen, nodes(given))):
            continue
        rules, parts = broadcast(prefixes.get(key), tree), jax.tree.leaves_with_path(tree, is_whole)
        for (path, node), old, rule in zip(parts, nodes(given), rules, strict=True):
            if is_frozen(old):
                name = step.signature.name(key) + jax.tree_util.keystr(path)
                before = jax.tree.flatten(list(old.values))
                always = key in donated or (rule is not None and step.options.updates_graphs)
                found.append(_Thawed(name, node, old.outline, before, rule, always))
    if step.options.mode is not None and step.options.sets_shardings:
        require_one_sharding_each((x.name, x.node, x.rule) for x in found)
    return found


def _freeze_arguments(freezer: Freezer, step: Step, call: Arguments) -> Arguments:
    prefixes = _argument_shardings(step, call)
    return _map_dynamic(step, call, lambda key, tree: freezer.tree(tree, prefixes.get(key)))


def _argument_shardings(step: Step, call: Arguments) -> dict[Key, Any]:
    """The part of `in_shardings` that belongs to each argument."""
    given = step.options.jax_options.get("in_shardings")
    positions = [key for key in range(len(call.args)) if key not in step.static_keys(call)]
    if isinstance(given, tuple | list):
        return dict(zip(positions, given, strict=False))  # `jax.jit` reports a wrong length
    return dict.fromkeys(positions, given)


def _map_dynamic(step: Step, call: Arguments, change: Callable[[Key, Any], Any]) -> Arguments:
    """Always in the same order, because later objects refer to the parts of earlier ones."""
    static_keys = step.static_keys(call)
    changed = {key: change(key, tree) for key, tree in call.items() if key not in static_keys}
    return call.map(changed.get)


def _are_assignable(holders: Sequence[Any]) -> bool:
    """Whether each is a variable that holds its value itself, rather than in a `jax.Ref`."""
    return all(isinstance(holder, flax_nnx().Variable) and not holder.ref for holder in holders)
