"""Make a JAX program faster and leaner without changing its maths."""

from jaxopt_fuse._host.metric_log import MetricLog
from jaxopt_fuse._host.syncs import find_syncs
from jaxopt_fuse._optim.fuse import fuse
from jaxopt_fuse._optim.loss_scale_state import loss_scale_status
from jaxopt_fuse._optim.loss_scaling import keep_if_skipped, loss_scaled, scaled_value_and_grad
from jaxopt_fuse._optim.master_weights import master_weights
from jaxopt_fuse._optim.momentum import momentum
from jaxopt_fuse._packing.api import pack, snapshot, unpack
from jaxopt_fuse._packing.packed import Packed
from jaxopt_fuse._report.explain import explain
from jaxopt_fuse._report.report import Report
from jaxopt_fuse._sequence.attention import sequence_attention
from jaxopt_fuse._sequence.ops import (
    sequence_cross_entropy,
    sequence_last,
    sequence_log_softmax,
    sequence_mask,
    sequence_max,
    sequence_mean,
    sequence_reverse,
    sequence_softmax,
    sequence_sum,
)
from jaxopt_fuse._sequence.scan import scan
from jaxopt_fuse._step.api import jit, rewrite

__all__ = [
    "MetricLog",
    "Packed",
    "Report",
    "explain",
    "find_syncs",
    "fuse",
    "jit",
    "keep_if_skipped",
    "loss_scale_status",
    "loss_scaled",
    "master_weights",
    "momentum",
    "pack",
    "rewrite",
    "scaled_value_and_grad",
    "scan",
    "sequence_attention",
    "sequence_cross_entropy",
    "sequence_last",
    "sequence_log_softmax",
    "sequence_mask",
    "sequence_max",
    "sequence_mean",
    "sequence_reverse",
    "sequence_softmax",
    "sequence_sum",
    "snapshot",
    "unpack",
]
