"""The memory limit of a container or a job, read from stand-ins for /proc and /sys/fs/cgroup."""

import math
import os
import warnings

import pytest
import torch

import rlstore
from rlstore import errors
from rlstore.system import limits
from tests.buffer.support import buffer, step

pytestmark = [pytest.mark.linux, pytest.mark.filterwarnings("error:.*memory limit")]
MB = 2**20
UNLIMITED = 9223372036854771712


class Machine:
    """This process is in the group /job/step, and the mount shows the groups from `root` down."""

    def __init__(self, folder, version, root="/"):
        self.version, self.proc, self.mount = version, folder / "proc", folder / "my groups"
        point = str(self.mount).replace(" ", r"\040")
        mounts = ["22 1 254:0 / / rw shared:1 - ext4 /dev/vda rw"]
        if version == 1:
            groups = "5:cpu,cpuacct:/\n4:memory:/job/step\n0::/"
            mounts.append(f"30 22 0:26 / {folder}/unified rw - cgroup2 cgroup2 rw")
            mounts.append(f"31 22 0:27 {root} {point} rw shared:9 - cgroup cgroup rw,memory")
        else:
            groups = "0::/job/step"
            mounts.append(f"30 22 0:26 {root} {point} rw - cgroup2 cgroup2 rw,nsdelegate")
        self.write(self.proc / "self", cgroup=groups, mountinfo="\n".join(mounts))
        self.swap(0)

    def write(self, folder, **files):
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_text(f"{content}\n")

    def swap(self, free):
        self.write(self.proc, meminfo=f"MemFree:  99 kB\nSwapFree:   {free // 1024} kB")

    def group(self, name, limit=None, used=0, cache=0, above=UNLIMITED, **more):
        if self.version == 1:
            stat = (
                f"inactive_file 0\ntotal_inactive_file {cache}\nhierarchical_memory_limit {above}"
            )
            files = {"limit_in_bytes": limit or UNLIMITED, "usage_in_bytes": used + cache}
        else:
            stat = f"anon {used}\nactive_file {cache}"
            files = {"max": limit or "max", "current": used + cache}
        files = {f"memory.{key}": value for key, value in {**files, "stat": stat, **more}.items()}
        self.write(self.mount / name, **files)
        limits._groups_at.cache_clear()


