"""Types, literals and elementwise operations in C. `prelude.cuh` has the functions they name."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxopt_fuse._ir import Node
from jaxopt_fuse._scan.refusal import Refusal


class Type(NamedTuple):
    """A dtype in a register and in memory. `kind` is NumPy's letter, or "k" for a random key."""

    name: str
    kind: str
    stored: str
    half: str = ""  # the suffix of the prelude's functions that round to it

    def loaded(self, raw: str) -> str:
        return f"from_{self.half}({raw})" if self.half else raw

    def to_store(self, value: str) -> str:
        return f"to_{self.half}({value})" if self.half else value

    def rounded(self, value: str) -> str:
        return f"round_{self.half}({value})" if self.half else value

    @property
    def words(self) -> int:
        """The registers that a value takes."""
        return 2 if self.name in ("double", "i64", "u64") else 1


_TYPES = {
    "bool": Type("bool", "b", "bool"),
    "float16": Type("float", "f", "u16", "f16"),
    "bfloat16": Type("float", "f", "u16", "bf16"),
    "float32": Type("float", "f", "float"),
    "float64": Type("double", "f", "double"),
    "key<fry>": Type("u64", "k", "u64"),
    **{f"int{n}": Type(f"i{n}", "i", f"i{n}") for n in (8, 16, 32, 64)},
    **{f"uint{n}": Type(f"u{n}", "u", f"u{n}") for n in (8, 16, 32, 64)},
}

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ANY = {
    **{op: f"{{0}} {symbol} {{1}}" for op, symbol in _COMPARISONS.items()},
    **{
        f"{op}_to": f"rank_of({{0}}) {_COMPARISONS[op]} rank_of({{1}})" for op in ("eq", "le", "lt")
    },
    "max": "maximum({0}, {1})",
    "min": "minimum({0}, {1})",
    "clamp": "minimum(maximum({1}, {0}), {2})",
    "sign": "sign_of({0})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
}
_LIBRARY = """
    acos acosh asin asinh atan atanh cbrt cos cosh cospi digamma erf erfc exp exp2 exp2m1 expm1
    lgamma log log1p log2 log2p1 logistic rsqrt sin sinh sinpi sqrt tan tanh tanpi
    """.split()  # noqa: SIM905
_HALF_TURNS = {
    **{f"{op}pi": f"over_pi({op}({{0}}))" for op in ("acos", "asin", "atan")},
    "atan2pi": "over_pi(atan2({0}, {1}))",
}
_BESSEL = {f"bessel_i{order}e": f"scaled_bessel<{order}>({{0}})" for order in (0, 1)}
_FLOAT = {
    **{op: f"{op}({{0}})" for op in (*_LIBRARY, "ceil", "floor")},
    **_HALF_TURNS,
    **_BESSEL,
    "add": "{0} + {1}",
    "add_any": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "fma": "fma({0}, {1}, {2})",
    "rem": "fmod({0}, {1})",
    "neg": "-{0}",
    "abs": "fabs({0})",
    "square": "{0} * {0}",
    "one_minus_square": "(1 - {0}) * (1 + {0})",
    "pow": "pow({0}, {1})",
    "atan2": "atan2({0}, {1})",
    "erf_inv": "erfinv({0})",
    "nextafter": "nextafter({0}, {1})",
    "is_finite": "isfinite({0})",
}
_INTEGER = {
    **{
        f"shift_{x}": f"shift_{x}({{0}}, {{1}})"
        for x in ("left", "right_logical", "right_arithmetic")
    },
    "add": "plus({0}, {1})",
    "add_any": "plus({0}, {1})",
    "sub": "minus({0}, {1})",
    "mul": "times({0}, {1})",
    "div": "quotient({0}, {1})",
    "rem": "remainder_of({0}, {1})",
    "neg": "negated({0})",
    "abs": "{0} < 0 ? negated({0}) : {0}",
    "square": "times({0}, {0})",
    "not": "~{0}",
}
_FORMULAS = {
    "b": {**_ANY, "not": "!{0}"},
    "f": {**_ANY, **_FLOAT},
    "i": {**_ANY, **_INTEGER},
    "u": {**_ANY, **_INTEGER},
    "k": {},
}
_SPECIAL = "bitcast_convert_type", "convert_element_type", "integer_pow", "round", "select_n"
ELEMENTWISE = frozenset({*_ANY, *_FLOAT, *_INTEGER, *_SPECIAL})

