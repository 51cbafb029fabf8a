"""A checkpoint of all the shards.

Its folder has "shards.json", which names a folder with an ordinary checkpoint for each shard. A
save fills a new such folder, replaces "shards.json" in one step, and then removes the old one.
"""

import json
import os
import re
import secrets
import shutil
from contextlib import closing, suppress
from pathlib import Path

from rlstore.atomic import always
from rlstore.disk.checkpoint import flush_folder, make_parents
from rlstore.disk.folder import SHARDS, Folder, as_path, disk_errors
from rlstore.disk.manifest import Json, checksum, damaged, malformed
from rlstore.distributed.front import Front
from rlstore.distributed.messages import agree
from rlstore.distributed.recipes import MAY_DIFFER
from rlstore.errors import ArgumentError, DiskError
from rlstore.samplers.random import Random
from rlstore.system.files import flush

NAME, FORMAT, VERSION = SHARDS, "rlstore shards", 1
_OURS = re.compile(r"shards-[0-9a-f]{16}")


def save(front: Front, path: object) -> None:
    target, fleet = as_path("path", path), front.fleet

    def write() -> None:
        parts = target / f"shards-{secrets.token_hex(8)}"
        parts.mkdir()
        beta = front.prioritized and front.prioritized.beta
        calls = {i: (str(parts / str(i)), beta) for i in range(len(fleet))}
        fleet.receive(fleet.send("save", calls), patient=True)
        _publish(front, parts)

    with disk_errors("save to", target):
        make_parents(target)
        with closing(Folder(target)) as folder:
            if any(not _OURS.fullmatch(name) for name in folder.names()):
                _read(target, " Nothing was replaced: save to a new or empty folder.")
            folder.holding(lambda: always(write, lambda: _tidy(target)), exclusive=True)


def _publish(front: Front, parts: Path) -> None:
    content = {"format": FORMAT, "version": VERSION, "folder": parts.name}
    content |= {"shards": len(front.fleet), "turn": front.turn, "random": front.random.state()}
    with open(parts / NAME, "w") as file:
        json.dump({**content, "crc32": checksum(content)}, file)
        file.flush()
        flush(file.fileno())
    flush_folder(parts.parent)
    os.replace(parts / NAME, parts.parent / NAME)
    flush_folder(parts.parent)


def _tidy(target: Path) -> None:
    """Leave only the folder that "shards.json" names, whether or not that was replaced."""
    with suppress(DiskError):
        kept = _read(target)["folder"] if (target / NAME).exists() else None
        for name in os.listdir(target):
            if _OURS.fullmatch(name) and name != kept:
                shutil.rmtree(target / name, ignore_errors=True)


def _read(target: Path, advice: str = "") -> Json:
    content = None
    with (
        disk_errors("read", target / NAME),
        suppress(FileNotFoundError, ValueError, RecursionError),
    ):
        content = json.loads((target / NAME).read_bytes())
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise DiskError(f"{target} isn't the checkpoint of a RayReplayBuffer.{advice}")
    with malformed(str(target / NAME)):
        if content["version"] > VERSION:
            raise DiskError(
                f"{target} has format version {content['version']}, but this rlstore reads up to "
                f"{VERSION}. Upgrade rlstore."
            )
        if content.pop("crc32") != checksum(content):
            raise damaged(str(target / NAME), "its checksum doesn't match")
        if not _OURS.fullmatch(content["folder"]) or type(content["shards"]) is not int:
            raise damaged(str(target / NAME), "it names no folder of shards")
    return content


def load(front: Front, path: object) -> None:
    """Every shard checks its part, to the last byte, before any of them replaces its items."""
    target = as_path("path", path)
    with closing(Folder(target)) as folder:
        folder.holding(lambda: _load(front, target), exclusive=False)


def _load(front: Front, target: Path) -> None:
    content, random, fleet = _read(target), Random(front.random.seed, None), front.fleet
    if content["shards"] != len(fleet):
        raise ArgumentError(
            f"The saved buffer has {content['shards']} shards, but this one has {len(fleet)}. "
            "Nothing was changed.\nGive it the same num_shards."
        )
    with malformed(str(target / NAME)):
        random.restore(content["random"])
        turn = int(content["turn"]) % len(fleet)
    calls = {i: (str(target / content["folder"] / str(i)),) for i in range(len(fleet))}
    saved = [each for _, each in fleet.receive(fleet.send("verify", calls), True).values()]
    front.schema()
    for each in saved:
        _check_fits(front, each["storage"])
    fleet.receive(fleet.send("load", calls), patient=True)
    front.random, front.turn = random, turn
    if front.prioritized:
        front.prioritized.beta = saved[0]["sampler"]["arguments"]["beta"]


def _check_fits(front: Front, saved: Json) -> None:
    """Each process that has the buffer relies on its arguments and entries staying the same."""
    for name, ours in {"late": None, "compress": None, **front.described["storage"]}.items():
        if name not in MAY_DIFFER and json.dumps(saved.get(name)) != json.dumps(ours):
            raise ArgumentError(
                f"The saved storage has {name}={saved.get(name)}, but this one has {ours}. Nothing "
                "was changed.\nUse the make_buffer that it was written with."
            )
    ours = front.entries and json.loads(front.entries)
    if saved["entries"] and ours and not agree(saved["entries"], ours, front.rules.late):
        raise ArgumentError(
            "The saved items have other keys, shapes or dtypes than the first write to this buffer "
            "fixed. Nothing was changed.\nLoad them into a new buffer."
        )
