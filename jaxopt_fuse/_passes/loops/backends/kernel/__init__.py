"""Runs a whole loop as one generated kernel, on an NVIDIA GPU."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from jaxopt_fuse._kernels.flatten import require_no_effects
from jaxopt_fuse._kernels.launch import require_usable
from jaxopt_fuse._passes.loops.analyse.surroundings import Site
from jaxopt_fuse._passes.loops.backends import timing
from jaxopt_fuse._passes.loops.backends.kernel.call import Call
from jaxopt_fuse._passes.loops.backends.kernel.networks import network_offer
from jaxopt_fuse._passes.loops.backends.kernel.sums import split_sums
from jaxopt_fuse._passes.loops.backends.offer import Offer
from jaxopt_fuse._passes.loops.thin import Candidate
from jaxopt_fuse._scan.loop import Loop
from jaxopt_fuse._scan.refusal import Refusal

PASS = "kernels"


def offers(candidate: Candidate, site: Site) -> Iterator[Offer]:
    """A network's recurrence alone. Unless it is in training, also the whole of its step."""
    loop, plan = candidate.loop, candidate.kernel_plan
    if site.target.architecture is None or loop.length < 2:
        return
    ways: list[Callable[[Loop, Site], Offer]] = []
    if plan is not None:
        ways.append(functools.partial(network_offer, plan))
    if plan is None or not loop.is_differentiated:
        ways.append(_whole_offer)
    found, refusals = [], []
    for way in ways:
        try:
            found.append(way(loop, site))
        except Refusal as refusal:
            refusals.append(refusal)
    if not found:
        raise refusals[0]
    require_usable()
    yield from found


def _whole_offer(loop: Loop, site: Site) -> Offer:
    call, function = _fastest(loop, site)
    seconds = timing.kernel_seconds(loop.length, call.mapped, site.target)
    note = f"ran a scan of {loop.length} steps as one kernel, with {call.mapped.description}"
    return Offer(seconds, "one-kernel", note, function, listing=call.mapped.kernel.source)


def _fastest(loop: Loop, site: Site) -> tuple[Call, Callable[..., list[Any]]]:
    """The step as written, or with its sums over rows taken after the loop."""
    require_no_effects(loop.node)
    options: list[tuple[Call, Callable[..., list[Any]]]] = []
    split = split_sums(loop)
    if split is not None and split.stacked_bytes <= site.around.spare_for(loop):
        with contextlib.suppress(Refusal):
            call = Call.of(split.inner, site)
            options.append((call, functools.partial(split.run, call)))
    try:
        call = Call.of(loop, site)
        options.insert(0, (call, call))
    except Refusal:
        if not options:
            raise
    return min(options, key=lambda option: option[0].mapped.step_seconds)
