"""Asks each back end for a price or a refusal, takes the best offer, and records the verdict."""

import dataclasses
from collections.abc import Sequence

from jaxopt_fuse._passes.loops import backends
from jaxopt_fuse._passes.loops.analyse.surroundings import Site
from jaxopt_fuse._passes.loops.backends.offer import Offer
from jaxopt_fuse._passes.loops.backends.timing import written_seconds
from jaxopt_fuse._passes.loops.thin import Candidate
from jaxopt_fuse._scan.loop import Loop
from jaxopt_fuse._scan.refusal import Refusal

# Each with the name of its back end's pass.
_Offers = list[tuple[str, Offer]]
_Refusals = list[tuple[str, Refusal]]


def choose(candidates: Sequence[Candidate], site: Site) -> list[Offer]:
    """What to emit, in order. A loop that no offer covers stays as it is."""
    chosen = []
    pending = list(candidates)
    while pending:
        loop = pending[0].loop
        offers, refusals = _ask(pending, site)
        offer = _best([offer for _, offer in offers], pending, site) if offers else None
        _record(loop, offer, offers, refusals, site)
        if offer is not None:
            for room, claim in offer.claims:
                room.take(claim)
        elif loop.is_edited:
            offer = Offer([loop], 0.0, "", [], loop.as_scan().emit, loop.operands)
        chosen += [offer] if offer else []
        covered = offer.loops if offer else [loop]
        pending = [other for other in pending if other.loop not in covered]
    return chosen


def _ask(pending: Sequence[Candidate], site: Site) -> tuple[_Offers, _Refusals]:
    offers: _Offers = []
    refusals: _Refusals = []
    for backend in backends.BACKENDS:
        if backend.PASS in site.context.passes:
            try:
                offers += ((backend.PASS, offer) for offer in backend.offers(pending, site))
            except Refusal as refusal:
                refusals.append((backend.PASS, refusal))
    return offers, refusals


def _record(
    loop: Loop, best: Offer | None, offers: _Offers, refusals: _Refusals, site: Site
) -> None:
    """A loop gets one verdict, and a second if it could have had a kernel and has none."""
    winner = next((name for name, offer in offers if offer is best), None)
    for name in dict.fromkeys(name for name, _ in (*offers, *refusals)):
        context = dataclasses.replace(site.context, pass_name=name)
        reasons = [refusal for other, refusal in refusals if other == name]
        if best is not None and name == winner:
            for covered, note in zip(best.loops, best.notes, strict=True):
                context.applied(covered.node, best.code, note, best.listing)
        elif name == "kernels":
            reason = reasons[0] if reasons else Refusal("no-gain", "it would not be faster")
            message = f"made no kernel of a scan of {loop.length} steps: {reason}"
            context.declined(loop.node, reason.code, message)
        elif best is None:
            text = "; ".join(dict.fromkeys(map(str, reasons)))
            message = f"left a scan of {loop.length} steps as it is: {text}"
            context.declined(loop.node, reasons[0].code, message)


def _best(offers: Sequence[Offer], pending: Sequence[Candidate], site: Site) -> Offer:
    """An offer for several loops is charged for the first, less what the others cost apart."""
    others = {loop for offer in offers for loop in offer.loops[1:]}
    apart = {x.loop: _price_alone(x, site) for x in pending if x.loop in others}
    return min(
        offers, key=lambda offer: offer.seconds - sum(map(apart.__getitem__, offer.loops[1:]))
    )


def _price_alone(candidate: Candidate, site: Site) -> float:
    offers, _ = _ask([candidate], site)
    as_written = written_seconds(candidate.loop, 1, site.target)
    return min((offer.seconds for _, offer in offers), default=as_written)
