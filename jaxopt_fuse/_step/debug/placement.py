"""Puts arguments and results where the options say, for a call that `jax.jit` does not run."""

from typing import Any

import jax
from jax.tree_util import PyTreeDef

from jaxopt_fuse._step.call.flat import for_each_leaf
from jaxopt_fuse._step.call.shardings import fit
from jaxopt_fuse._step.call.signature import Arguments
from jaxopt_fuse._step.step import Step


def place_arguments(step: Step, call: Arguments) -> Arguments:
    """`call`, in which all that is static is hidden, as `in_shardings` has it."""
    given = step.options.jax_options.get("in_shardings")
    if given is None:
        return call
    structure = jax.tree.structure(step.without_static_arguments(call).args)
    fitted = fit(tuple(given) if isinstance(given, list) else given, structure, "in_shardings")
    try:
        each = for_each_leaf(fitted, structure) or ()
    except ValueError as error:
        raise ValueError(f"in_shardings must be a tree prefix of the arguments: {error}") from None
    treedef: PyTreeDef
    leaves, treedef = jax.tree.flatten(call.args)
    chosen = [index for index, sharding in enumerate(each) if sharding is not None]
    shardings = [each[index] for index in chosen]
    place = jax.jit(_same, in_shardings=(shardings,), out_shardings=shardings)
    for index, array in zip(chosen, place([leaves[index] for index in chosen]), strict=True):
        leaves[index] = array
    return Arguments(treedef.unflatten(leaves), call.kwargs)


def place_result(step: Step, result: Any) -> Any:
    """`result`, whose static leaves are hidden, as `out_shardings` has it."""
    given = step.options.jax_options.get("out_shardings")
    if given is None:
        return result
    fitted = fit(given, jax.tree.structure(result), "out_shardings")
    return jax.jit(_same, out_shardings=fitted.tree)(result)


def _same(tree: Any) -> Any:
    return tree
