"""What the error of a failed call says about the state that was donated to it."""

from jaxopt_fuse._packing.buffers import deleted_paths
from jaxopt_fuse._step.call.signature import Arguments
from jaxopt_fuse._step.step import Step

# Those that can come once a program has started. JAX's fast path raises ValueError for XLA's.
FAILURES = RuntimeError, ValueError, FloatingPointError, KeyboardInterrupt

_MARK = "consumed the arrays that were donated to it"


def note_lost_state(error: BaseException, step: Step, call: Arguments) -> None:
    """If `call`, which raised `error`, has deleted some of its arguments, add a note to say so."""
    notes = getattr(error, "__notes__", ())
    if "has been deleted" in headline(error) or any(_MARK in x for x in notes):
        return
    try:
        lost = [name + path for name, x in step.named(call).items() for path in deleted_paths(x)]
    except (TypeError, ValueError):  # `error` is about these very arguments, so nothing ran
        return
    if not lost:
        return
    way_on = (
        "It had finished, and what it would have returned is this exception's `result`: in a "
        "notebook, sys.last_value.result."
        if isinstance(error, KeyboardInterrupt) and hasattr(error, "result")
        else "Go on from a checkpoint or a jf.snapshot. A step made with jf.jit(..., "
        "donate_argnums=()) keeps its arguments when it fails."
    )
    more = f" and {len(lost) - 1} more" if len(lost) > 1 else ""
    error.add_note(f"This call of {step.name} {_MARK}: {lost[0]}{more}. {way_on}")


def headline(error: BaseException) -> str:
    """What JAX or XLA said. The rest may be the traceback of a callback, and say anything."""
    return str(error).partition("\n")[0]


def withdraw_note(error: BaseException) -> None:
    """For a caller that has put the lost state back."""
    error.__notes__ = [note for note in getattr(error, "__notes__", ()) if _MARK not in note]
