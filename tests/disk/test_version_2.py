"""Every release opens what is in version_2.zip, which is never rewritten.

It was made by `python -m tests.disk.test_version_2`, with the oldest dependencies: their later
releases open their pickles, but not the other way round.
"""

import json
import pickle
import re
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

import rlstore
from rlstore import cli, kernels
from rlstore.distributed import RayReplayBuffer
from rlstore.storage import journal
from tests.buffer.support import RAGGED, buffer
from tests.disk import features, objects
from tests.disk.features import FEATURES, LIVE, SIZE, WRITTEN, Counting
from tests.disk.objects import GENERATION, assert_close, plain
from tests.disk.test_version_1 import item
from tests.distributed import stand_ins
from tests.support import ROOT

ARCHIVE = Path(__file__).with_name("version_2.zip")
OBJECTS = objects.OBJECTS | features.OBJECTS
GROUPS = FEATURES["groups"]
# Its late key never comes.
KILLED = features.Feature(features.scored, features.NEWEST, {"ragged": ["tokens"], "late": ["x"]})


def resumed(name, folder):
    torch.manual_seed(0)
    return FEATURES[name].new(scratch_dir=folder, resume=True)


def sharded(monkeypatch):
    stand_ins.install(monkeypatch)
    return RayReplayBuffer(GROUPS.new, 2)


def make_killed(folder):
    """Copies of a live folder, as a kill would leave it within an update and within a removal."""
    live, record = folder / "copy", journal.record

    def recorded_only(*arguments):
        record(*arguments)
        shutil.copytree(live, folder / "killed updating")

    def marked_only(numbers, *others):
        state, flag, slots = others[-3:]
        numbers[slots] *= -1
        shutil.copytree(live, folder / "killed marking")
        state[flag] = 1
        shutil.copytree(live, folder / "killed removing")

    with KILLED.new(scratch_dir=live) as rb, pytest.MonkeyPatch.context() as monkeypatch:
        KILLED.fill(rb, KILLED.item)
        monkeypatch.setattr(journal, "record", recorded_only)
        rb.update(rb.slots()[:2], {"tokens": [torch.arange(3), torch.arange(1)]})
        monkeypatch.setattr(kernels.roster, "leave", marked_only)
        rb.remove(rb.slots()[3:5])
    shutil.rmtree(live)


