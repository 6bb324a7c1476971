"""A `while_loop` as one kernel, in which each row stops on its own."""

from typing import Any

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._kernels.flatten import require_no_effects
from jaxopt_fuse._kernels.launch import launch, require_usable
from jaxopt_fuse._kernels.mapping import map_step
from jaxopt_fuse._kernels.step import Step
from jaxopt_fuse._passes.loops.analyse.surroundings import Site
from jaxopt_fuse._passes.loops.backends import timing
from jaxopt_fuse._passes.loops.backends.kernel.call import require_whole
from jaxopt_fuse._scan.linalg import expand_linalg
from jaxopt_fuse._scan.refusal import Refusal


def run_as_kernel(editor: ir.Editor, node: ir.Node, site: Site) -> tuple[str, str]:
    """Replace `node`, and return the mapping and the source; or raise a `Refusal`."""
    require_no_effects(node)
    require_whole([*node.inputs, *node.outputs], site)
    test, body = ir.body(node.params["cond_jaxpr"]), ir.body(node.params["body_jaxpr"])
    first = node.params["cond_nconsts"]
    second = first + node.params["body_nconsts"]
    expanded = expand_linalg(body, site.target.largest_expanded_matrix)

    def both(*operands: Any) -> list[Any]:
        goes_on = ir.emit(test, *operands[:first], *operands[second:])
        return [*ir.emit(expanded, *operands[first:]), *goes_on]

    graph = ir.trace(both, *(value.aval for value in (*test.inputs[:first], *body.inputs)))
    step = Step.of(graph, second, len(node.outputs), None, reverse=False)
    mapped = map_step(step, site.target)
    if timing.KERNEL_MARGIN * mapped.step_seconds > timing.while_step_seconds(graph, site.target):
        raise Refusal("no-gain", "a kernel of its own would not be faster")
    require_usable()

    def plain(*operands: Any) -> Any:
        return ir.bind(node, *operands[step.num_consts - second :])

    def call(*operands: Any) -> list[Any]:
        avals, consts = [x.aval for x in node.outputs], ir.emit(step.prologue, *operands[:second])
        return launch(mapped.kernel, plain, avals, *consts, *operands[second:])

    editor.replace(node.outputs, editor.call(call, *node.inputs, like=node))
    return mapped.description, mapped.kernel.source
