"""The compiler core: a graph, ways to read it from JAX and give it back, and an editor."""

from jaxopt_fuse._ir.analysis import (
    ancestors,
    descendants,
    frontier,
    is_partitioned,
    is_per_device,
    is_split,
    may_be_partitioned,
    rounds,
    subgraph,
)
from jaxopt_fuse._ir.bodies import Scan, bodies, body, call_remat, open_calls, rewrite_bodies, walk
from jaxopt_fuse._ir.editor import Editor
from jaxopt_fuse._ir.emit import bind, conform, emit, replay
from jaxopt_fuse._ir.flags import hide_flags, select_by_flags
from jaxopt_fuse._ir.graph import (
    Constant,
    Graph,
    Node,
    Value,
    is_float,
    keeps_precision,
    literal,
    nbytes,
)
from jaxopt_fuse._ir.history import history
from jaxopt_fuse._ir.lending import closed_over, collecting_constants, reads_all, release
from jaxopt_fuse._ir.source import is_written_by_user, source_line
from jaxopt_fuse._ir.ties import contenders
from jaxopt_fuse._ir.trace import is_tracing, read, result_types, trace
from jaxopt_fuse._ir.varying import barrier, varying_like, zeros_of
from jaxopt_fuse._ir.verify import verify, verify_rewrite

__all__ = [
    "Constant",
    "Editor",
    "Graph",
    "Node",
    "Scan",
    "Value",
    "ancestors",
    "barrier",
    "bind",
    "bodies",
    "body",
    "call_remat",
    "closed_over",
    "collecting_constants",
    "conform",
    "contenders",
    "descendants",
    "emit",
    "frontier",
    "hide_flags",
    "history",
    "is_float",
    "is_partitioned",
    "is_per_device",
    "is_split",
    "is_tracing",
    "is_written_by_user",
    "keeps_precision",
    "literal",
    "may_be_partitioned",
    "nbytes",
    "open_calls",
    "read",
    "reads_all",
    "release",
    "replay",
    "result_types",
    "rewrite_bodies",
    "rounds",
    "select_by_flags",
    "source_line",
    "subgraph",
    "trace",
    "varying_like",
    "verify",
    "verify_rewrite",
    "walk",
    "zeros_of",
]
