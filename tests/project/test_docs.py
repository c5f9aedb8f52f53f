import inspect
import pydoc
import re

import numpy as np
import pytest

import xkern.jax
import xkern.torch
from benchmarks import report, results
from docs import reference
from tests.commands import ROOT
from tests.fronts import TORCH
from tests.oracles import normal
from xkern.formats import FORMATS

pytestmark = pytest.mark.cpu
SNIPPETS = {
    f"{page.stem}-{number}": code
    for page in report.pages()
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


def _run(_rank, _size, code):
    exec(code, names := {})
    return "xk" in names


@pytest.mark.parametrize("name", SNIPPETS)
def test_code_runs(name, request):
    code = SNIPPETS[name]
    assert _run(0, 1, code) if "xkern.jax" in code else all(request.getfixturevalue("torch_ranks").run(4, _run, code))


@pytest.mark.parametrize("api", [xkern.torch, xkern.jax], ids=["torch", "jax"])
def test_the_reference_has_every_name_and_argument(api):
    words = set(re.findall(r"\w+", reference.PAGE.read_text()))
    for name in api.__all__:
        if "packed" not in name:
            assert {name, *inspect.signature(getattr(api, name)).parameters} <= words, name


@pytest.mark.parametrize("api", [xkern.torch, xkern.jax], ids=["torch", "jax"])
def test_help_and_the_reference_explain_every_argument(api):
    page = reference.PAGE.read_text()
    assert page == reference.text(), "run make docs"
    for name in (x for x in api.__all__ if not re.search("_func$|^flash_attn|dot_product", x)):  # another library's
        exported = getattr(api, name)
        explained = re.findall(r"^ +(\w+): ", pydoc.render_doc(exported).replace("|", " "), re.M)
        assert f"### {name}\n" in page and {*inspect.signature(exported).parameters} <= {*explained}, name


def test_figures_are_the_stored_results():
    parts = report.generated(results.load(results.STORED))
    texts = [page.read_text() for page in report.pages()]
    assert [report.filled(text, parts) for text in texts] == texts
    assert all(part in "".join(texts) for part in parts.values())


def test_the_listed_errors_are_ones_that_xkern_raises():
    source = "".join(x.read_text() for top in ("xkern", "torch_api", "jax_api") for x in (ROOT / top).rglob("*.py"))
    messages = re.findall(r"^\| `([^`]+)` \|", (ROOT / "docs/trouble.md").read_text(), re.M)
    assert messages and [x for x in messages if x not in source] == []


def test_links_lead_somewhere():
    for page in report.pages():
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


@pytest.mark.parametrize("name", FORMATS)
def test_the_table_of_formats(rng, name):
    row = re.search(
        rf"^\| `{name}` \|(?:[^|]*\|){{4}} ([\d.]+) \| ([\d.]+)% \|", (ROOT / "docs/quantized.md").read_text(), re.M
    )
    x = normal(rng, (2048, 512))
    data, scales = TORCH("quantize", x, name)
    assert (data.nbytes + scales.nbytes) / x.size == float(row[1])
    error = np.linalg.norm(TORCH("dequantize", data, scales, name) - x) / np.linalg.norm(x)
    assert 100 * error == pytest.approx(float(row[2]), rel=0.02)
