"""The Python blocks of each page run, in order, and its links lead somewhere."""

import re
import runpy
import shutil
import subprocess
import sys

import pytest

from tests.ragged.support import geometric_or_skip
from tests.support import ROOT, python

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]

# What shows that a page's code needs an optional library, and that library.
OPTIONAL = {
    "compress=": "lz4",
    "gymnasium_robotics": "gymnasium_robotics",
    "_minari(": "minari",
    "mpe2": "mpe2",
    "stable_baselines3": "stable_baselines3",
}


def code(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def marked(page):
    """Starting Ray takes long."""
    return pytest.param(page, marks=[pytest.mark.slow] * (page.name == "ray.md"), id=page.name)


@pytest.mark.parametrize("page", [marked(page) for page in PAGES if code(page)])
def test_the_code_runs(page, tmp_path, monkeypatch):
    if "torch_geometric" in code(page):
        geometric_or_skip()
    for sign, library in OPTIONAL.items():
        if sign in code(page):
            pytest.importorskip(library)
    script = tmp_path / "page.py"
    script.write_text(code(page))
    if re.search(r"__main__|import ray\b|os\.environ", code(page)):  # it needs a process of its own
        python(script, cwd=tmp_path)
    else:
        monkeypatch.chdir(tmp_path)
        runpy.run_path(str(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.slow
def test_the_site_has_the_docstrings_and_a_broken_link_fails_it(tmp_path):
    pytest.importorskip("myst_parser")
    for name in ("docs", "examples"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("README.md", "Makefile"):
        shutil.copy(ROOT / name, tmp_path)
    with (tmp_path / "docs" / "ray.md").open("a") as page:
        page.write("\n[Gone](buffers.md#gone)\n")
    make = ["make", f"PYTHON={sys.executable}", "docs"]
    done = subprocess.run(make, cwd=tmp_path, capture_output=True, text=True)
    (problem,) = re.findall(r"(?:WARNING|ERROR).*", done.stderr)
    assert done.returncode and "'gone'" in problem
    assert "keeps items in a storage" in (tmp_path / "build" / "docs" / "api.html").read_text()
