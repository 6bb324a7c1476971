"""The compiler core: a graph, ways to read it from JAX and give it back, and an editor."""

from jaxopt_fuse._ir.analysis import (
    ancestors,
    descendants,
    is_partitioned,
    is_split,
    may_be_partitioned,
    rounds,
    subgraph,
    verify,
)
from jaxopt_fuse._ir.bodies import Scan, bodies, body, is_pure, open_calls, rewrite_bodies, walk
from jaxopt_fuse._ir.editor import Editor
from jaxopt_fuse._ir.emit import bind, emit
from jaxopt_fuse._ir.graph import Constant, Graph, Node, Value, literal
from jaxopt_fuse._ir.history import history
from jaxopt_fuse._ir.source import source_line
from jaxopt_fuse._ir.trace import is_tracing, read, trace

__all__ = [
    "Constant",
    "Editor",
    "Graph",
    "Node",
    "Scan",
    "Value",
    "ancestors",
    "bind",
    "bodies",
    "body",
    "descendants",
    "emit",
    "history",
    "is_partitioned",
    "is_pure",
    "is_split",
    "is_tracing",
    "literal",
    "may_be_partitioned",
    "open_calls",
    "read",
    "rewrite_bodies",
    "rounds",
    "source_line",
    "subgraph",
    "trace",
    "verify",
    "walk",
]
