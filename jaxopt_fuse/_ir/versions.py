"""Everything that differs between the JAX releases we support, or that JAX has no API for."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.extend.source_info_util import SourceInfo


def is_jaxpr(candidate: object) -> bool:
    return isinstance(candidate, core.Jaxpr | core.ClosedJaxpr)


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants. They are two classes in 0.10 and one from 0.11."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are its carry."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def is_plain_jit(params: Mapping[str, Any]) -> bool:
    """Whether a nested `jit` says nothing that inlining would lose."""
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return (
        all(type(sharding).__name__ == "UnspecifiedValue" for sharding in shardings)
        and all(layout is None for layout in (*params["in_layouts"], *params["out_layouts"]))
        and not params["compiler_options_kvs"]
        and getattr(params["inline"], "name", None) not in ("XLA_EARLY", "XLA_LATE")
    )


def has_effects(equation: Any) -> bool:
    """Whether an equation acts on the world. Naming a mesh axis is listed as an effect too."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in equation.effects)


def count_transposes(source: SourceInfo) -> int:
    """How many backward passes, one inside another, this equation was written for."""
    return sum(
        entry.name == "transpose" and type(entry).__name__ == "Transform"
        for entry in source.name_stack.stack
    )


def is_transposed(source: SourceInfo) -> bool:
    """Whether reverse-mode differentiation wrote this equation as part of a backward pass."""
    return count_transposes(source) > 0


def is_recomputed(source: SourceInfo) -> bool:
    """Whether this equation repeats the forward pass, in the backward pass of a checkpoint."""
    return any(entry.name == "rematted_computation" for entry in source.name_stack.stack)


def unbatched(array: Any) -> Any:
    """The array of the whole batch, if `array` stands for one example under `vmap`."""
    while type(array).__name__ == "BatchTracer":
        array = array.val
    return array


def traced_atom(array: Any) -> Any | None:
    """The variable or literal that stands for `array` in the jaxpr that is being traced."""
    return array.val if type(array).__name__ == "DynamicJaxprTracer" else None


def traced_equation(array: Any) -> Any | None:
    """The equation that computes `array`, with tracers for operands, if this trace has seen it."""
    equation = None if traced_atom(array) is None else getattr(array, "parent", None)
    return equation if hasattr(equation, "in_tracers") else None


def on_read_of_deleted(array: Any, refuse: Callable[[], None]) -> None:
    """Have JAX call `refuse` where it would say "Array has been deleted" of this one array.

    A release that renames the method goes back to its own message.
    """
    vars(array)["_check_if_deleted"] = refuse


def is_for_export(lowering: Any) -> bool:
    return bool(lowering.module_context.lowering_parameters.for_export)


def is_for_devices(lowering: Any, count: int) -> bool:
    """Whether a lowering rule is writing code that so many devices share, and not an export."""
    axes = lowering.module_context.axis_context
    if is_for_export(lowering):
        return False
    if hasattr(axes, "manual_axes"):  # inside a `shard_map`
        return count == 1 and set(axes.manual_axes) == set(axes.mesh.axis_names)
    return getattr(axes, "num_devices", 1) == count


def with_device_named(lowering: Any) -> Any:
    """For one device: a lowering context in which a rule may emit a `custom_partitioning`.

    JAX names the devices only if it has seen that primitive in the jaxpr.
    """
    module = lowering.module_context
    axes = module.axis_context
    if getattr(axes, "device_assignment", ()) is not None or axes.num_devices != 1:
        return lowering
    axes = dataclasses.replace(axes, device_assignment=tuple(jax.local_devices()[:1]))
    return lowering.replace(module_context=module.replace(axis_context=axes))


def expansion(op: str, params: Mapping[str, Any]) -> Callable[..., list[Any]] | None:
    """What a primitive that JAX 0.12 keeps whole until lowering, such as `searchsorted`, does."""
    if op == "fmuladd":  # which may round once or twice
        return lambda a, b, c: [a * b + c]
    if op == "polynomial":
        return lambda x, *terms: [functools.reduce(lambda y, c: y * x + c, reversed(terms))]
    whole: Any = params.get("_prim")
    if op != "call_hi_primitive" or not hasattr(whole, "expand"):
        return None
    return lambda *operands: jax.tree.leaves(whole.expand(*whole.in_tree.unflatten(operands)))


def parameter_shardings(compiled: Any) -> tuple[list[Any], int]:
    """For a program that closes over `jax.Ref`s, on which JAX's `input_shardings` fails.

    Returns the sharding of each argument leaf, or None if the program doesn't read it; and how
    many parameters follow the arguments.
    """
    executable, first = compiled._executable, len(compiled._params.const_args)
    kept = dict(zip(sorted(executable._kept_var_idx), executable._in_shardings, strict=False))
    leaves = range(first, first + compiled.in_tree.num_leaves)
    shardings = list(map(kept.get, leaves))
    return shardings, len(executable._in_shardings) - sum(index < leaves.stop for index in kept)
