"""What each section of docs/benchmarks.md measures, and how it is shown."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from examples.benchmarks.manual import tables
from examples.benchmarks.manual.results import Results


class Section(NamedTuple):
    """The tables between one pair of markers, and one JSON file.

    Attributes:
        arguments: Those of `python -m examples.benchmarks` that measure the same.
        tables: Turns the results into paragraphs.
        platform: The only one on which it is measured.
        profiled: A pattern for the `case: contender` pairs whose device time the tables show.
        turn_seconds: How long one case may be timed before it is taken to hang.
    """

    arguments: str
    tables: Callable[[Results], Iterator[str]]
    platform: str = "gpu"
    profiled: str = ""
    turn_seconds: float = 120


SECTIONS = {
    "step": Section(
        "step --case deep-mlp nano-gpt resnet50 gpt2 --laps 21 --seconds 1 --control",
        tables.train_steps,
    ),
    "transformers": Section("transformers --laps 5 --seconds 1 --control", tables.transformers),
    "attention": Section("attention --laps 5 --seconds 1 --control", tables.transformers),
    "update": Section(
        "update --case resnet50 gpt2/momentum gpt2/adamw deep580/momentum deep580/adamw"
        " --laps 11 --seconds 0.4 --control",
        tables.updates,
    ),
    "cells": Section(
        "cells --only jax.jit jf.jit graph --laps 7 --device-time",
        tables.networks,
        profiled="jf.jit",
    ),
    "rnn": Section("rnn --case ptb-large --laps 11", tables.networks),
    "padding_rnn": Section("padding_rnn --laps 11", tables.contenders),
    "scans": Section(
        "scans simulations --laps 3 --seconds 0.1 --device-time",
        tables.scans,
        profiled="/vmap: jf.jit",
    ),
    "sweep": Section("sweep --laps 7 --control", tables.models),
    "scan_memory": Section("scan_memory scan_lengths", tables.contenders),
    "mask": Section(
        "mask --case mask/mask mask/loop --laps 11 --seconds 0.2 --device-time",
        tables.masks,
        profiled="small",
    ),
    "sequence_ops": Section(
        "mask --case last reverse sum mean /max cross_entropy --laps 11 --seconds 0.2",
        tables.sequence_ops,
    ),
    "sequence_softmax": Section("mask --case softmax --laps 11 --seconds 0.2", tables.sequence_ops),
    "sequence_attention": Section(
        "mask --case attention --laps 11 --seconds 0.2", tables.sequence_attention
    ),
    "loss_scaling": Section("loss_scaling --laps 11 --seconds 0.4", tables.contenders),
    "metric_log": Section("metric_log", tables.contenders),
    "cpu": Section(
        "step rnn --case cpu-mlp cpu/optimized --laps 31 --seconds 3", tables.models, "cpu"
    ),
    "cpu_sweep": Section("sweep --laps 31 --seconds 2", tables.models, "cpu"),
    "overhead": Section("overhead growth", tables.overhead, "cpu", turn_seconds=1800),
}
