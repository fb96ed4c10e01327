"""The manual's code runs, and its reference matches the package."""

import inspect
import re

import nbclient
import nbformat
import pytest
from helpers import ROOT

import jaxrebatch as jr

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXPORTS = {name: getattr(jr, name) for name in jr.__all__}
EXPORTS |= {
    f"testing.{name}": getattr(jr.testing, name) for name in ("assert_next", "assert_resumable")
}
# For JAX, for Orbax, or for the layers of this package.
INTERNAL = {"tree_flatten", "tree_unflatten", "save", "load", "plan", "bookmark", "given", "merged"}


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    for code in code_of(page):
        exec(compile(code, str(page), "exec"), names)
    assert "jr" in names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^)#:]+)[#)]", page.read_text()):
        assert (page.parent / target).exists()


def public_functions():
    for name, value in EXPORTS.items():
        if inspect.isfunction(value):
            yield name, value, value
        elif inspect.isclass(value):
            for method in vars(value).keys() - INTERNAL:
                if (
                    method[0] != "_"
                    and inspect.isroutine(function := getattr(value, method))
                    and callable(function)
                ):
                    yield method, function, value


def call_of(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    return (
        f"{name}{inspect.Signature([p.replace(annotation=p.empty) for p in parameters])}".replace(
            "'", '"'
        )
    )


def test_the_reference_has_every_name_and_signature():
    reference = (ROOT / "docs/api.md").read_text()
    assert [name for name in EXPORTS if not re.search(rf"`(jr\.)?{name}\b", reference)] == []
    calls = [call_of(name, function) for name, function, _ in public_functions()]
    assert [call for call in calls if f"{call}`" not in reference] == []


def test_every_public_name_has_an_example():
    assert [name for name, value in EXPORTS.items() if ">>>" not in inspect.getdoc(value)] == []
    for name, function, owner in public_functions():
        assert ">>>" in inspect.getdoc(function) or f".{name}(" in inspect.getdoc(owner), name


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=200)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
