"""Source trees of rlstore to benchmark: folders as they are, revisions exported from git."""

import hashlib
import importlib.util
import io
import subprocess
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SUITE = ROOT / "asv_bench" / "benchmarks"
WORK = ROOT / ".asv"


class UsageError(Exception):
    """What was asked for can't be done. The commands print the message and exit with 2."""


@dataclass(frozen=True)
class Tree:
    label: str
    path: Path  # the folder that holds rlstore/


def git(repo: Path, *arguments: str) -> bytes:
    try:
        done = subprocess.run(["git", "-C", repo, *arguments], capture_output=True)
    except FileNotFoundError:
        raise UsageError("git is not installed") from None
    if done.returncode:
        raise UsageError(f"git: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def resolve(name: str, repo: Path = ROOT, exports: Path = WORK / "trees") -> Tree:
    """The tree in the folder `name`, or else the one at the git revision `name`."""
    if name and (Path(name) / "rlstore" / "__init__.py").is_file():
        return Tree(name, Path(name).resolve())
    try:
        found = git(repo, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
    except UsageError as error:
        raise UsageError(
            f"Unknown revision {name!r}: it is neither a commit of this repository ({error}) "
            "nor a folder that holds rlstore/. In a shallow clone, fetch it first."
        ) from None
    commit = found.decode().strip()
    label = commit[:8] if commit.startswith(name) else f"{name} ({commit[:8]})"
    return Tree(label, export(commit, repo, exports))


def export(commit: str, repo: Path, exports: Path) -> Path:
    """A folder with rlstore/ as of `commit`. It is kept, and with it the compiled loops."""
    target = exports.resolve() / commit
    if not target.exists():
        try:
            archive = git(repo, "archive", commit, "rlstore")
        except UsageError as error:
            raise UsageError(f"Commit {commit[:8]} has no rlstore/ ({error}).") from None
        exports.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=exports) as scratch:
            with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
                tar.extractall(Path(scratch, "tree"), filter="data")
            Path(scratch, "tree").rename(target)
    return target


def fingerprint(tree: Path) -> str:
    """A hash of the package's source, by which a folder is later matched with its commit."""
    blobs = {}
    for file in (tree / "rlstore").rglob("*.py"):
        source = file.read_bytes()
        blob = hashlib.sha1(b"blob %d\0%b" % (len(source), source))  # as git names a file
        blobs[file.relative_to(tree).as_posix()] = blob.hexdigest()
    return _digest(blobs)


def fingerprint_at(commit: str, repo: Path) -> str:
    """The `fingerprint` of `commit`, without exporting it."""
    listing = git(repo, "ls-tree", "-r", "-z", commit, "rlstore").decode().split("\0")
    files = (line.split(maxsplit=3) for line in listing if line.endswith(".py"))
    return _digest({path: blob for _, _, blob, path in files})


def _digest(blobs: dict[str, str]) -> str:
    return hashlib.sha256(repr(sorted(blobs.items())).encode()).hexdigest()


def require_imported_from(tree: Path) -> None:
    """Guard against an installed rlstore that shadows the one under test."""
    spec = importlib.util.find_spec("rlstore")
    origin = spec and spec.origin
    if not origin or not Path(origin).samefile(tree / "rlstore" / "__init__.py"):
        raise RuntimeError(f"rlstore would be imported from {origin}, not from {tree}")
