"""Flax nnx objects as arguments: shared parts stay shared, and changes reach the caller.

The objects of a call are frozen into pytrees. A pure function thaws them, runs the user's, and
returns the state of those that changed, which is then written to the caller's objects. That state
has the structure of its argument, so donation needs no rule of its own.
"""

import dataclasses
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from jaxopt_fuse._step.call.shardings import AsArguments, is_none, is_rule
from jaxopt_fuse._step.call.signature import Arguments, Key
from jaxopt_fuse._step.capture import mimic
from jaxopt_fuse._step.mutation import require_no_lost_changes
from jaxopt_fuse._step.objects.frozen import Frozen, Outline, is_frozen
from jaxopt_fuse._step.step import Step

_TAG = "jaxopt_fuse"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Outcome:
    """The graph of each argument object after the call, if more than variables' values changed."""

    graphdefs: tuple[Any, ...] | None


def holds_objects(trees: Iterable[Any], *, in_states: bool = False) -> bool:
    """Whether `trees` hold an nnx object. An `nnx.State` is plain data unless `in_states`."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return False
    objects = nnx.Pytree, nnx.Variable
    ends = objects if in_states else (*objects, nnx.State)
    nodes = jax.tree.leaves(trees, is_leaf=lambda node: isinstance(node, ends))
    return any(issubclass(kind, objects) for kind in set(map(type, nodes)))


def purify(step: Step) -> Step:
    """The step that takes frozen objects, and returns their new state beside the user's result."""

    @mimic(step.fun)
    def pure(*args: Any, **kwargs: Any) -> Any:
        with _nnx().update_context(_TAG):
            return _run_thawed(step, Arguments(args, kwargs))

    options = dict(step.options.jax_options)
    if step.options.sets_shardings:
        options["out_shardings"] = AsArguments, None, options.get("out_shardings")
    return Step(pure, dataclasses.replace(step.options, jax_options=options))


def freeze(step: Step, call: Arguments) -> Arguments:
    """`call` as `purify(step)` takes it. The objects are not touched."""
    with _nnx().split_context() as context:
        return _Freezer(context).arguments(step, call)


def call_with_objects(step: Step, call: Arguments, pure: Callable[..., Any]) -> Any:
    """Call `pure`, which stands for `purify(step)`, and carry out the changes that it reports."""
    nnx = _nnx()
    with nnx.update_context(_TAG):
        with nnx.split_context(_TAG) as context:
            freezer = _Freezer(context)
            frozen = freezer.arguments(step, call)
        states, outcome, result = frozen.apply(pure)
        if outcome.graphdefs is None:
            for variables, state in zip(freezer.holders, states, strict=True):
                for variable, value in zip(variables, state.values, strict=True) if state else ():
                    variable.set_raw_value(value)
            return result
        with nnx.merge_context(_TAG, False) as context:
            for graphdef, old, new in zip(outcome.graphdefs, freezer.frozen, states, strict=True):
                context.unflatten(graphdef, list((new or old).values))
            return _thaw(context, result)


def copy_objects(step: Step, call: Arguments) -> Arguments:
    """`call`, with objects of its own that share the arrays."""
    frozen = freeze(step, call)
    with _nnx().merge_context() as context:
        return _map_dynamic(step, frozen, lambda _, tree: _thaw(context, tree))


@dataclasses.dataclass(frozen=True)
class _Thawed:
    """An argument object inside the trace, and what it held before the user's function ran."""

    node: Any
    outline: Outline
    before: tuple[list[Any], Any]
    rule: Any
    is_donated: bool

    def state(self, now: Frozen) -> Frozen | None:
        """What the caller needs in order to bring its own object up to date."""
        if now.outline.paths != self.outline.paths:
            return now
        (old, structure), (new, treedef) = self.before, jax.tree.flatten(list(now.values))
        is_same = treedef == structure and all(map(operator.is_, old, new))
        return None if is_same and not self.is_donated else Frozen(self.outline, now.values)

    def kept_its_graph(self, now: Frozen) -> bool:
        return now.outline.graphdef == self.outline.graphdef.with_same_outer_index()


def _run_thawed(step: Step, frozen: Arguments) -> tuple[list[Frozen | None], _Outcome, Any]:
    with _nnx().merge_context(_TAG, True) as context:
        call = _map_dynamic(step, frozen, lambda _, tree: _thaw(context, tree))
    objects = list(_find_thawed(step, frozen, call))
    result = _call_guarded(step, call)
    with _nnx().split_context(_TAG) as context:
        freezer = _Freezer(context)
        pairs = [(thawed, freezer.one(thawed.node, thawed.rule)) for thawed in objects]
        result = freezer.tree(result, step.options.jax_options.get("out_shardings"))
    only_values_changed = (
        len(freezer.frozen) == len(objects)
        and all(map(_are_assignable, freezer.holders))
        and all(thawed.kept_its_graph(now) for thawed, now in pairs)
    )
    graphdefs = None if only_values_changed else tuple(now.outline.graphdef for _, now in pairs)
    return [thawed.state(now) for thawed, now in pairs], _Outcome(graphdefs), result


