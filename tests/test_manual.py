"""The notebooks and the examples in the docs run as they stand."""

import os
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.util import run_sync

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("workflows/notebooks/*.ipynb"))


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def by_name(path):
    return path.name


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=by_name)
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for number, example in enumerate(examples(page), 1):
        exec(compile(example, f"{page.name}, example {number}", "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=by_name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """One for all notebooks, since its start and its imports take as long as a notebook."""
    manager = NotebookClient(nbformat.v4.new_notebook()).create_kernel_manager()
    home = str(tmp_path_factory.mktemp("ipython"))
    environment = {**os.environ, "IPYTHONDIR": home, "TMPDIR": home, "CUDA_VISIBLE_DEVICES": ""}
    run_sync(manager.start_kernel)(env=environment, cwd=home)
    yield manager
    run_sync(manager.shutdown_kernel)(now=True)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=by_name)
def test_a_notebook_runs_and_shows_progress_and_pictures(path, kernel, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "store it without outputs"

    afresh = f"import os\nos.chdir({str(tmp_path)!r})\n%reset_selective -f ."
    notebook.cells.insert(0, nbformat.v4.new_code_cell(afresh))
    client = NotebookClient(notebook, kernel, timeout=280)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()

    shown = [out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", [])]
    assert any("image/png" in data for data in shown)
    bars = re.findall(r'<progress value="(\d+)" max="(\d+)"', str(shown))
    assert any(value == total for value, total in bars)
