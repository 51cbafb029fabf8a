"""Writes the site: the front page, the list of benchmarks, each commit's page and the graphs."""

import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

import jinja2
from markupsafe import Markup

from asv_bench import catalog, offline, units
from asv_bench.dashboard import graphs, history
from asv_bench.dashboard.board import DEVICES, Board, Finding, Point, best
from asv_bench.dashboard.history import Commit

HERE = Path(__file__).parent
RECENT = 30  # commits in the front page's charts
MOST_SUSPECTS = 8
MOST_DIFF_LINES = 2_000

Item = TypeVar("Item")


def publish(board: Board, target: Path, npm: Path) -> None:
    """Replace the site at `target`, once the new one is whole."""
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        site = Path(scratch, "site")
        shutil.copytree(HERE / "static", site)
        offline.install(site, npm)
        _write(site, board)
        if target.exists():
            target.rename(Path(scratch, "old"))
        site.rename(target)


def _write(site: Path, board: Board) -> None:
    shown = graphs.benchmarks(board)
    templates = _templates(board, shown)

    def render(template: str, path: str, **values: object) -> None:
        file = site / path
        file.parent.mkdir(parents=True, exist_ok=True)
        root = "../" * path.count("/")
        file.write_text(templates.get_template(template).render(root=root, **values), "utf-8")

    devices = {
        device: {
            "standing": _by_commit(board, device, stands=True),
            "mended": _by_commit(board, device, stands=False),
            "suspects": _suspects(board, device),
            "changes": _chart_of_changes(board, device),
            "peers": board.peers(device),
        }
        for device in DEVICES
    }
    render("front.html", "index.html", devices=devices)
    render("list.html", "list.html")
    for commit in board.commits.values():
        text = history.show(board.repo, commit).split("\n")
        values = {"commit": commit, "text": text[:MOST_DIFF_LINES], "total_lines": len(text)}
        render("commit.html", f"commits/{commit.short}/index.html", **values)
    for benchmark in shown:
        render("about.html", f"about-{benchmark.title}.html", benchmark=benchmark)
    navigation = templates.get_template("navigation.html").render(root="")
    graphs.write(site, board, shown, navigation)


def _templates(board: Board, shown: list[graphs.Benchmark]) -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(HERE / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    drawn = {benchmark.entry["name"] for benchmark in shown}

    def graph_link(case: catalog.Case) -> str | None:
        return graphs.link(case, board.entries[case.benchmark]) if case.benchmark in drawn else None

    templates.globals |= {"board": board, "DEVICES": DEVICES, "vendor": offline.copy_of}
    templates.filters |= {
        "amount": units.amount,
        "as_dict": asdict,
        "best": best,
        "date": lambda time: f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M} UTC",
        "graph_link": graph_link,
        "last_line": lambda text: text.strip().rpartition("\n")[2],
        "ticks_as_code": _ticks_as_code,
        "worst_first": _worst_first,
    }
    return templates


def _ticks_as_code(docstring: str) -> Markup:
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(Markup.escape(docstring))))


def _worst_first(items: Iterable[Item], point: Callable[[Item], Point] = lambda p: p) -> list[Item]:
    order = ["crashed", "worsened", "improved", "unsure", "same", "unpaired", "absent"]

    def rank(item: Item) -> tuple[int, float, str]:
        its = point(item)
        return order.index(its.status), -abs(its.reading.change or 0), its.case.name

    return sorted(items, key=rank)


def _by_commit(board: Board, device: str, stands: bool) -> list[tuple[Commit, list[Finding]]]:
    """The findings on `device` that do or don't stand, with the newest commit first."""
    found = defaultdict(list)
    for finding in _worst_first(board.findings, lambda finding: finding.first):
        if finding.first.case.device == device and finding.stands == stands:
            found[finding.first.commit].append(finding)
    return [(commit, found[commit]) for commit in reversed(board.line) if commit in found]


def _suspects(board: Board, device: str) -> list[Point]:
    """The largest slowdowns of the recent commits that noise kept from being confirmed."""
    found = (p for commit in board.line[-RECENT:] for p in board.verdict(commit, device).suspects)
    return _worst_first(p for p in found if p.case not in board.retired)[:MOST_SUSPECTS]


def _chart_of_changes(board: Board, device: str) -> dict[str, list[object]]:
    """For `static/front.js`: each case's paired change or crash at each of the recent commits."""
    verdicts = ((commit, board.verdict(commit, device)) for commit in board.line)
    recent = [(commit, each) for commit, each in verdicts if each.level != "unknown"][-RECENT:]
    return {
        "commits": [{"short": commit.short, "subject": commit.subject} for commit, _ in recent],
        "dots": [
            {"x": x, "status": p.status, "change": p.reading.change, "name": p.case.name}
            for x, (_, verdict) in enumerate(recent)
            for p in verdict.points
            if p.reading.change is not None or p.status == "crashed"
        ],
    }
