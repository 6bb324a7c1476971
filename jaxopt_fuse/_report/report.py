"""What `explain` returns."""

import dataclasses
import math
import shutil
from typing import Any

from jaxopt_fuse._report.findings import Findings
from jaxopt_fuse._report.render import as_html, as_text
from jaxopt_fuse._report.tables import tables, title

_WIDEST_TEXT = 120


class Report(Findings):
    """What `jf.jit` does to one function. Print it, show it in a notebook, or call `to_dict`.

    Attributes:
        function: The function's name.
        device: The kind of device that it was compiled for.
        rewrites: Each decision of a pass: `.pass_name`, `.applied`, `.code`, `.message`,
            `.source` and, for a generated kernel, `.listing`.
        before: The costs under `jax.jit`: `.kernels`, `.kernels_per_loop_step`, `.buffers`,
            `.temp_bytes`, `.peak_bytes` and `.collectives`.
        after: The same under `jf.jit`.
        donation: For each `.argument`, its `.bytes`, `.offered_bytes`, `.reused_bytes` and
            `.reason`.
        stalls: Each place where the device may wait: `.kind`, `.message` and `.source`.
        advice: Sentences that say what to try next.
        measurement: With `measure=True`, `.before_seconds`, `.after_seconds` and `.differences`,
            which has `.output`, `.largest` and `.magnitude` for each result. Otherwise `None`.

    Example:
        >>> report = jf.explain(jnp.tanh, jnp.ones(4))
        >>> report.to_dict()["after"]["buffers"]
        1
    """

    def to_dict(self) -> dict[str, Any]:
        """The attributes as strict JSON data. An infinite difference is the string "inf"."""
        return dataclasses.asdict(self, dict_factory=_json_object)

    def __repr__(self) -> str:
        width = min(shutil.get_terminal_size((100, 24)).columns, _WIDEST_TEXT)
        return as_text(title(self), tables(self), width)

    def _repr_html_(self) -> str:
        return as_html(title(self), tables(self))


def _json_object(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {key: "inf" if value == math.inf else value for key, value in items}
