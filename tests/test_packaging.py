"""What a user gets from `import jaxopt_fuse`, at run time and from a type checker."""

import json
import os
import pathlib
import re
import subprocess
import sys

import pytest

import jaxopt_fuse as jf

PACKAGE = pathlib.Path(jf.__file__).parent
OPTIONAL = {"equinox", "flax", "haiku", "IPython", "matplotlib", "orbax", "rich", "torch", "tqdm"}

IMPORT = """
import json, os, sys, threading, warnings

import jax, optax

def settings():
    config = {name: repr(value) for name, value in jax.config.values.items()}
    return {**config, **os.environ, "threads": threading.active_count()}

def has_backend():
    try:  # JAX refuses this once it has a backend
        jax.config.update("jax_num_cpu_devices", max(jax.config.jax_num_cpu_devices, 1) + 1)
    except RuntimeError:
        return True
    return False

before, loaded = settings(), set(sys.modules)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    from jaxopt_fuse import *
    jit(lambda x: x)
after = settings()
facts = {
    "changed": [name for name in before if before[name] != after.get(name)],
    "added": [name for name in after.keys() - before.keys() if name in os.environ],
    "modules": sorted({name.partition(".")[0] for name in set(sys.modules) - loaded}),
    "warnings": [str(warning.message) for warning in caught],
    "backend": has_backend(),
}
jax.devices()
print(json.dumps({**facts, "backend_once_used": has_backend()}))
"""

# Each comment gives a part of the one message that mypy has for its line.
USER_CODE = """
import jaxopt_fuse as jf

@jf.jit
def bare(x: int, *, name: str = "") -> float: return 0.0

@jf.jit(static_argnames="name", memory_budget="sqrt")
def with_arguments(x: int, *, name: str = "") -> float: return 0.0

def plain(x: int, *, name: str = "") -> float: return 0.0

class Model:
    @jf.jit
    def method(self, x: int, *, name: str = "") -> float: return 0.0

bare(1, name="a").hex()
bare("1")  # Argument 1
bare(1, nome="a")  # Unexpected keyword argument "nome"
bare(1).upper()  # float" has no attribute "upper"
bare.lower(1).compile()

with_arguments(1, name="a").hex()
with_arguments(1, name=2)  # Argument "name"
with_arguments(1).upper()  # float" has no attribute "upper"

Model().method(1, name="a").hex()
Model.method(Model(), 1).hex()
Model().method("1")  # Argument 1
Model().method(1).upper()  # float" has no attribute "upper"

jf.rewrite(plain)("1")  # Argument 1
jf.jit(plain, debug="yes")  # No overload variant
jf.jitt  # has no attribute "jitt"
"""

# JAX's own types play no part here, and are slow to read.
MYPY_SETTINGS = """
[mypy]
[mypy-jax.*,numpy.*,optax.*,flax.*]
follow_imports = skip
follow_imports_for_stubs = True
"""


def run_python(*args, cwd, **environment):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", **environment}
    command = [sys.executable, *args]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def after_import():
    result = run_python("-c", IMPORT, cwd=PACKAGE.parent)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_importing_and_decorating_initialise_no_backend(after_import):
    assert not after_import["backend"]
    assert after_import["backend_once_used"]


def test_importing_changes_no_setting_and_is_silent(after_import):
    assert after_import["changed"] == after_import["added"] == after_import["warnings"] == []


def test_importing_loads_no_optional_library(after_import):
    assert "jaxopt_fuse" in after_import["modules"]
    assert not OPTIONAL & set(after_import["modules"])


def test_a_type_checker_sees_the_signature_of_a_decorated_function(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "user.py").write_text(USER_CODE)
    (tmp_path / "mypy.ini").write_text(MYPY_SETTINGS)
    # Found through PYTHONPATH, the package counts as installed: mypy needs its `py.typed`.
    result = run_python("-m", "mypy", "user.py", cwd=tmp_path, PYTHONPATH=str(PACKAGE.parent))

    errors = re.findall(r"^user\.py:(\d+): error: (.*)", result.stdout, re.MULTILINE)
    lines = enumerate(USER_CODE.splitlines(), start=1)
    expected = {number: line.partition("  # ")[2] for number, line in lines if "  # " in line}
    assert [int(number) for number, _ in errors] == list(expected), result.stdout + result.stderr
    for number, message in errors:
        assert expected[int(number)] in message
