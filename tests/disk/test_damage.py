"""A damaged folder gets a quick error that names the file, and changes nothing."""

import copy
import json
import shutil
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlstore
from rlstore import cli, errors
from rlstore.disk import manifest
from tests.buffer.support import RAGGED, buffer, snapshot
from tests.disk.test_checkpoints import rich, used


def edit(path, change):
    """Change the manifest, and give it the right checksum, so that the later checks are reached."""
    body = json.loads((path / "manifest.json").read_text())
    del body["crc32"]
    change(body)
    (path / "manifest.json").write_text(json.dumps({**body, "crc32": manifest.checksum(body)}))


def refused(path, words, kind="tensor"):
    rb = used(kind)
    rb.add(rich(99))
    before = snapshot(rb), rb.state_dict()["content"]
    for call in (rlstore.load, rb.loads):
        with pytest.raises(errors.DiskError, match=words):
            call(path)
    assert (snapshot(rb), rb.state_dict()["content"]) == before
    assert cli.main(["info", "--verify", str(path)]) == 1


def flip(file):
    data = bytearray(file.read_bytes())
    data[-3] ^= 1
    file.write_bytes(data)


DAMAGE = {
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:-1]),
    "emptied": lambda file: file.write_bytes(b""),
    "altered": flip,
    "missing": lambda file: file.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_any_file(tmp_path, damage):
    used().save(tmp_path)
    for file in sorted(tmp_path.iterdir()):
        whole = file.read_bytes()
        DAMAGE[damage](file)
        refused(tmp_path, file.name)
        file.write_bytes(whole)
    assert len(rlstore.load(tmp_path)) == 11


def test_late_damage_leaves_any_storage_as_it_was(kind, tmp_path):
    used().save(tmp_path)
    name = json.loads((tmp_path / "manifest.json").read_text())["arrays"]["9.values"]["file"]
    flip(tmp_path / name)
    refused(tmp_path, name, kind)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda body: body.update(version=3), "version 3.*Upgrade"),
        (lambda body: body.update(format="other"), "isn't an rlstore manifest"),
        (lambda body: body["arrays"]["0"].update(file="../000001.npy"), "manifest.json.*own"),
        (lambda body: body["arrays"]["0"].update(shape=[10**15]), r"\d+\.npy.*manifest says"),
        (lambda body: body["arrays"]["0"].update(dtype="|O"), "manifest.json.*dtype"),
    ],
)
def test_a_manifest_that_lies(tmp_path, change, words):
    used().save(tmp_path)
    edit(tmp_path, change)
    refused(tmp_path, words)


def test_entries_larger_than_their_files_are_refused_before_allocating(tmp_path):
    used().save(tmp_path)
    edit(tmp_path, lambda body: body["content"]["storage"]["entries"][1].update(shape=[10**13]))
    with pytest.raises(errors.DiskError, match=r"manifest\.json"):
        rlstore.load(tmp_path)


def test_a_folder_that_is_not_ours(tmp_path):
    refused(tmp_path, "no manifest.json")
    refused(tmp_path / "absent", "absent")
    used().save(tmp_path / "saved")
    inside = tmp_path / "saved" / "000002.npy"
    inside.rename(tmp_path / "outside.npy")
    inside.symlink_to(tmp_path / "outside.npy")
    refused(tmp_path / "saved", "link")


def test_a_state_dict_that_is_not_ours():
    rb = used()
    state, before = rb.state_dict(), snapshot(rb)
    del state["arrays"]["1"]
    for bad in (state, {"_storage": {}}, None, {**state, "version": 2}):
        with pytest.raises(rlstore.Error):
            rb.load_state_dict(bad)
    assert snapshot(rb) == before


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    used("tensor", "prioritized slices", dedupe=["observation"]).save(root / "buffer")
    used("list", "passes").save(root / "list")
    used("memmap", "random", scratch_dir=root / "live").close()
    ws = rlstore.Workspace(ragged=RAGGED)
    ws[0] = used()[:2]
    ws.save(root / "workspace")
    return root


def places(value, path=()):
    if isinstance(value, (dict, list)):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


DELETE = object()
NONSENSE = [DELETE, None, True, -1, 0, 1, 3, 2**63, 10**30, 0.5, "", "x", "int8", "sparse", "dense"]
NONSENSE += ["live", "workspace", [], [[]], [None], [1, 2], ["a"], {}, {"a": 1}]


def fuzz(saved, name, examples):
    path = saved / "fuzzed"
    body = json.loads((saved / name / "manifest.json").read_text())
    spots = [place for place in places(body) if place[0] != "crc32"]
    content = [place for place in spots if place[0] == "content"]

    @settings(max_examples=examples)
    @given(st.sampled_from(spots) | st.sampled_from(content), st.sampled_from(NONSENSE))
    def check(place, value):
        def change(node):
            for key in place[:-1]:
                node = node[key]
            if value is DELETE:
                del node[place[-1]]
            else:
                node[place[-1]] = copy.deepcopy(value)

        shutil.rmtree(path, ignore_errors=True)
        shutil.copytree(saved / name, path)
        edit(path, change)
        assert cli.main(["info", str(path)]) in (0, 1)
        with suppress(rlstore.Error):
            loaded = rlstore.load(path)
            repr(loaded)
            loaded.to_tensordict() if isinstance(loaded, rlstore.Workspace) else loaded.sample(3)
        if name == "live":
            with (
                suppress(rlstore.Error),
                buffer("memmap", size=11, scratch_dir=path, resume=True) as rb,
            ):
                rb.sample(3)

    check()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("examples", [60, pytest.param(2500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["buffer", "list", "live", "workspace"])
def test_nonsense_in_a_manifest_raises_only_our_errors(saved, name, examples):
    fuzz(saved, name, examples)


@given(st.data())
def test_bytes_changed_in_a_manifest_never_change_its_meaning(saved, data):
    whole = (saved / "buffer" / "manifest.json").read_bytes()
    start = data.draw(st.integers(0, len(whole)))
    changed = (
        whole[:start]
        + data.draw(st.binary(max_size=4))
        + whole[start + data.draw(st.integers(0, 4)) :]
    )
    with suppress(errors.DiskError):
        assert manifest.decode(changed, "") == manifest.decode(whole, "")


def test_spans_that_point_outside_a_live_pool(saved, tmp_path):
    shutil.copytree(saved / "live", tmp_path, dirs_exist_ok=True)
    name = json.loads((tmp_path / "manifest.json").read_text())["arrays"]["3.spans"]["file"]
    np.load(tmp_path / name, mmap_mode="r+")[2] = 10**9
    with pytest.raises(errors.DiskError, match="points outside"):
        rlstore.LazyMemmapStorage(11, scratch_dir=tmp_path, resume=True)