# Roughly the instructions that an operation takes, where that is more than one.
INSTRUCTIONS = {
    **dict.fromkeys(_LIBRARY, 20),
    **dict.fromkeys(("atan2", "erf_inv", "pow", "rem", "tanpi", *_HALF_TURNS), 40),
    **dict.fromkeys(("digamma", *_BESSEL), 100),
    **dict.fromkeys(("random_bits", "random_fold_in", "random_split"), 75),
    "div": 10,
    "exp": 8,
}


def has_type(dtype: Any) -> bool:
    return str(dtype) in _TYPES


@functools.cache
def type_of(dtype: Any) -> Type:
    if (found := _TYPES.get(str(dtype))) is None:
        raise Refusal("unknown-dtype", f"a kernel has no type for {dtype}")
    return found


def constant(number: Any, dtype: Any) -> str:
    """A literal of exactly the C type of `dtype`, which any operator can be applied to."""
    ctype = type_of(dtype)
    if ctype.kind == "b":
        return "true" if number else "false"
    if ctype.kind != "f":
        number = int(number)
        if ctype.name == "i32" and abs(number) < 2**31:
            return str(number) if number >= 0 else f"({number})"
        return f"{ctype.name}({number % 2**64}ull)"
    number = float(number)
    if not math.isfinite(number):
        return f"{ctype.name}(bits_as<float>({int(np.float32(number).view(np.uint32)):#x}u))"
    text = repr(number) if ctype.name == "double" else f"{np.float32(number)!s}f"
    return f"({text})" if text.startswith("-") else text


def extreme(dtype: Any, *, most: bool) -> str:
    """The greatest or the least value of `dtype`."""
    kind = type_of(dtype).kind
    if kind in "iu":
        return constant(jnp.iinfo(dtype).max if most else jnp.iinfo(dtype).min, dtype)
    return constant(most if kind == "b" else math.inf if most else -math.inf, dtype)


def formula(op: str, dtype: Any, *operands: str) -> str:
    """`op` on operands of `dtype`, before any rounding to half precision."""
    if (form := _FORMULAS[type_of(dtype).kind].get(op)) is None:
        raise Refusal("unknown-operation", f"a kernel has no {op} of {dtype}")
    return form.format(*operands)


def elementwise(node: Node, operands: Sequence[str]) -> str:
    """One element of the result of `node`, from those of its operands."""
    first, result = node.inputs[0].dtype, node.outputs[0].dtype
    if node.op == "select_n":
        which, *cases = operands
        if first == np.bool_:
            return f"{which} ? {cases[-1]} : {cases[0]}"
        return "".join(f"{which} <= {n} ? {x} : " for n, x in enumerate(cases[:-1])) + cases[-1]
    if node.op == "convert_element_type":
        return converted(operands[0], first, result)
    if node.op == "bitcast_convert_type":
        if first.itemsize != result.itemsize:
            raise Refusal("unknown-operation", "a kernel has no bitcast between two widths")
        source, target = type_of(first), type_of(result)
        return target.loaded(f"bits_as<{target.stored}>({source.to_store(operands[0])})")
    if node.op == "nextafter" and type_of(first).half:
        raise Refusal("unknown-operation", f"a kernel has no nextafter of {first}")
    if node.op == "integer_pow":
        return _power(operands[0], node.params["y"], result)
    if node.op == "round":
        return f"{'rint' if int(node.params['rounding_method']) else 'round'}({operands[0]})"
    if node.op == "pow" or node.params.get("out_dtype") is not None:
        pairs = zip(operands, node.inputs, strict=True)
        return formula(node.op, result, *(converted(x, value.dtype, result) for x, value in pairs))
    return formula(node.op, first, *operands)


def converted(value: str, source: Any, target: Any) -> str:
    old, new = type_of(source), type_of(target)
    if old.name == new.name:
        return value
    if old.kind == "f" and new.kind in "iu":
        return f"saturated<{new.name}>({value})"
    return f"{new.name}({value})"


def _power(base: str, exponent: int, dtype: Any) -> str:
    if abs(exponent) > 16:
        raise Refusal("unknown-operation", f"a kernel has no power as high as {exponent}")
    if exponent < 0:
        return f"1 / {_power(base, -exponent, dtype)}"
    if exponent < 2:
        return base if exponent else constant(1, dtype)
    half = _power(base, exponent // 2, dtype)
    square = f"({formula('mul', dtype, half, half)})"
    return f"({formula('mul', dtype, base, square)})" if exponent % 2 else square