@pytest.fixture
def make(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PROC", tmp_path / "proc")
    return lambda *arguments: Machine(tmp_path, *arguments)


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def machine(request, make):
    return make(request.param)


def test_the_tightest_of_nested_groups_counts(machine):
    machine.group("job/step")
    assert limits.memory_limit() == limits.memory_left() == math.inf
    machine.group("job/step", limit=500 * MB, used=100 * MB, cache=390 * MB)
    assert (limits.memory_limit(), limits.memory_left()) == (500 * MB, 400 * MB)
    machine.group("job", limit=800 * MB, used=700 * MB)  # its other steps use the most
    assert (limits.memory_limit(), limits.memory_left()) == (500 * MB, 100 * MB)


@pytest.mark.parametrize("version", [1, 2])
def test_a_container_sees_only_its_own_group(make, version):
    make(version, "/job/step").group("", limit=500 * MB, used=MB)
    assert limits.memory_left() == 499 * MB


def test_version_1_tells_of_the_groups_that_a_container_cant_see(make):
    make(1, "/job/step").group("", above=300 * MB)
    assert limits.memory_limit() == 300 * MB


def test_swap_counts_as_far_as_the_group_may_use_it(machine):
    machine.swap(1000 * MB)
    machine.group("job", limit=500 * MB, used=500 * MB)
    assert limits.memory_left() == 1000 * MB
    swap = {"swap.max": 50 * MB, "swap.current": 20 * MB}
    together = {"memsw.limit_in_bytes": 550 * MB, "memsw.usage_in_bytes": 520 * MB}
    machine.group("job", 500 * MB, 500 * MB, **(together if machine.version == 1 else swap))
    assert limits.memory_left() == 30 * MB


def test_a_system_without_control_groups_has_no_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PROC", tmp_path)
    assert limits.memory_limit() == limits.memory_left() == math.inf


def test_the_real_files_are_understood():
    assert limits.memory_left() > 0 and limits.memory_limit() > 100 * MB


def picture(number):
    """A step of 1 MB, half of it under "next"."""
    one = step(number, pixels=torch.full((MB // 2,), number % 256, dtype=torch.uint8))
    one["next"]["pixels"] = one["pixels"] + 1
    return one


STORAGES = {
    "tensor": {},
    "list": {"kind": "list"},
    "shared": {"shared": True},
    "linked": {"draws": "slices"},
    "ragged": {"ragged": ["pixels"]},
    "ragged list": {"kind": "list", "ragged": ["pixels"]},
    "dedupe": {"dedupe": ["pixels"]},
}


@pytest.mark.parametrize("at_once", [1, 3])
@pytest.mark.parametrize("name", STORAGES)
def test_one_warning_and_then_a_refusal_before_the_limit(make, name, at_once):
    machine, rb = make(2), buffer(size=1000, **STORAGES[name])
    each = MB // 2 if name == "dedupe" else MB
    with warnings.catch_warnings(record=True, action="always") as caught:
        with pytest.raises(errors.CapacityError, match="limit .cgroup. of 67,108,864"):
            for count in range(0, 1000, at_once):
                machine.group("job", limit=64 * MB, used=24 * MB + count * each, cache=MB)
                items = [picture(n) for n in range(count, count + at_once)]
                rb.add(items[0]) if at_once == 1 else rb.extend(items)
        assert [(w.filename, "1,000 such items" in str(w.message)) for w in caught] == [
            (__file__, True)
        ]
    # A pool is copied when it grows, so it needs room twice.
    assert (16 if name == "ragged" else 30) * MB <= count * each <= 40 * MB
    assert len(rb) == count
    assert rb[:]["observation"].flatten().tolist() == list(range(count))
    machine.group("job", limit=4000 * MB, used=64 * MB)  # the error's advice
    assert rb.add(picture(count)) == count


def test_memory_that_is_already_held_can_be_written_at_the_limit(machine):
    machine.group("job", limit=64 * MB)
    full, emptied = buffer(size=8), buffer(size=50)
    for rb in (full, emptied):
        rb.extend([picture(n) for n in range(8)])
    machine.group("job", limit=64 * MB, used=64 * MB)
    emptied.empty()
    for n in range(8):
        assert full.add(picture(n)) == emptied.add(picture(n)) == n
    with pytest.raises(errors.CapacityError):
        emptied.extend([picture(n) for n in range(30)])


def test_a_sandbox_that_gives_no_usage(make):
    machine, rb = make(2), buffer(size=1000)
    machine.write(machine.mount / "job", **{"memory.max": 32 * MB})
    with pytest.warns(match="memory limit"), pytest.raises(errors.CapacityError):
        for n in range(32):
            rb.add(picture(n))
    assert len(rb) > 24


def test_a_load_that_would_pass_the_limit_changes_nothing(machine, tmp_path):
    large, small = buffer(size=20), buffer(size=20)
    large.extend([picture(n) for n in range(20)])
    large.save(tmp_path / "saved")
    small.add(picture(7))
    machine.group("job", limit=64 * MB, used=50 * MB)
    for load in (small.loads, rlstore.load):
        with pytest.raises(errors.CapacityError, match="LazyMemmapStorage"):
            load(tmp_path / "saved")
    assert small[:]["observation"].tolist() == [[7]]
    assert len(rlstore.load(tmp_path / "saved", scratch_dir=tmp_path / "live")) == 20


@pytest.mark.parametrize("named", [True, False])
def test_a_memmap_is_under_the_limit_only_on_a_tmpfs(machine, tmp_path, monkeypatch, named):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    machine.group("job", limit=64 * MB, used=50 * MB)
    on_disk, in_ram = (
        buffer("memmap", size=40, scratch_dir=tmp_path / name if named else None) for name in "ab"
    )
    on_disk.extend([picture(n) for n in range(40)])
    device = tmp_path.stat().st_dev
    with (machine.proc / "self/mountinfo").open("a") as mounts:
        print(f"9 1 {os.major(device)}:{os.minor(device)} / /t rw - tmpfs tmpfs rw", file=mounts)
    with pytest.raises(errors.CapacityError, match="on a disk"):
        in_ram.add(picture(0))
    assert (len(on_disk), len(in_ram)) == (40, 0)


@pytest.mark.parametrize(("ragged", "most"), [(None, 0), (["x"], 40)])
def test_small_adds_seldom_look(machine, monkeypatch, ragged, most):
    machine.group("job", limit=4000 * MB)
    looks = []
    monkeypatch.setattr("rlstore.memory.base.memory_left", lambda _: looks.append(1) or 4e9)
    rb = buffer(size=3000, ragged=ragged)
    for _ in range(4000):
        rb.add({"x": torch.ones(3)})
    assert len(looks) <= most
