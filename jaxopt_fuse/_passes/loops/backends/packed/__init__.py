"""Packs a carry of many small leaves into flat buffers, for the `buckets` pass to update whole."""

import functools
from collections.abc import Iterator

from jaxopt_fuse._passes.loops.analyse.surroundings import Site
from jaxopt_fuse._passes.loops.backends.offer import Offer
from jaxopt_fuse._passes.loops.backends.packed.buckets import choose_buckets, run_packed
from jaxopt_fuse._passes.loops.backends.packed.savings import saved_kernels
from jaxopt_fuse._passes.loops.backends.timing import written_seconds
from jaxopt_fuse._passes.loops.backends.unrolled import unroll_or_one
from jaxopt_fuse._passes.loops.thin import Candidate

PASS = "loops"


def offers(candidate: Candidate, site: Site) -> Iterator[Offer]:
    loop = candidate.loop
    if candidate.plan is not None or loop.node.effects:
        return
    buckets = choose_buckets(loop, site.around.spare, only_given=site.context.auto_sharded)
    if not buckets:
        return
    saved = loop.length * saved_kernels(loop, buckets) * site.target.kernel_seconds
    unroll = unroll_or_one(loop, site)
    seconds = written_seconds(loop, unroll, site.target) - saved
    note = f"packed {sum(map(len, buckets))} leaves of a scan's carry into {len(buckets)}"
    note += f", and unrolled it {unroll} times" if unroll > 1 else ""
    function = functools.partial(run_packed, loop, buckets, unroll)
    yield Offer(seconds, "packed-carry", note, function)
