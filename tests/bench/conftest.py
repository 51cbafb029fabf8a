"""Toy trees and a toy suite. Their clock is a counter, so no test depends on real time."""

import subprocess
import textwrap

import pytest

SUITE = """
import rlstore


class Calls:
    params, param_names = (["cpu", "cuda"],), ["device"]
    now = 0.0

    def timer(self):
        return self.now

    def setup(self, device):
        if device == "cuda":
            raise NotImplementedError

    def time_first(self, device):
        self.now += rlstore.first()

    def time_second(self, device):
        self.now += rlstore.second()


def track_size():
    return rlstore.SIZE


track_size.unit = "bytes"
"""
PACKAGE = """
SIZE = 2**20
def first(): return 1e-3
def second(): return 2e-3
"""


@pytest.fixture
def suite(tmp_path):
    folder = tmp_path / "toy_suite"
    folder.mkdir()
    (folder / "__init__.py").touch()
    (folder / "toy.py").write_text(SUITE)
    return folder


@pytest.fixture
def make_tree(tmp_path):
    def make(name, changes=""):
        package = tmp_path / name / "rlstore"
        package.mkdir(parents=True, exist_ok=True)
        (package / "__init__.py").write_text(PACKAGE + textwrap.dedent(changes))
        return package.parent

    return make


@pytest.fixture
def repo(make_tree):
    """Three commits, in which `first` takes 1, 2 and 3 ms."""
    folder = make_tree("repo")
    git = ["git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    git += ["-c", "commit.gpgsign=false", "-c", f"core.hooksPath={folder / 'no-hooks'}"]
    subprocess.run([*git, "init", "-q"], check=True)
    for milliseconds in (1, 2, 3):
        make_tree("repo", f"def first(): return {milliseconds}e-3")
        subprocess.run([*git, "add", "rlstore"], check=True)
        subprocess.run([*git, "commit", "-q", "-m", f"Take {milliseconds} ms"], check=True)
    return folder