def make(folder):
    make_killed(folder)
    futures = {}
    for name, feature in FEATURES.items():
        torch.manual_seed(0)
        rb = feature.new()
        feature.fill(rb, feature.item)
        rb.sample()
        rb.save(folder / name)
        torch.save(rb.state_dict(), folder / f"{name}.pt")
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(rb))
        futures[f"{name} generations"] = rb.get(["id"])[GENERATION].tolist()
        futures[name] = feature.future(rb)
    for name in LIVE:
        feature, live = FEATURES[name], folder / f"{name} live"
        with resumed(name, live) as rb:
            feature.fill(rb, feature.item)
            rb.sample()
        with resumed(name, shutil.copytree(live, folder / "copy")) as rb:
            futures[live.name] = feature.future(rb)
        shutil.rmtree(folder / "copy")
    with pytest.MonkeyPatch.context() as monkeypatch, sharded(monkeypatch) as rb:
        GROUPS.fill(rb, GROUPS.item)
        rb.sample()
        rb.save(folder / "shards")
        futures["shards"] = GROUPS.future(rb)
    (folder / "futures.json").write_text(json.dumps(futures))
    ws = rlstore.Workspace()
    for t in range(2):
        ws[t] = [features.message(n) | {"tool": "add"} for n in (2 * t, 2 * t + 1)]
    ws.save(folder / "workspace")
    (folder / "workspace.pickle").write_bytes(pickle.dumps(ws))
    (folder / "others").mkdir()
    objects.write(folder / "others", OBJECTS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    shutil.unpack_archive(ARCHIVE, unpacked := tmp_path_factory.mktemp("version_2"))
    return unpacked


def assert_holds(rb, feature):
    stored = rb.get(["id"])
    assert stored["id"].tolist() == feature.ids
    for slot, n in zip(stored["index"].tolist(), feature.ids, strict=True):
        written = feature.item(n)
        assert_close(plain(rb.get(list(written.keys()), slot)), plain(written))
        for key in feature.storage.get("late", ()):
            assert (slot in rb.slots(has=[key])) == (key in written)


def recorded(folder, name):
    return json.loads((folder / "futures.json").read_text())[name]


def assert_goes_on(rb, feature, folder, name):
    assert_close(feature.future(rb), recorded(folder, name))


@pytest.mark.parametrize("name", FEATURES)
def test_a_checkpoint_a_state_dict_and_a_pickle(folder, name, capsys):
    feature = FEATURES[name]
    loaded, given_state = feature.new(), feature.new()
    loaded.loads(folder / name)
    given_state.load_state_dict(torch.load(folder / f"{name}.pt", weights_only=True))
    for rb in loaded, given_state, pickle.loads((folder / f"{name}.pickle").read_bytes()):
        assert_holds(rb, feature)
        assert rb.get(["id"])[GENERATION].tolist() == recorded(folder, f"{name} generations")
        assert_goes_on(rb, feature, folder, name)

    code = {"own": {"sampler": Counting()}, "hindsight": {"hindsight": features.HINDSIGHT}}
    rb = rlstore.load(folder / name, **code.get(name, {}))
    assert_holds(rb, feature)
    if not name.startswith("torchrl"):  # whose checkpoints this opens as buffers of the root
        assert_goes_on(rb, feature, folder, name)
    assert cli.main(["info", "--verify", str(folder / name)]) == 0
    assert f"with {len(feature.ids)} items" in capsys.readouterr().out
    assert version(folder / name) == 2


@pytest.mark.posix
@pytest.mark.parametrize("name", LIVE)
def test_a_live_folder(folder, name):
    feature, live = FEATURES[name], folder / f"{name} live"
    with resumed(name, live) as rb:
        assert_holds(rb, feature)
        assert_goes_on(rb, feature, folder, live.name)
    assert version(live) == 2


@pytest.mark.posix
@pytest.mark.parametrize(
    ("when", "gone"), [("updating", ()), ("marking", ()), ("removing", (7, 8))]
)
def test_a_live_folder_whose_writer_was_killed(folder, when, gone):
    def updated(n):
        return KILLED.item(n) | {4: {"tokens": [0, 1, 2]}, 5: {"tokens": [0]}}.get(n, {})

    with KILLED.new(scratch_dir=folder / f"killed {when}", resume=True) as rb:
        ids = [n for n in KILLED.ids if n not in gone]
        assert_holds(rb, KILLED._replace(item=updated, ids=ids))


def test_shards(folder, monkeypatch):
    pytest.importorskip("ray")
    with sharded(monkeypatch) as rb:
        rb.loads(folder / "shards")
        assert sorted(rb.get(["id"])["id"].tolist()) == list(range(WRITTEN))
        assert_goes_on(rb, GROUPS, folder, "shards")


def test_a_workspace(folder):
    pickled = pickle.loads((folder / "workspace.pickle").read_bytes())
    for ws in rlstore.load(folder / "workspace"), pickled:
        for key in "chat", "raw":
            assert ws.to_tensordict()[key] == [
                [features.message(n)[key] for n in (2 * t, 2 * t + 1)] for t in range(2)
            ]
    assert version(folder / "workspace") == 2


@pytest.mark.parametrize("name", OBJECTS)
def test_an_object_goes_on_as_it_did(folder, name):
    if name.startswith("sb3"):
        pytest.importorskip("stable_baselines3")
    objects.assert_goes_on(folder / "others", name, *OBJECTS[name])


def test_the_docs_name_every_array_and_field(folder):
    names = set()
    for path in folder.glob("*/manifest.json"):
        manifest = json.loads(path.read_text())
        content, storage = manifest["content"], manifest["content"].get("storage", {})
        entries = storage.get("entries", []) + content.get("variables", [])
        names |= {*manifest, *content, *storage, *(name for entry in entries for name in entry)}
        names |= {entry["kind"] for entry in entries}
        names |= {re.sub(r"^(late\d+-)?\d+\.?", "", name) for name in manifest["arrays"]}
    page = (ROOT / "docs" / "format.md").read_text()
    assert {name for name in names - {""} if not re.search(rf"[`.]{name}[`.\[]", page)} == set()


def version(path):
    return json.loads((path / "manifest.json").read_text())["version"]


def test_a_folder_has_version_2_only_once_it_needs_it(tmp_path):
    live, saved = tmp_path / "live", tmp_path / "saved"
    rb = buffer("memmap", "prioritized", SIZE, scratch_dir=live, ragged=RAGGED)
    index, generation = rb.extend([item(n) for n in range(12)], return_generation=True)
    rb.update(index[-1], {"id": 3}, generation[-1])
    rb.remove(index[:4], generation[:4])  # which weren't kept
    rb.save(saved)
    assert (version(live), version(saved), rb.state_dict()["version"]) == (1, 1, 1)
    rb.remove(index[-2], generation[-2])
    rb.save(saved)
    assert (version(live), version(saved), rb.state_dict()["version"]) == (2, 2, 2)
    assert rb.update(index[-1], {"id": 4}, generation[-1])
    for other in (buffer(max_uses=1), buffer(eviction="wait"), buffer("list", Counting())):
        other.save(saved)
        assert version(saved) == 2


@pytest.mark.parametrize("numbers", [[1, 1, 0], [[1, 2, 3]], [1] * 99])
def test_impossible_numbers_are_refused(numbers):
    rb = buffer()
    rb.remove(rb.extend(torch.arange(4))[1:2])
    state = rb.state_dict()
    state["arrays"] |= {"numbers": (array := torch.tensor(numbers)), "uses": 0 * array}
    with pytest.raises(rlstore.errors.DiskError, match="damaged"):
        rb.load_state_dict(state)
    assert rb[:].tolist() == [0, 2, 3]


if __name__ == "__main__":
    assert not ARCHIVE.exists()
    with tempfile.TemporaryDirectory() as scratch:
        make(Path(scratch))
        shutil.make_archive(str(ARCHIVE.with_suffix("")), "zip", scratch)
