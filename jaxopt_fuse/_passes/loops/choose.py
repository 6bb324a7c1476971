"""Asks each back end for a price or a refusal, takes the best offer, and records the verdict."""

from collections.abc import Sequence

from jaxopt_fuse._passes.loops import backends
from jaxopt_fuse._passes.loops.analyse.surroundings import Site
from jaxopt_fuse._passes.loops.backends.offer import Offer
from jaxopt_fuse._passes.loops.backends.timing import written_seconds
from jaxopt_fuse._passes.loops.thin import Candidate
from jaxopt_fuse._scan.refusal import Refusal


def choose(candidates: Sequence[Candidate], site: Site) -> list[Offer]:
    """What to emit, in order. A loop that no offer covers stays as it is."""
    chosen = []
    pending = list(candidates)
    while pending:
        loop = pending[0].loop
        offers, refusals = _ask(pending, site)
        if offers:
            chosen.append(offer := _best(offers, pending, site))
            for room, claim in offer.claims:
                room.take(claim)
            for covered, note in zip(offer.loops, offer.notes, strict=True):
                site.context.applied(covered.node, offer.code, note)
            pending = [other for other in pending if other.loop not in offer.loops]
            continue
        if refusals:
            reasons = "; ".join(dict.fromkeys(map(str, refusals)))
            message = f"left a scan of {loop.length} steps as it is: {reasons}"
            site.context.declined(loop.node, refusals[0].code, message)
        if loop.is_edited:
            chosen.append(Offer([loop], 0.0, "", [], loop.as_scan().emit, loop.operands))
        del pending[0]
    return chosen


def _ask(pending: Sequence[Candidate], site: Site) -> tuple[list[Offer], list[Refusal]]:
    offers: list[Offer] = []
    refusals = []
    for backend in backends.BACKENDS:
        try:
            offers += backend.offers(pending, site)
        except Refusal as refusal:
            refusals.append(refusal)
    return offers, refusals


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
    return min((offer.seconds for offer in offers), default=as_written)
