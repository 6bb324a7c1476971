"""The package's shape: who may import whom, and which names are public."""

import ast
import pathlib
import sys

import pytest

import jaxopt_fuse as jf

ROOT = pathlib.Path(jf.__file__).parent
FLOORS = {
    "_report": 7,
    "_step": 6,
    "_optim": 6,
    "_sequence": 6,
    "_passes": 5,
    "_kernels": 4,
    "_scan": 3,
    "_packing": 2,
    "_ir": 1,
    "_host": 1,
    "_target": 1,
}
PASSES = {path.parent.name for path in ROOT.glob("_passes/*/__init__.py")}
REQUIRED = {"jax", "jaxopt_fuse", "numpy", "optax", *sys.stdlib_module_names}
PUBLIC = """
    MetricLog Packed Report explain find_syncs fuse jit keep_if_skipped loss_scale_status
    loss_scaled master_weights momentum pack rewrite scaled_value_and_grad scan sequence_attention
    sequence_cross_entropy sequence_last sequence_log_softmax sequence_mask sequence_max
    sequence_mean sequence_reverse sequence_softmax sequence_sum snapshot unpack
"""


def imported(nodes):
    """The dotted name of everything that these statements import, as a list of its parts."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would slip past these tests"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.fixture(scope="module")
def modules():
    """The syntax tree of each file of each subpackage, by the parts of its path."""
    paths = set(ROOT.glob("**/*.py")) - {ROOT / "__init__.py"}
    return {
        path.relative_to(ROOT).with_suffix("").parts: ast.parse(path.read_text()) for path in paths
    }


@pytest.fixture(scope="module")
def own_imports(modules):
    return [
        (path, name[1:])
        for path, tree in modules.items()
        for name in imported(ast.walk(tree))
        if name[0] == "jaxopt_fuse"
    ]


def test_every_subpackage_has_a_floor(modules):
    assert {path[0] for path in modules} == set(FLOORS)


def test_imports_run_downwards(own_imports):
    assert own_imports
    for path, name in own_imports:
        assert name and name[0] in FLOORS, f"{path} imports from the top of the package"
        assert name[0] == path[0] or FLOORS[name[0]] < FLOORS[path[0]], f"{path} imports {name}"


def test_passes_import_neither_each_other_nor_the_pipeline(own_imports):
    inside = [(path, name) for path, name in own_imports if path[0] == name[0] == "_passes"]
    assert {path[1] for path, _ in inside} >= PASSES >= {"buckets", "loops", "masks"}
    for path, name in inside:
        if path[1] in PASSES:
            assert name[1] not in {*PASSES, "pipeline"} - {path[1]}, f"{path} imports {name}"


def test_a_scan_flows_one_way_through_the_loops_pass(own_imports):
    order = ["analyse", "thin", "backends", "choose", "__init__"]
    inside = [(a, b) for a, b in own_imports if list(a[:2]) == b[:2] == ["_passes", "loops"]]
    assert {path[2] for path, _ in inside} == set(order)
    for path, name in inside:
        assert order.index(name[2]) <= order.index(path[2]), f"{path} imports {name}"


def test_only_the_target_tells_one_device_from_another(modules):
    for path, tree in modules.items():
        words = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
        if path[0] in ("_passes", "_scan"):
            assert words.isdisjoint({"cpu", "gpu", "cuda", "tpu"}), path


def test_nothing_reaches_into_private_jax(modules):
    for path, tree in modules.items():
        attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        names = {part for name in imported(ast.walk(tree)) for part in name}
        assert "_src" not in attributes | names, path


def test_optional_libraries_are_not_imported_with_the_package(modules):
    for path, tree in modules.items():
        assert {name[0] for name in imported(tree.body)} <= REQUIRED, path


def test_all_is_the_public_api():
    assert sorted(jf.__all__) == sorted(PUBLIC.split())
    assert {name for name in vars(jf) if not name.startswith("_")} == set(jf.__all__)


@pytest.mark.parametrize("name", jf.__all__)
def test_public_names_are_documented(name):
    assert getattr(jf, name).__doc__
