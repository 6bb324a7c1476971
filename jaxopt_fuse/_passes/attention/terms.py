"""What is done to the scores before the softmax, as one scale, one bias and one mask."""

import enum
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_fuse._passes.attention.axes import CAST, Named, arrange, source_of
from jaxopt_fuse._passes.attention.constants import Band, Constants, as_band, as_choice
from jaxopt_fuse._passes.attention.follow import MASKS, NOTHING, Change
from jaxopt_fuse._passes.attention.layout import Layout
from jaxopt_fuse._passes.attention.match import Match
from jaxopt_fuse._scan.refusal import Refusal

HIDING = -9984.0  # -1e4 in bfloat16. A score this low has no weight beside any other
_ROUNDING = 1e3  # beside a bias of this size, rounding leaves little of a score

Arrays = Mapping[Any, Any]  # by role, or by the position of a change


class Blind(enum.Enum):
    """How to treat a query that sees no key, or whose scores are all lost beside their bias."""

    NEVER = enum.auto()
    EVENLY = enum.auto()  # its weights are all equal
    AS_WRITTEN = enum.auto()


class Terms:
    """Raises a `Refusal` if cuDNN cannot take them.

    Attributes:
      changes: Those of the match. A bias that is zero or hides is a mask here, and `is_added`.
      operands: Of the changes that cuDNN is told of by an array or a scale, by position.
      learned: The positions of the biases whose gradients are wanted.
      fills: What each mask leaves of a score by the time of the softmax.
    """

    def __init__(self, found: Match, layout: Layout, constants: Constants) -> None:
        self._found, self._layout, self._constants = found, layout, constants
        self.learned = {role for role, _ in found.results if isinstance(role, int)}
        self.changes = _with_zeros_filled(
            [x if n in self.learned else _as_mask(x) for n, x in enumerate(found.changes)]
        )
        self.fills = self._final_fills()
        if not all(fill <= HIDING for fill in self.fills):
            reason = "its mask is not known to leave scores at -10,000 or below"
            raise Refusal("mask-too-weak", reason)
        self.band = self._find_band()
        self.operands = {
            n: change.operand
            for n, change in enumerate(self.changes)
            if change.operand and (self.band is None or change.op in ("mul", "div"))
        }
        if self.learned and any(x.present & {*layout.batch} for x in self.operands.values()):
            raise Refusal("bias-per-row", "it learns a bias, and has a mask or bias for each row")
        self.has_array = any(self.changes[n].op in (*MASKS, "add") for n in self.operands)
        self.blind = self._treat_blind_queries()
        keeps_nan = found.masks_weights and found.multiplies and -math.inf in self.fills
        if keeps_nan and self.blind is not Blind.NEVER:
            reason = "its weights, which may be NaN, are multiplied by a mask. Use `where`"
            raise Refusal("weights-read", reason)

    def combine(self, arrays: Arrays) -> tuple[Any, Any, Any]:
        """The scale, which is a float if it is known; the bias in float32; and the mask."""
        scale: Any = 1.0
        bias = seen = None
        for n, operand in self.operands.items():
            change = self.changes[n]
            if change.op in MASKS:
                kept = _kept(change, arrays[n])
                seen = kept if seen is None else seen & kept
            elif change.op == "add":
                bias = change.detail * arrays[n].astype(jnp.float32) + (0 if bias is None else bias)
            else:
                known = self._constants.evaluate(operand.value)
                by = arrays[n].astype(jnp.float32) if known is None else float(known.item())
                by = by if change.op == "mul" else 1 / by
                scale, bias = scale * by, None if bias is None else bias * by
        return scale, bias, seen

    def weights_as_written(self, scores: Any, arrays: Arrays) -> Any:
        is_zero = False
        for n, change in enumerate(self.changes):
            if change.op == CAST:
                scores = scores.astype(change.detail)
            elif change.op in MASKS:
                kept, fill = _kept(change, arrays[n]), jnp.asarray(change.detail, scores.dtype)
                hidden = scores + fill if change.is_added else fill
                scores = jnp.where(kept, scores, hidden)
                is_zero = is_zero if change.is_added else ~kept
            elif change.op == "add":
                scores += change.detail * arrays[n]
            elif change.op != NOTHING:
                scores = scores * arrays[n] if change.op == "mul" else scores / arrays[n]
        weights = jax.nn.softmax(scores)
        return jnp.where(is_zero, 0, weights) if self._found.masks_weights else weights

    @property
    def blind_weight(self) -> float:
        """What each key is to a query that sees none, if they are `EVENLY` weighted."""
        if self._found.masks_weights:
            return 0.0
        return 1 / self._layout.sizes[self._layout.keys] if self.fills[0] > -math.inf else math.nan

    @property
    def hides_only_keys(self) -> bool:
        """Whether there are masks and no bias, and they are alike for all queries and heads."""
        arrays = {n: x for n, x in self.operands.items() if self.changes[n].op in (*MASKS, "add")}
        axes = {*self._layout.batch, self._layout.keys}
        return self.has_array and all(
            self.changes[n].op in MASKS and x.present <= axes for n, x in arrays.items()
        )

    @property
    def description(self) -> str:
        if self.band is not None:
            return f"a window of {self.band.window}" if self.band.window else "a causal mask"
        if self.hides_only_keys:
            return "its mask of keys as lengths"
        return "its mask or bias as an array" if self.has_array else "no mask"

    def _final_fills(self) -> list[float]:
        """NaN stands for one that is not known."""
        fills: list[Any] = []
        with np.errstate(all="ignore"):
            for change in self.changes:
                if change.op in MASKS:
                    fills.append(change.detail)
                elif change.op == CAST:
                    fills = [float(np.asarray(x).astype(change.detail)) for x in fills]
                elif change.op != "add" and change.operand is not None:
                    known = self._constants.evaluate(change.operand.value)
                    by = math.nan if known is None else np.float64(known.item())
                    fills = [float(x * by if change.op == "mul" else x / by) for x in fills]
        return fills

    def _find_band(self) -> Band | None:
        """The band that all masks and biases make together, if they are known."""
        masks, steps = [], (self._layout.queries, self._layout.keys)
        for n, change in enumerate(self.changes):
            if change.op not in (*MASKS, "add") or (operand := change.operand) is None:
                continue
            known = self._constants.evaluate(operand.value)
            if known is None or n in self.learned or not {*steps} <= operand.present:
                return None
            known = np.moveaxis(known, [operand.names.index(x) for x in steps], (-2, -1))
            if change.op == "add":
                known = change.detail * known.astype(np.float32)
                is_last = not any(x.op in ("mul", "div") for x in self.changes[n:])
                if not is_last or not ((known == 0) | (known <= HIDING)).all():
                    return None
            known = known == 0 if change.op == "add" else _kept(change, known)
            known = known.reshape(-1, *known.shape[-2:])
            if (known != known[0]).any():
                return None
            masks.append(known[0])
        return as_band(np.logical_and.reduce(masks)) if masks else None

    def _treat_blind_queries(self) -> Blind:
        if not self.has_array or self._is_known_that_all_see():
            return Blind.NEVER
        if any(change.op == "add" for change in self.changes) or len(set(self.fills)) > 1:
            return Blind.AS_WRITTEN
        added = list(self._absorbs())
        is_even = not added or (added == [True] and len(self.fills) == 1)
        return Blind.EVENLY if is_even else Blind.AS_WRITTEN

    def _absorbs(self) -> Iterator[bool]:
        """For each mask that is added, whether rounding leaves nothing of the score under it."""
        dtype = self._found.scores.value.dtype
        for change in self.changes:
            dtype = change.detail if change.op == CAST else dtype
            if change.is_added:
                yield change.detail * float(jnp.finfo(dtype).eps) / 4 <= HIDING

    def _is_known_that_all_see(self) -> bool:
        known = {n: self._constants.evaluate(x.value) for n, x in self.operands.items()}
        if any(x is None for x in known.values()):
            return False
        order = [x for names in self._layout.of_scores for x in names]

        def any_is_blind(known: Arrays) -> Any:
            arrays = {n: arrange(x, self.operands[n].names, order) for n, x in known.items()}
            return find_blind(*self.combine(arrays)[1:])[0].any()

        with jax.core.eval_context():
            return not jax.jit(any_is_blind)(known)


