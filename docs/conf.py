"""Sphinx's settings for the manual, which `make docs` builds."""

import re
from typing import Any

from sphinx.application import Sphinx

import rlstore

project, release = "rlstore", rlstore.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_show_copyright, html_title = "furo", False, f"rlstore {release}"
myst_heading_anchors = 3
default_role = "literal"  # so that backticks mean code in docstrings, as they do in Markdown
add_module_names = False
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
toc_object_entries_show_parents = "hide"

_MODULE = re.compile(r"^(## (rlstore\S*)\n.*?)```text\n(.*?)```", re.M | re.S)
_NAME = re.compile(r"^(\w+)(.*(?:\n .*)*)", re.M)
_PAGES = re.compile(r"^\|.*\]\(docs/.*", re.M)


def _described(module: re.Match[str]) -> str:
    """A module's section of api.md, with the docstring of each name and member that it lists."""
    lines = []
    for name, rest in _NAME.findall(module[3]):
        if rest.startswith(" = "):
            lines.append(f"\n`{name}` is `{rest[3:]}`.")
            continue
        kind = "exception" if rest.startswith(":") else "class" if name[0].isupper() else "function"
        bare = "" if rest.startswith(("(", ":")) else "()"  # it isn't made by a call
        lines.append(f"\n.. auto{kind}:: {module[2]}.{name}{bare}")
        if kind == "exception":
            lines.append("   :show-inheritance:")
        for member, call in re.findall(r"^  \.(\w+)(\(?)", rest, re.M):
            lines.append(f"\n   .. auto{'method' if call else 'attribute'}:: {member}")
    return "\n".join([f"{module[1]}```{{eval-rst}}", *lines, "```"])


def _literal_bars(app: Sphinx, *arguments: Any) -> None:
    """A bar, as in π(a|s), would begin a substitution. The docstring's lines come last."""
    lines = arguments[-1]
    lines[:] = [re.sub(r"(`.*?`)|\|", lambda found: found[1] or r"\|", line) for line in lines]


def _for_the_site(app: Sphinx, page: str, source: list[str]) -> None:
    """The pages are plain Markdown, to be read in the repository too. Add what only a site has."""
    if page == "api":
        source[0] = _MODULE.sub(_described, source[0])
    elif page == "index":
        table = _PAGES.findall((app.srcdir.parent / "README.md").read_text(encoding="utf-8"))
        pages = re.findall(r"\]\(docs/(?!index)([\w-]+)\.md\)", "".join(table))
        source[0] += "\n".join(["\n```{toctree}\n:hidden:\n", *pages, "```\n"])


def setup(app: Sphinx) -> None:
    app.connect("source-read", _for_the_site)
    app.connect("autodoc-process-docstring", _literal_bars)
