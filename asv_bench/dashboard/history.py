"""What git knows of the commits. Only those that change rlstore/ are ever measured."""

from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from asv_bench import trees
from asv_bench.runs import Run
from asv_bench.trees import UsageError


@dataclass(frozen=True)
class Commit:
    hash: str
    subject: str = "(not in this repository)"
    time: int = 0

    @property
    def short(self) -> str:
        return self.hash[:8]


def changes(repo: Path, span: str) -> list[str]:
    """The commits of `span` that change the package, newest first. A merge counts as one."""
    return _list(repo, "--first-parent", "--end-of-options", span, "--", "rlstore")


def commits(repo: Path, span: str, last: int) -> list[str]:
    """The newest `last` commits of `span` that change the package, oldest first."""
    try:
        found = changes(repo, span)[:last]
    except UsageError as error:
        raise UsageError(f"Unknown revision or range {span!r} ({error}).") from None
    if not found:
        raise UsageError(f"No commit in {span!r} changes rlstore/.")
    return found[::-1]


def tip(repo: Path, newest: str) -> str:
    """The end of the history to show: HEAD, unless the commit `newest` isn't part of it."""
    return newest if _list(repo, newest, "^HEAD") else "HEAD"


def ancestry(repo: Path, revision: str) -> list[str]:
    """All commits that lead to `revision`, parents before their children."""
    return _list(repo, "--topo-order", "--reverse", revision)


def describe(repo: Path, hashes: set[str]) -> dict[str, Commit]:
    found = {each: Commit(each) for each in hashes}
    if hashes:
        options = ["--no-walk", "--ignore-missing", "--no-commit-header", "--format=%H %ct %s"]
        for line in _text(repo, "rev-list", *options, *hashes).split("\n")[:-1]:
            name, time, subject = line.split(" ", 2)
            found[name] = Commit(name, subject, int(time))
    return found


def show(repo: Path, commit: Commit) -> str:
    """The commit's message, and its change to the package."""
    if not commit.time:
        return ""
    options = ["--no-color", "--no-ext-diff", "--first-parent", "--stat", "--patch"]
    message = _text(repo, "show", "--no-patch", "--format=%b", commit.hash)
    change = _text(repo, "show", *options, "--format=", commit.hash, "--", "rlstore")
    return f"{message}{change}".strip()


def locate(run: Run, repo: Path, revision: str) -> Run:
    """`run`, with the commits in place of the fingerprints that another command gave it."""
    fingerprint = cache(partial(trees.fingerprint_at, repo=repo))
    candidates = changes(repo, revision) + _list(repo, "--all", "--", "rlstore")
    heads = [commit for commit in candidates if fingerprint(commit) == run.commit]
    if not heads:
        raise UsageError(
            "the rlstore/ that it measured is that of no commit in this repository. "
            "Commit or fetch that source, then add it again"
        )
    # After a revert two commits have the same source. Take the one that is nearest to its base.
    bases = {reading.base for reading in run.readings} - {run.commit}
    pairs = [
        (distance, head, base)
        for head in heads
        for distance, base in enumerate(changes(repo, head))
        if fingerprint(base) in bases
    ]
    if pairs:
        _, head, base = min(pairs, key=lambda pair: pair[0])
        return replace(run, commit=head, readings=[replace(r, base=base) for r in run.readings])
    return replace(run, commit=heads[0], readings=[r.alone() for r in run.readings])


def _list(repo: Path, *arguments: str) -> list[str]:
    return _text(repo, "rev-list", *arguments).split()


def _text(repo: Path, *arguments: str) -> str:
    return trees.git(repo, *arguments).decode(errors="replace")
