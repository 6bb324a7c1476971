"""Every loop in a program gets a verdict, with its line, under a code that the docs explain."""

import ast
import pathlib
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxopt_fuse as jf
from tests.passes.loops.checks import normal, rewrite


def decay(x):
    return lax.scan(lambda h, _: (0.9 * jnp.sin(h), None), x, length=64)[0]


def until_small(x):
    return lax.while_loop(lambda x: x.sum() > 1, lambda x: x / 2, x)


def printing(x):
    return lax.scan(lambda h, _: (h + 1, jax.debug.print("{}", h)), x, length=64)[0]


def with_vjp(x):
    wrapped = jax.custom_vjp(decay)
    wrapped.defvjp(lambda x: (decay(x), None), lambda _, g: (g,))
    return wrapped(x)


def with_jvp(x):
    wrapped = jax.custom_jvp(decay)
    wrapped.defjvp(lambda primals, tangents: (decay(*primals), *tangents))
    return wrapped(x)


def beside_an_effect(x):
    return lax.cond(x[0] > 0, lambda: (jax.debug.print("yes"), decay(x))[1], lambda: x)


def placed(x):
    return jax.jit(decay, out_shardings=jax.sharding.SingleDeviceSharding(jax.devices()[0]))(x)


# name: (function, the function that holds the loop, the code on a GPU)
CASES = {
    "scan": (decay, decay, "unrolled"),
    "while": (until_small, until_small, "unknown-length"),
    "batched while": (jax.vmap(until_small), until_small, "unknown-length"),
    "effects": (printing, printing, "has-effects"),
    "checkpoint": (jax.checkpoint(decay), decay, "checkpointed"),
    "while under a checkpoint": (jax.checkpoint(until_small), until_small, "checkpointed"),
    "custom_vjp": (with_vjp, decay, "custom-gradient"),
    "custom_jvp": (with_jvp, decay, "custom-gradient"),
    "beside an effect": (beside_an_effect, decay, "has-effects"),
    "jit with shardings": (placed, decay, "out-of-reach"),
    "in a branch": (lambda x: lax.cond(x[0] > 0, decay, jnp.sin, x), decay, "unrolled"),
}


@pytest.mark.parametrize("target", ["cpu", "gpu"])
@pytest.mark.parametrize(("fun", "holder", "code"), CASES.values(), ids=CASES)
def test_a_loop_gets_one_verdict_with_its_line(fun, holder, code, target):
    (verdict,) = rewrite(fun, normal(4), target=target).decisions
    assert verdict.source == f"{__file__}:{holder.__code__.co_firstlineno + 1}"
    assert verdict.code == ("no-launches" if (code, target) == ("unrolled", "cpu") else code)
    assert verdict.applied == (verdict.code == "unrolled")


def test_both_passes_of_a_checkpointed_scan_get_one():
    fun = jax.value_and_grad(lambda x: jax.checkpoint(decay)(x).sum())
    assert rewrite(fun, normal(4)).codes.count("unrolled") == 3


def test_the_codes_are_in_the_report():
    report = jf.explain(jf.jit(decay, target="sm_90"), normal(4))
    assert [x["code"] for x in report.to_dict()["rewrites"]] == ["one-kernel"]


def test_the_docs_list_the_codes_of_the_source():
    root = pathlib.Path(jf.__file__).parent
    sources = (
        path
        for folder in ("_passes", "_scan", "_kernels")
        for path in root.glob(f"{folder}/**/*.py")
    )
    calls = [x for path in sources for x in ast.walk(ast.parse(path.read_text()))]
    words = {x.value for x in calls if isinstance(x, ast.Constant) and isinstance(x.value, str)}
    given = {
        argument.value
        for call in calls
        if isinstance(call, ast.Call)
        and re.search(r"(applied|declined|Refusal)$", ast.unparse(call.func))
        for argument in call.args[:2]
        if isinstance(argument, ast.Constant) and re.fullmatch(r"[a-z-]+", str(argument.value))
    }
    section = (root.parent / "docs/explain.md").read_text().split("## Codes")[1].split("\n## ")[0]
    rows = (line.split("|")[2] for line in section.splitlines() if line.startswith("| "))
    listed = {code for row in rows for code in re.findall(r"`([a-z-]+)`", row)}
    assert len(given) > 30 and given <= listed <= words
