"""What each entry point loads, and the order of the layers."""

import ast
import gc
import json

import pytest
import torch

import rlstore
from rlstore import kernels
from tests.support import ROOT, python

HEAVY = ["torch", "tensordict", "numba", "gymnasium", "ray", "minari", "torchrl", "cpprb"]
FILLED = """
rb = rlstore.ReplayBuffer(storage=rlstore.{}(9), sampler=rlstore.{}())
rb.add({{"a": 1.0}}); rb.extend({{"a": [1.0, 2.0]}}); rb.sample(2)
"""

# Each line runs after those before it, and must load exactly what it lists.
LINES = [
    ("import rlstore; dir(rlstore); rlstore.Error; import rlstore.cli", []),
    ("rlstore.Ragged; rlstore.ragged.segment_sum; rlstore.returns.reward2go", ["torch"]),
    ("rlstore.tokens.pack([[1, 2]])", []),
    ("import torch; rlstore.Workspace().set('a', 0, torch.ones(2))", ["tensordict"]),
    (FILLED.format("ListStorage", "RandomSampler"), []),
    (FILLED.format("LazyMemmapStorage", "SamplerWithoutReplacement"), []),
    (FILLED.format("LazyTensorStorage", "RandomSampler"), []),
    ("rb.save('saved'); rlstore.load('saved').sample(2)", []),
    ("rlstore.GAE; rlstore.step_mdp; rlstore.losses.SACLoss; rlstore.Collector", []),
    ("rlstore.datasets.from_minari; rlstore.distributed.RayReplayBuffer", []),
    (FILLED.format("LazyTensorStorage", "PrioritizedSampler"), ["numba"]),
    ("rlstore.rollout('CartPole-v1', 2)", ["gymnasium"]),
]

# A module may import from its own line and from those below it.
LAYERS = [
    ["distributed", "datasets", "cli", "__main__", "loading", "sb3", "torchrl"],
    ["collect", "losses", "tokens"],
    ["buffer"],
    ["storage", "samplers", "workspace", "returns"],
    ["transfer"],
    ["columns"],
    ["slots"],
    ["memory", "disk"],
    ["schema"],
    ["ragged", "kernels"],
    ["system"],
    ["arguments", "atomic", "devices", "errors", "extras", "jobs", "threads", "__version__"],
    ["lazy"],
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
MODULES = sorted(set((ROOT / "rlstore").rglob("*.py")) - {ROOT / "rlstore" / "__init__.py"})


def test_nothing_is_loaded_before_it_is_used(tmp_path):
    lines, expected = zip(*LINES, strict=True)
    report = f"\nprint(json.dumps([name for name in {HEAVY} if name in sys.modules]))\n"
    printed = python("-c", "import json, sys\n" + report.join([*lines, ""]), cwd=tmp_path)
    loaded = [json.loads(line) for line in printed.splitlines()]
    new = [now[len(before) :] for before, now in zip([[], *loaded], loaded, strict=False)]
    assert list(zip(lines, new, strict=True)) == list(zip(lines, expected, strict=True))


PLAIN_BUFFER = """
import sys, torch, tensordict
before = set(sys.modules)
import rlstore
rb = rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(9))
rb.extend(tensordict.TensorDict(a=torch.zeros(2, 3), next={"b": torch.zeros(2)}, batch_size=2))
rb.add({"a": torch.zeros(3).numpy(), "next": {"b": 1.0}}); rb.sample(2)
print(*set(sys.modules) - before)
print(torch.load("ragged.pt").rows())
"""
# All that it may load, by package. Whatever else a buffer can do has to wait for its first use.
PLAIN_MODULES = {
    "": "arguments atomic devices errors jobs lazy threads",
    "buffer": "assembly children core forking guard inputs intake options output pacing prefetch "
    "replay",
    "columns": "column filling table",
    "disk": "streams",
    "kernels": "fused rows",
    "memory": "base",
    "ragged": "layout tracing",
    "samplers": "base generations random uniform",
    "schema": "arrays branches brought cast cells dense field foreign gate keys late leaves "
    "life_totals parts reading rules tensordicts text tree",
    "slots": "base ring",
    "storage": "base contents eviction presets repeats",
    "system": "limits pages",
    "transfer": "base host",
}


def test_a_plain_buffer_loads_no_other_feature(tmp_path):
    torch.save(rlstore.Ragged.from_list([torch.ones(1)]), tmp_path / "ragged.pt")
    loaded, rows = python("-c", PLAIN_BUFFER, cwd=tmp_path).splitlines()
    allowed = {
        ".".join(filter(None, ["rlstore", package, name]))
        for package, names in PLAIN_MODULES.items()
        for name in ["", *names.split()]
    }
    assert not set(loaded.split()) - allowed
    assert "tensor([1.])" in rows  # torch.load takes a Ragged, although its class wasn't loaded


def imported(path):
    """The dotted names that a file imports, anywhere in it."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", [name for name in DEPTH if name != "__version__"])
def test_imports_point_down(layer):
    files = [p for p in MODULES if p.relative_to(ROOT).with_suffix("").parts[1] == layer]
    assert files
    for path in files:
        for top, *rest in (name.split(".") for name in imported(path)):
            assert top not in ("torchrl", "cpprb"), path
            assert top != "rlstore" or DEPTH[rest[0]] >= DEPTH[layer], (path, rest)


def test_every_module_has_a_layer():
    assert {path.relative_to(ROOT).with_suffix("").parts[1] for path in MODULES} <= set(DEPTH)


@pytest.mark.parametrize("collecting", [True, False])
def test_loading_a_loop_leaves_the_garbage_collector_as_it_was(collecting):
    (gc.enable if collecting else gc.disable)()
    try:
        assert kernels.__getattr__("sumtree").FANOUT and gc.isenabled() == collecting
    finally:
        gc.enable()
