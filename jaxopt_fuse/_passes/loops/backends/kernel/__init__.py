"""Runs a whole loop as one generated kernel, on an NVIDIA GPU."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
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


def offers(pending: Sequence[Candidate], site: Site) -> Iterator[Offer]:
    """A network's recurrence alone. Unless it is in training, also the whole of its step."""
    loop, plan = pending[0].loop, pending[0].kernel_plan
    if site.target.architecture is None or loop.length < 2:
        return
    if plan is not None:
        thinned = functools.partial(network_offer, loop, plan, site)
        if loop.is_differentiated:
            yield _if_usable(thinned())
            return
        with contextlib.suppress(Refusal):
            yield _if_usable(thinned())
    call, function = _fastest(loop, site)
    seconds = timing.kernel_seconds(loop.length, call.mapped, site.target)
    note = f"ran a scan of {loop.length} steps as one kernel, with {call.mapped.description}"
    listing = call.mapped.kernel.source
    yield _if_usable(
        Offer([loop], seconds, "one-kernel", [note], function, loop.operands, listing=listing)
    )


def _if_usable(offer: Offer) -> Offer:
    require_usable()
    return offer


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