def find_blind(bias: Any, seen: Any) -> tuple[Any, Any]:
    """Which queries are blind; and, if there is a bias, one for the others that holds the mask."""
    if bias is None:
        return ~seen.any(-1, keepdims=True), None
    bias = bias if seen is None else jnp.where(seen, bias, -jnp.inf)
    largest = jax.lax.stop_gradient(bias).max(-1, keepdims=True)
    is_blind = ~(abs(largest) < _ROUNDING)
    return is_blind, jnp.maximum(jnp.where(is_blind, 0, bias - largest), 2 * HIDING)


def _kept(mask: Change, array: Any) -> Any:
    return array if mask.op == "keep" else ~array


def _what_it_keeps(change: Change) -> tuple[Named, bool] | None:
    """For a mask: a boolean that is no other's inverse, and what that is at the scores it keeps."""
    if change.op not in MASKS or (flags := change.operand) is None:
        return None
    is_true = change.op == "keep"
    while (node := flags.value.node) is not None and node.op == "not":
        flags, is_true = source_of(Named(node.inputs[0], flags.names)), not is_true
    return flags, is_true


def _with_zeros_filled(changes: Sequence[Change]) -> list[Change]:
    """In `scores * mask - 1e9 * (1 - mask)`, both terms do what one `where` does."""
    changes = list(changes)
    masks = [n for n, change in enumerate(changes) if change.op != CAST]
    for first, second in itertools.pairwise(masks):
        zero, added = changes[first], changes[second]
        if zero.detail == 0 and added.is_added and _what_it_keeps(zero) == _what_it_keeps(added):
            changes[first], changes[second] = Change(NOTHING), added._replace(is_added=False)
    return changes


def _as_mask(change: Change) -> Change:
    """cuDNN differentiates every bias, which is slow, and no mask."""
    choice = as_choice(change.operand) if change.op == "add" and change.operand else None
    if choice is None:
        return change
    if_false, if_true = (change.detail * x for x in choice[1:])
    if max(if_false, if_true) != 0 or not min(if_false, if_true) <= HIDING:
        return change
    return Change("keep" if if_true == 0 else "drop", choice[0], if_false + if_true, is_added=True)
