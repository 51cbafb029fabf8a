"""A small repository with a toy rlstore and a suite for it. Its clock is a counter."""

import os
import shutil
import subprocess

from asv_bench import dashboard

FINE = "nothing slower or broken, of 2 measured"
UNPAIRED = "no verdict: 2 measured, but not beside an earlier commit"

PACKAGE = {"sample": "return 200e-6", "add": "return 10e-6"}  # each returns the time that it takes
SUITE = {
    "__init__": "",
    "machine": """
from pathlib import Path

import torch

from asv_bench import timed

HERE = Path(__file__).parent
LOAD = float((HERE / "load").read_text())
now = [0.0]
timed.clock = lambda device: lambda: now[0]
torch.cuda.is_available = (HERE / "card").exists


def spend(seconds):
    now[0] += LOAD * seconds
""",
    "workload": '''"""A thousand made-up steps."""

import rlstore

from .machine import spend

BATCHES = 1


def sample(device):
    return lambda: spend(BATCHES * rlstore.sample(device))


def add():
    return lambda: spend(rlstore.add("cpu"))
''',
    "control": '''
from asv_bench.timed import DEVICES, Timed

from . import workload


class Sample(Timed):
    """`sample` of 256 steps."""

    params, param_names = (DEVICES,), ("device",)
    operation = staticmethod(workload.sample)


class Add(Timed):
    """`add` of one step."""

    operation = staticmethod(workload.add)
''',
}


class Project:
    """The same steps give the same commits, hashes included."""

    def __init__(self, folder, npm):
        self.repo, self.suite, self.output = (folder / name for name in ("repo", "toys", "output"))
        self.results, self.site = self.output / "results", self.output / "html"
        shutil.copytree(npm, self.output / "npm")
        (self.repo / "rlstore").mkdir(parents=True)
        self.suite.mkdir()
        for name, source in SUITE.items():
            (self.suite / f"{name}.py").write_text(source)
        self.set_load(1)
        self._functions, self._commits = dict(PACKAGE), 0
        self.git("init", "-q", "--initial-branch=main")
        self.first = self.commit("Start")

    def git(self, *arguments):
        who = {"NAME": "Test", "EMAIL": "test@example.com"}
        who["DATE"] = f"{1_700_000_000 + 3600 * self._commits} +0000"
        settings = {
            f"GIT_{role}_{k}": v for role in ("AUTHOR", "COMMITTER") for k, v in who.items()
        }
        environment = os.environ | settings | {"GIT_CONFIG_GLOBAL": os.devnull}
        command = ["git", "-C", self.repo, *arguments]
        return subprocess.check_output(command, env=environment, text=True).strip()

    def commit(self, subject, file="rlstore/__init__.py", **bodies):
        """Commit new bodies for the package's functions, or only a comment. Return the hash."""
        self._functions |= bodies
        self._commits += 1
        lines = [f"def {name}(device): {body}" for name, body in self._functions.items()]
        (self.repo / file).write_bytes("\n".join([f"# {self._commits}", *lines]).encode())
        self.git("add", file)
        self.git("commit", "-q", "-m", subject)
        return self.git("rev-parse", "HEAD")[:8]

    def edit(self, module, old, new):
        file = self.suite / f"{module}.py"
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))
        shutil.rmtree(self.suite / "__pycache__", ignore_errors=True)

    def set_load(self, factor):
        """Make the machine so many times slower, for every commit alike."""
        (self.suite / "load").write_text(str(factor))

    def build(self, *options, status=0):
        """Build the dashboard. Return the commits that got new results, in that order."""
        before = self._files()
        places = [f"--repo={self.repo}", f"--suite={self.suite}", f"--output={self.output}"]
        assert dashboard.main([*places, "--quick", "--machine=here", *options]) == status
        after = self._files()
        assert before.items() <= after.items(), "a result was changed or lost"
        new = sorted(after.keys() - before.keys(), key=lambda file: file.stat().st_mtime_ns)
        return [file.name[:8] for file in new]

    def _files(self):
        return {file: file.read_bytes() for file in self.results.glob("*/*-*.json")}
