"""The calling convention of a train step: its leaves in order, in runs that are donated or not.

`jax.jit` donates whole arguments and copies a leaf that it returns unchanged. Runs of leaves let a
step donate leaf by leaf, and hand an unchanged leaf back without the program touching it.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from jaxopt_fuse._host.arguments import is_concrete
from jaxopt_fuse._step.call.shardings import Shardings, broadcast
from jaxopt_fuse._step.call.signature import Arguments
from jaxopt_fuse._step.donation.memories import memory_kind, within_memories
from jaxopt_fuse._step.plan import Plan

RUNS = "runs["  # how JAX's messages name the arguments of such a program

_ARGUMENT_OPTIONS = "static_argnums", "static_argnames", "in_shardings", "out_shardings"


@dataclasses.dataclass(frozen=True)
class Convention:
    """Inputs and outputs are numbered as the leaves of `arguments` and `result`.

    Attributes:
      arguments: The structure of `(args, kwargs)`, with whatever is static hidden.
      donated: Each donated input, with the output that succeeds it.
      memories: The kind of memory that each of those has to be in.
      handed_back: Each input that is also an output, with that output. The program leaves it out.
      expendable: The donated inputs that are buffers of a `Packed`.
      has_lookalikes: Whether an input that is not donated has the type of one that is.
      in_shardings: The option of that name for each input, if it was given.
      out_shardings: The same for each output.
    """

    arguments: PyTreeDef
    result: PyTreeDef
    donated: tuple[tuple[int, int], ...]
    memories: tuple[str, ...]
    handed_back: tuple[tuple[int, int], ...]
    expendable: frozenset[int]
    has_lookalikes: bool
    in_shardings: tuple[Any, ...] | None
    out_shardings: tuple[Any, ...] | None

    @functools.cached_property
    def computed(self) -> list[int]:
        """The outputs that the program returns."""
        skipped = {output for _, output in self.handed_back}
        return [output for output in range(self.result.num_leaves) if output not in skipped]

    @functools.cached_property
    def runs(self) -> list[slice]:
        """The program's arguments, as slices of the inputs."""
        donated = dict(self.donated)
        groups = itertools.groupby(range(self.arguments.num_leaves), donated.__contains__)
        return [slice(run[0], run[-1] + 1) for run in (list(group) for _, group in groups)]

    def split(self, inputs: Sequence[Any]) -> list[Sequence[Any]]:
        return list(map(inputs.__getitem__, self.runs))

    def placement(self, index: int, output: int) -> Any:
        """Where the options put an input that is handed back, or None."""
        wanted = self.out_shardings and self.out_shardings[output]
        return self.in_shardings and self.in_shardings[index] if wanted is None else wanted

    def jit(self, fun: Callable[..., Any], name: str, options: dict[str, Any]) -> Any:
        """`jax.jit` of `fun`, which takes `(args, kwargs)` and returns the whole result."""

        def program(*runs: Sequence[Any]) -> list[Any]:
            args, kwargs = self.arguments.unflatten(itertools.chain(*runs))
            outputs = jax.tree.leaves(fun(*args, **kwargs))
            return [outputs[output] for output in self.computed]

        program.__name__ = program.__qualname__ = name
        donated = dict(self.donated)
        options = {key: value for key, value in options.items() if key not in _ARGUMENT_OPTIONS}
        options["donate_argnums"] = [i for i, run in enumerate(self.runs) if run.start in donated]
        if self.in_shardings is not None:
            options["in_shardings"] = self.split(list(self.in_shardings))
        if self.out_shardings is not None:
            options["out_shardings"] = [self.out_shardings[output] for output in self.computed]
        return jax.jit(program, **options)


def make_convention(
    plan: Plan,
    call: Arguments,
    in_shardings: tuple[Any, ...] | None,
    out_shardings: tuple[Any, ...] | None,
) -> Convention | None:
    """How to run `plan` in place, or None if that would gain nothing."""
    reuse, inputs, outputs = plan.reuse, plan.graph.inputs, plan.graph.outputs
    assert reuse is not None
    leaves, arguments = call.flatten()
    ins, outs = in_shardings or [None] * len(inputs), out_shardings or [None] * len(outputs)
    handed_back = {
        index: output
        for index, output in reuse.unchanged.items()
        if _is_placement(ins[index]) and _is_placement(outs[output])
    }
    skipped = set(handed_back.values())
    places = [x.sharding if is_concrete(x) else None for x in leaves]
    placed = [(value, x or place) for value, x, place in zip(inputs, ins, places, strict=True)]
    donated = within_memories(
        {i: o for i, o in reuse.successors.items() if i not in handed_back and o not in skipped},
        dict(enumerate(placed)),
        {at: pair for at, pair in enumerate(zip(outputs, outs, strict=True)) if at not in skipped},
    )
    if not donated and not handed_back:
        return None
    types = [(value.shape, value.dtype) for value in inputs]
    others = {kind for index, kind in enumerate(types) if index not in donated}
    return Convention(
        arguments,
        plan.result,
        tuple(donated.items()),
        tuple(memory_kind(*placed[index]) for index in donated),
        tuple(handed_back.items()),
        reuse.expendable.intersection(donated),
        any(types[index] in others for index in donated),
        in_shardings,
        out_shardings,
    )


def for_each_leaf(shardings: Shardings | None, structure: PyTreeDef) -> tuple[Any, ...] | None:
    """A prefix of `structure`, repeated for each leaf. Raises ValueError if it is no prefix."""
    return None if shardings is None else broadcast(shardings.tree, structure)


def _is_placement(option: Any) -> bool:
    """Whether `option` leaves an array's layout alone, which only a program can change."""
    return isinstance(option, jax.P | jax.sharding.Sharding | None)
