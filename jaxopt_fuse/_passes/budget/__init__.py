"""The `budget` pass: keep checkpoints of a differentiated loop instead of every step's residuals.

The forward scan becomes a scan over blocks that keeps one carry for each. Each backward scan
becomes a scan over the same blocks, which runs a block forward again and then backward.

`run` serves "sqrt". For a budget in bytes, `meet` tries plans until XLA's count of the bytes fits.
"""

from jaxopt_fuse._ir import Graph
from jaxopt_fuse._passes.budget.allot import sqrt_plans
from jaxopt_fuse._passes.budget.nest import LoopNest
from jaxopt_fuse._passes.budget.search import meet
from jaxopt_fuse._passes.record import Context

__all__ = ["meet", "run"]


def run(graph: Graph, context: Context) -> Graph:
    """Give each differentiated scan of `graph` one level of blocks, where that saves memory."""
    nest = LoopNest(graph)
    return nest.cut(sqrt_plans(nest), context)
