"""Runs a whole loop as one generated kernel, on an NVIDIA GPU."""

import functools
from collections.abc import Iterator
from typing import Any

from jaxopt_fuse._ir import conform
from jaxopt_fuse._kernels.flatten import require_no_effects
from jaxopt_fuse._kernels.launch import require_usable
from jaxopt_fuse._passes.loops.analyse.surroundings import Site
from jaxopt_fuse._passes.loops.backends import timing
from jaxopt_fuse._passes.loops.backends.kernel.call import Call
from jaxopt_fuse._passes.loops.backends.kernel.networks import network_offer
from jaxopt_fuse._passes.loops.backends.kernel.sums import Split, split_sums
from jaxopt_fuse._passes.loops.backends.offer import Offer
from jaxopt_fuse._passes.loops.thin import Candidate
from jaxopt_fuse._scan.loop import Loop
from jaxopt_fuse._scan.refusal import all_that_succeed

PASS = "kernels"


def offers(candidate: Candidate, site: Site) -> Iterator[Offer]:
    """A network's recurrence alone. Unless it is in training, also the whole of its step."""
    loop, plan = candidate.loop, candidate.kernel_plan
    if site.target.architecture is None or loop.length < 2:
        return
    ways = [] if plan is None else [functools.partial(network_offer, plan, loop, site)]
    if plan is None or not loop.is_differentiated:
        require_no_effects(loop.node)
        whole = candidate.merged or loop
        ways.append(functools.partial(_whole_offer, whole, None, site))
        split = split_sums(whole)
        if split is not None and split.stacked_bytes <= site.around.spare_for(loop):
            ways.append(functools.partial(_whole_offer, split.inner, split, site))
    found = all_that_succeed(ways)
    require_usable()
    yield from found


def _whole_offer(loop: Loop, split: Split | None, site: Site) -> Offer:
    """With a `split`, its sums over rows are taken after `loop`, which is what is left of it."""
    call = Call.of(loop, site)

    def function(*operands: Any) -> list[Any]:
        if split is not None:
            return split.run(call, *operands)
        return list(map(conform, call(*operands), loop.results))

    seconds = timing.kernel_seconds(loop.length, call.mapped, site.target)
    note = f"ran a scan of {loop.length} steps as one kernel, with {call.mapped.description}"
    return Offer(seconds, "one-kernel", note, function, listing=call.mapped.kernel.source)
