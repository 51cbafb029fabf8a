"""docs/api.md lists exactly the public names, with their signatures.

A released line may gain arguments that have defaults, and must not change in any other way.
`python -m tests.test_api` prints the lines as they should be.
"""

import importlib
import inspect
import re

import pytest

import rlstore
from rlstore.samplers.base import BaseSampler
from rlstore.samplers.priorities import Prioritized
from rlstore.storage.base import Storage
from tests.support import ROOT

MODULES = ["", ".ragged", ".returns", ".losses", ".tokens", ".distributed", ".datasets", ".errors"]
MODULES += [".torchrl", ".sb3"]
# Of these, users call only the members listed. The others are for the buffer.
PARTS = {
    Storage: ["max_size", "device"],
    rlstore.LazyMemmapStorage: ["scratch_dir"],
    Prioritized: ["alpha", "beta", "eps"],
    rlstore.SliceSampler: ["slice_len"],
    BaseSampler: [],
}


def signature(function):
    if function is object.__init__:
        return "()"
    given = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in given if p.name not in ("self", "cls")]
    return str(inspect.Signature(bare))


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("rlstore.")]
    listed = [PARTS[base] for base in ours if base in PARTS]
    if listed:
        return list(dict.fromkeys(name for names in listed for name in names))
    if len(ours) > 1 and ours[1].__name__ in [*rlstore.__all__, "PrioritizedReplayBuffer"]:
        ours = ours[:1]
    foreign = {name for base in cls.__mro__ if base not in ours for name in vars(base)}
    names = {
        name
        for base in ours
        for name, value in vars(base).items()
        if not name.startswith("_") and hasattr(value, "__get__")  # not an attribute's default
    }
    return sorted(names - (foreign - {"forward", "values"}))


def described(name, value):
    if not inspect.isclass(value):
        return [name + signature(value)]
    if issubclass(value, Exception):
        return [f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"]
    lines = [name if value is rlstore.Ragged else name + signature(value.__init__)]
    for member in members(value):
        found = getattr(value, member)
        lines.append(f"  .{member}{signature(found) if inspect.isroutine(found) else ''}")
    return lines


def public():
    """The lines of each module. A second name for something refers to the first."""
    seen, sections = {}, {}
    for suffix in MODULES:
        module = importlib.import_module(f"rlstore{suffix}")
        lines = sections[module.__name__] = []
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.ismodule(value):
                assert f".{name}" in MODULES
            elif id(value) in seen:
                lines.append(f"{name} = {seen[id(value)]}")
            else:
                seen[id(value)] = f"{module.__name__}.{name}"
                lines += described(name, value)
    return sections


def test_the_reference_has_every_public_name_and_no_other():
    pytest.importorskip("stable_baselines3")
    page = (ROOT / "docs" / "api.md").read_text()
    blocks = re.findall(r"^## (rlstore\S*)\n.*?^```text\n(.*?)^```", page, re.S | re.M)
    unwrapped = {name: re.sub(r"\n {6}", " ", block).splitlines() for name, block in blocks}
    assert unwrapped == public()


if __name__ == "__main__":
    import textwrap

    for section, found in public().items():
        wrapped = (textwrap.fill(line, 100, subsequent_indent=" " * 6) for line in found)
        print(f"## {section}\n\n```text", *wrapped, "```\n", sep="\n")
