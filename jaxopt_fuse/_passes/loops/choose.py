"""Asks each back end for a price or a refusal, takes the best offer, and records the verdict."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxopt_fuse._passes.loops import backends
from jaxopt_fuse._passes.loops.analyse.surroundings import Site
from jaxopt_fuse._passes.loops.backends.offer import Offer
from jaxopt_fuse._passes.loops.thin import Candidate
from jaxopt_fuse._scan.loop import Loop
from jaxopt_fuse._scan.refusal import Refusal

# Each with the name of its back end's pass.
_Offers = list[tuple[str, Offer]]
_Refusals = list[tuple[str, Refusal]]


def choose(candidate: Candidate, site: Site) -> Callable[..., list[Any]] | None:
    """What to run in place of the loop, or None if it stays as it is."""
    loop = candidate.loop
    offers, refusals = _ask(candidate, site)
    best = min((offer for _, offer in offers), key=lambda offer: offer.seconds, default=None)
    _record(loop, best, offers, refusals, site)
    if best is None:
        return loop.as_scan().emit if loop.is_edited else None
    for room, claim in best.claims:
        room.take(claim)
    return best.function


def _ask(candidate: Candidate, site: Site) -> tuple[_Offers, _Refusals]:
    asked = [backend for backend in backends.BACKENDS if backend.PASS in site.context.passes]
    if _mixes_meshes(candidate.loop):
        reason = "its arrays differ on whether a mesh axis is Explicit or Auto"
        return [], [(backend.PASS, Refusal("partitioned", reason)) for backend in asked]
    offers: _Offers = []
    refusals: _Refusals = []
    for backend in asked:
        try:
            offers += ((backend.PASS, offer) for offer in backend.offers(candidate, site))
        except Refusal as refusal:
            refusals.append((backend.PASS, refusal.detached()))
    return offers, refusals


def _mixes_meshes(loop: Loop) -> bool:
    """JAX stacks the residuals of an `auto_axes` region with types that nothing else can use."""
    values = *loop.operands, *loop.results, *loop.body.inputs, *loop.body.outputs
    meshes = {x.aval.sharding.mesh for x in values if hasattr(x.aval, "sharding")}  # not tokens
    explicit = {axis for mesh in meshes for axis in mesh.explicit_axes}
    return any(not explicit.isdisjoint(mesh.auto_axes) for mesh in meshes)


def _record(
    loop: Loop, best: Offer | None, offers: _Offers, refusals: _Refusals, site: Site
) -> None:
    """A loop gets one verdict, and a second if it could have had a kernel and has none."""
    winner = next((name for name, offer in offers if offer is best), None)
    for name in dict.fromkeys(name for name, _ in (*offers, *refusals)):
        context = dataclasses.replace(site.context, pass_name=name)
        reasons = [refusal for other, refusal in refusals if other == name]
        if best is not None and name == winner:
            context.applied(loop.node, best.code, best.note, best.listing)
        elif name == "kernels":
            reason = reasons[0] if reasons else Refusal("no-gain", "it would not be faster")
            message = f"made no kernel of a scan of {loop.length} steps: {reason}"
            context.declined(loop.node, reason.code, message)
        elif best is None:
            text = "; ".join(dict.fromkeys(map(str, reasons)))
            message = f"left a scan of {loop.length} steps as it is: {text}"
            context.declined(loop.node, reasons[0].code, message)
