"""Names the fix when a function branches on a Python number that was traced.

`eqx.filter_jit` makes such a number static, and JAX's own error does not say how to.
"""

import contextlib
import re
from collections.abc import Iterator

import jax
from jax.tree_util import keystr

from jaxopt_fuse._step.call.signature import Arguments, Signature

_NEEDS_A_VALUE = jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError
_BLAMED = re.compile(r"depends on the values? of the arguments? (.*)\.$", re.MULTILINE)


@contextlib.contextmanager
def advising_statics(call: Arguments, signature: Signature) -> Iterator[None]:
    """Add to an error of the block, if JAX blames it on a Python number in `call`."""
    try:
        yield
    except _NEEDS_A_VALUE as error:
        blamed = _BLAMED.search(str(error))
        fixes = list(_fixes(re.split(r",? and |, ", blamed[1]), call, signature)) if blamed else []
        if fixes:
            error.args = ("\n".join([str(error), *fixes]),)
        raise


def _fixes(blamed: list[str], call: Arguments, signature: Signature) -> Iterator[str]:
    for key, tree in call.items():
        name = signature.name(key)
        for path, leaf in jax.tree.leaves_with_path(tree):
            where = name + keystr(path)
            if type(leaf) not in (bool, int, float):
                continue
            if signature.as_in_jax(key) + keystr(path) not in blamed:
                continue
            option = f"static_argnames={name!r}" if name.isidentifier() else f"static_argnums={key}"
            if path:
                option = "static_argnames, with it as an argument of its own,"
            yield (
                f"{where} is a Python {type(leaf).__name__}, which is traced as under jax.jit. "
                f"Pass {option} to jf.jit to compile for each of its values, or branch with "
                "jnp.where or jax.lax.cond."
            )
