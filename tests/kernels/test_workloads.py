"""The benchmark's scans as kernels."""

import pytest

from examples.models.scans import FORMS, WORKLOADS
from jaxopt_fuse._kernels.cuda.nvrtc import compile_to_ptx
from tests.kernels.checks import check
from tests.passes.loops.checks import rewrite


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", WORKLOADS)
def test_values(name, form):
    """Each takes two of the three sizes of a row's group: a thread, part of a warp, two warps."""
    workload = WORKLOADS[name]
    threads = (1, 4, 64)[(list(WORKLOADS).index(name) + FORMS.index(form)) % 3]
    fun, _ = workload.program(small=True, form=form)
    check(fun, *workload.arguments(small=True, form=form), threads=threads, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", WORKLOADS)
def test_each_scan_is_one_kernel_at_full_size(name, form):
    fun, shapes = WORKLOADS[name].program(form=form)
    result = rewrite(fun, *shapes, target="sm_90", passes=("loops", "kernels"))
    listings = [x.listing for x in result.decisions if x.code == "one-kernel"]
    assert len(listings) == (1 if name == "gae" else 2) and not result.loops
    if form == "vmap":
        assert all(b".entry loop" in compile_to_ptx(listing, "sm_75") for listing in listings)
