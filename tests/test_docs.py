"""The manual is true: its code runs, its links lead somewhere, and its reference is complete."""

import doctest
import inspect
import json
import pathlib
import re
import sys
import types
import urllib.parse

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_fuse as jf

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("examples/notebooks/*.ipynb"))
OPTIONAL = {"equinox", "flax", "haiku", "matplotlib", "orbax", "sklearn", "tensorboardX", "tqdm"}

FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\(([^)\s]+)[^)]*\)|^\[[^\]]+\]: +(\S+)|(?:src|srcset|href)=\"(.*?)\"", re.M)


def name_of(path):
    return path.relative_to(ROOT).as_posix()


def read(path):
    return path.read_text(encoding="utf-8")


def python_blocks(page):
    """Each block, padded with empty lines so that a traceback gives its line in the page."""
    text = read(page)
    return [
        "\n" * text.count("\n", 0, match.start(3)) + re.sub(f"(?m)^{match[1]}", "", match[3])
        for match in FENCE.finditer(text)
        if match[2] == "python"
    ]


def cells(notebook, kind):
    return [cell for cell in json.loads(read(notebook))["cells"] if cell["cell_type"] == kind]


def prose(path):
    """The Markdown of a page or notebook, without its blocks of code."""
    if path.suffix != ".ipynb":
        return FENCE.sub("", read(path))
    return FENCE.sub("", "\n".join("".join(cell["source"]) for cell in cells(path, "markdown")))


def anchors(page):
    """The ids that GitHub gives to the headings. A repeated one is numbered."""
    headings = re.findall(r"^#+ +(.*)", prose(page), re.MULTILINE)
    slugs = [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{x}-{n}" if (n := slugs[:i].count(x)) else x for i, x in enumerate(slugs)}


def broken_links(page):
    for groups in LINK.findall(re.sub(r"`[^`\n]*`", "", prose(page))):
        link = urllib.parse.urlsplit("".join(groups))
        if link.scheme:
            continue
        target = page.parent / urllib.parse.unquote(link.path) if link.path else page
        has_headings = link.fragment and target.suffix == ".md"
        if not target.exists() or (has_headings and link.fragment not in anchors(target)):
            yield link.geturl()


@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=name_of)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    module = types.ModuleType("page")  # dataclasses and pickle look a class's module up
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    try:
        for block in python_blocks(page):
            exec(compile(block, str(page), "exec"), vars(module))
    except ModuleNotFoundError as error:
        if error.name.partition(".")[0] not in OPTIONAL:
            raise
        pytest.skip(f"the rest of the page needs {error.name}")


@pytest.mark.parametrize("name", jf.__all__)
def test_the_examples_of_a_docstring_run(name):
    names = {"jax": jax, "jnp": jnp, "np": np, "optax": optax, "jf": jf}
    runner, failures = doctest.DocTestRunner(False, False, doctest.NORMALIZE_WHITESPACE), []
    for test in doctest.DocTestFinder().find(getattr(jf, name), name, globs=names):
        runner.run(test, out=failures.append)
    assert not failures, "".join(failures)
    assert runner.tries, f"jf.{name} has no example"


@pytest.mark.parametrize("page", PAGES + NOTEBOOKS, ids=name_of)
def test_links_lead_somewhere(page):
    assert list(broken_links(page)) == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `jf.jit` way\n## Twice\n## Twice\n```sh\n# Comment\n```\n"
        "[a](#the-jfjit-way) [b](page.md#twice-1) [c](https://example.org) `f[0](x)`\n"
        '[`d`](gone.md) [e](page.md#comment) <img src="gone.png">\n'
    )
    assert list(broken_links(page)) == ["gone.md", "page.md#comment", "gone.png"]


def test_the_readme_links_to_every_page():
    readme = prose(PAGES[0])
    assert [name_of(page) for page in PAGES[1:] if f"({name_of(page)}" not in readme] == []


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=name_of)
def test_a_notebook_is_saved_from_one_clean_run(notebook):
    code = cells(notebook, "code")
    outputs = [output for cell in code for output in cell["outputs"]]
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert not [x for x in outputs if x["output_type"] == "error" or x.get("name") == "stderr"]
    assert not re.findall(r"[ \"'>(]/(?:tmp|home|root|opt|Users)/\S*", read(notebook))


def documented_calls():
    """The name and the parameters, if any, with which each row of the reference begins."""
    return re.findall(r"^\| `(\w+)(\(.*?\))?` \|", read(ROOT / "docs/api.md"), re.MULTILINE)


def parameters(function):
    return [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]


def test_the_reference_lists_every_public_name_once():
    assert sorted(name for name, _ in documented_calls()) == sorted(jf.__all__)


@pytest.mark.parametrize("name", jf.__all__)
def test_the_reference_has_the_real_signature(name):
    written = dict(documented_calls())[name]
    if name in ("Packed", "Report"):  # `pack` and `explain` make these
        assert not written
        return
    scope = {}
    exec(f"def documented{written}: ...", scope)
    assert parameters(scope["documented"]) == parameters(getattr(jf, name))