def _find_thawed(step: Step, frozen: Arguments, call: Arguments) -> Iterator[_Thawed]:
    static_keys, donated = step.static_keys(call), step.donated_by_hand(call)
    prefixes = _argument_shardings(step, call)
    for (key, tree), given in zip(call.items(), frozen.values(), strict=True):
        if key in static_keys or not any(map(is_frozen, _nodes(given))):
            continue
        rules = _broadcast(prefixes.get(key), tree)
        for node, old, rule in zip(_nodes(tree), _nodes(given), rules, strict=True):
            if is_frozen(old):
                before = jax.tree.flatten(list(old.values))
                yield _Thawed(node, old.outline, before, rule, key in donated)


def _call_guarded(step: Step, call: Arguments) -> Any:
    """Only objects can be changed in place, not the lists and dictionaries around them."""
    static_keys = step.static_keys(call)
    before = {key: _nodes(tree) for key, tree in call.items() if key not in static_keys}
    result = call.apply(step.fun)
    for key, tree in call.items():
        if key in before:
            name = step.signature.name(key)
            require_no_lost_changes(name, tree, before[key], _nodes(result), is_leaf=_is_object)
    return result


class _Freezer:
    """Freezes objects in turn. `holders` has the variables and bare arrays of each of `frozen`."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self.frozen: list[Frozen] = []
        self.holders: list[Sequence[Any]] = []

    def arguments(self, step: Step, call: Arguments) -> Arguments:
        prefixes = _argument_shardings(step, call)
        return _map_dynamic(step, call, lambda key, tree: self.tree(tree, prefixes.get(key)))

    def tree(self, tree: Any, prefix: Any) -> Any:
        nodes, treedef = _flatten(tree, _is_object)
        if not any(map(_is_object, nodes)):
            return tree
        pairs = zip(nodes, _broadcast(prefix, tree), strict=True)
        return treedef.unflatten(self.one(x, rule) if _is_object(x) else x for x, rule in pairs)

    def one(self, node: Any, rule: Any) -> Frozen:
        graphdef, state = self._context.flatten(node)
        variable = _nnx().Variable
        values = [x.get_raw_value() if isinstance(x, variable) else x for x in state.leaves]
        shardings = None
        if rule is not None:
            shardings = tuple(rule.map_prefix(*pair) if is_rule(rule) else rule for pair in state)
        self.holders.append(state.leaves)
        self.frozen.append(Frozen(Outline(graphdef, tuple(state.paths), shardings), values))
        return self.frozen[-1]


def _thaw(context: Any, tree: Any) -> Any:
    nodes, treedef = _flatten(tree, is_frozen)
    if not any(map(is_frozen, nodes)):
        return tree
    return treedef.unflatten(
        context.unflatten(x.outline.graphdef, list(x.values)) if is_frozen(x) else x for x in nodes
    )


def _argument_shardings(step: Step, call: Arguments) -> dict[Key, Any]:
    """The part of `in_shardings` that belongs to each argument."""
    given = step.options.jax_options.get("in_shardings")
    positions = [key for key in range(len(call.args)) if key not in step.static_keys(call)]
    if isinstance(given, tuple | list):
        return dict(zip(positions, given, strict=False))  # `jax.jit` reports a wrong length
    return dict.fromkeys(positions, given)


def _broadcast(prefix: Any, tree: Any) -> list[Any]:
    """The entry of `prefix` for each of `_nodes(tree)`."""
    entries, treedef = _flatten(prefix, is_none)
    pairs = zip(entries, treedef.flatten_up_to(tree), strict=True)
    return [entry for entry, part in pairs for _ in _nodes(part)]


def _map_dynamic(step: Step, call: Arguments, change: Callable[[Key, Any], Any]) -> Arguments:
    """Always in the same order, because later objects refer to the parts of earlier ones."""
    static_keys = step.static_keys(call)
    changed = {key: change(key, tree) for key, tree in call.items() if key not in static_keys}
    return call.map(changed.get)


def _are_assignable(holders: Sequence[Any]) -> bool:
    """Whether each is a variable that holds its value itself, rather than in a `jax.Ref`."""
    return all(isinstance(holder, _nnx().Variable) and not holder.ref for holder in holders)


def _flatten(tree: Any, is_leaf: Callable[[Any], bool]) -> tuple[list[Any], PyTreeDef]:
    return jax.tree.flatten(tree, is_leaf)


def _nodes(tree: Any) -> list[Any]:
    """The leaves of `tree`, where an object, frozen or not, is one leaf."""
    return jax.tree.leaves(tree, is_leaf=lambda node: is_frozen(node) or _is_object(node))


def _is_object(node: Any) -> bool:
    nnx = _nnx()
    return isinstance(node, (nnx.Pytree, nnx.Variable))


def _nnx() -> Any:
    """Whoever has made an nnx object has imported the module."""
    return sys.modules["flax.nnx"]
