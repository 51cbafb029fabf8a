"""What git knows of the commits. Only those that change rlstore/ are ever measured."""

import re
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
    reverts: tuple[str, ...] = ()  # the hashes that its message says it reverts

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
    """The end of the history to show: HEAD, unless the commit `newest` is on another branch."""
    return "HEAD" if newest in ancestry(repo, "HEAD") else newest


def ancestry(repo: Path, revision: str) -> list[str]:
    """The commits of the branch that ends at `revision`, oldest first. A merge counts as one."""
    return _list(repo, "--first-parent", "--reverse", revision)


def describe(repo: Path, hashes: set[str]) -> dict[str, Commit]:
    found = {each: Commit(each) for each in hashes}
    if hashes:
        options = ["--no-walk", "--ignore-missing", "--format=%ct%n%s%n%b%x00"]
        for entry in _text(repo, "rev-list", *options, *hashes).split("\0\n")[:-1]:
            header, time, subject, body = entry.split("\n", 3)
            name = header.removeprefix("commit ")
            reverts = tuple(re.findall(r"This reverts commit ([0-9a-f]{40})", body))
            found[name] = Commit(name, subject, int(time), reverts)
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
