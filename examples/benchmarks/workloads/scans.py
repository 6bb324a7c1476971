"""Scans that are not RNN layers, each batched by `vmap` and by hand. Only `gae` has no gradient."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from examples.benchmarks import lineups, torch_peer
from examples.benchmarks.case import Case, Contender, Peer, Runner
from examples.models.scans import FORMS, WORKLOADS

UNROLL = 16
BOUND_BY_MEMORY = ("gae", "linear", "spiking")

TOLERANCES = {
    "spiking": 0.02,  # a voltage within rounding of the threshold fires in one program only
    "ctc": 5e-3,  # log-probabilities reach the thousands, where float32 keeps four decimals
    "hmm": 5e-3,  # the same
    "kalman": 0.02,  # a GPU's float32 matmul keeps ten bits
}


def cases(tiny: bool) -> Iterator[Case]:
    """Every model in both forms."""
    for name, workload in WORKLOADS.items():
        for form in FORMS:
            build = partial(contenders, name, form, tiny)
            yield Case(
                f"{name}/{form}",
                build,
                TOLERANCES.get(name, Case.tolerance),
                floor_bytes=partial(bytes_moved, name, tiny) if name in BOUND_BY_MEMORY else None,
                steps=(workload.small if tiny else workload.full)["T"],
            )


def bytes_moved(name: str, tiny: bool) -> int:
    """Each result is written once. Each input is read once, and again by a backward pass.

    Storing states for the backward pass moves more, so this is a bound for any schedule.
    """
    workload = WORKLOADS[name]
    function, inputs = workload.program(small=tiny)
    results = jax.tree.leaves(jax.eval_shape(function, *inputs))
    passes = 2 if workload.argnums else 1
    return sum(x.size * x.dtype.itemsize for x in (*inputs * passes, *results))


def contenders(name: str, form: str, tiny: bool) -> list[Contender | Peer]:
    """The plain scan under both decorators, then what a user could write instead."""
    workload = WORKLOADS[name]
    args = workload.arguments(small=tiny, form=form)
    plain, _ = workload.program(form=form)
    found: list[Contender | Peer] = [*lineups.stateless(plain, args)]
    if workload.can_unroll:
        unrolled, _ = workload.program(form=form, unroll=UNROLL)
        found.append(Contender(f"unroll={UNROLL}", jax.jit(unrolled), args))
    if workload.associative is not None:
        parallel = workload.timed(workload.associative, form)
        found.append(Contender("associative_scan", jax.jit(parallel), args))
    if name == "ctc":
        found.append(Peer("torch", partial(_start_torch_ctc, *args), requires="torch"))
    return found


def _start_torch_ctc(logits: np.ndarray, labels: np.ndarray) -> Runner:
    import torch

    batch, steps, _ = logits.shape
    scores = torch_peer.to_torch(logits.swapaxes(0, 1)).requires_grad_()
    targets = torch_peer.to_torch(labels.astype(np.int64))
    lengths = (steps,) * batch, (labels.shape[1],) * batch

    def gradient() -> Any:
        log_probabilities = torch.log_softmax(scores, dim=-1)
        loss = torch.nn.functional.ctc_loss(log_probabilities, targets, *lengths, reduction="sum")
        return torch.autograd.grad(loss, scores)[0]

    return torch_peer.torch_runner(gradient, (torch_peer.to_numpy(gradient()).swapaxes(0, 1),))
