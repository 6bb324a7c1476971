"""What a workload is made of: cases, and the contenders that race in them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

Args = tuple[Any, ...]


def whole_output(output: Any) -> Any:
    """Compare everything that the function returns."""
    return output


@dataclass(frozen=True)
class Contender:
    """A jitted function and its arguments.

    Attributes:
        name: The label of its row.
        fn: The result of `jax.jit` or `jf.jit`. It is timed as a user would call it.
        args: NumPy pytrees. Each contender gets its own copy on the device, so it may donate.
        setup: Turns `args` into the arguments of `fn`, under `jax.jit`. This is the place for
            `tx.init`, `jf.pack` and random keys.
        carry: How many leading outputs replace the leading arguments of the next call.
        result: Picks the values to compare from the output, unpacked and in NumPy. `None` opts
            out, for a yardstick that computes something else.
        loop: Replaces the timed loop. `loop(fn, args, calls)` returns the next arguments. It
            should also update the list `args` as it goes, since `jf.jit` copies a kept state.
    """

    name: str
    fn: Any
    args: Args
    setup: Callable[..., Args] | None = None
    carry: int = 0
    result: Callable[[Any], Any] | None = whole_output
    loop: Callable[[Any, Any, int], Args] | None = None


@dataclass(frozen=True)
class Runner:
    """A contender that is ready to be timed.

    Attributes:
        run: Makes that many calls, then waits for the device.
        result: NumPy values to compare with the baseline's, or `None`.
    """

    run: Callable[[int], None]
    result: Any = None


@dataclass(frozen=True)
class Peer:
    """A contender that is not a jitted function: torch, for example.

    Attributes:
        name: The label of its row.
        start: Allocates, makes the case's `check_calls` calls and returns the runner.
        requires: A module without which the peer is skipped.
    """

    name: str
    start: Callable[[], Runner]
    requires: str | None = None


@dataclass(frozen=True)
class Case:
    """One table of results.

    Attributes:
        name: Unique within the workload.
        build: Returns the contenders, baseline first. It is called only if the case is selected,
            and leaves the device alone.
        tolerance: The largest relative L2 distance of any result leaf from the baseline's.
        check_calls: How many calls are made before results are compared.
        min_calls: The fewest calls in a timed batch.
        laps: How many batches are timed.
        floor_bytes: The bytes that a call has to read and write, where that bounds its time; or
            a function that counts them.
        steps: The steps of its forward loops together, for a generated kernel's time per step.
    """

    name: str
    build: Callable[[], Sequence[Contender | Peer]]
    tolerance: float = 1e-3
    check_calls: int = 1
    min_calls: int = 1
    laps: int = 5
    floor_bytes: int | Callable[[], int] | None = None
    steps: int | None = None
