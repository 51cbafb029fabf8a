"""The command line: `rlstore info PATH`. It doesn't import torch."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import closing

import numpy as np

from rlstore import __version__
from rlstore.disk import checkpoint
from rlstore.disk.folder import Folder, as_path, disk_errors
from rlstore.disk.manifest import LIVE, NAME, Manifest, malformed
from rlstore.disk.streams import Json
from rlstore.errors import DiskError, Error
from rlstore.schema.late import Late
from rlstore.schema.table import Line, as_text


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="rlstore", description="Look at saved rlstore data.")
    parser.add_argument("--version", action="version", version=f"rlstore {__version__}")
    info = parser.add_subparsers(dest="command", required=True).add_parser(
        "info", help="print what a checkpoint or a scratch_dir holds"
    )
    info.add_argument("path", help="the folder")
    info.add_argument("--verify", action="store_true", help="also check every file's checksum")
    arguments = parser.parse_args(argv)
    try:
        print(_describe(arguments.path))
        if arguments.verify:
            print(checkpoint.read(arguments.path, _verify))
    except Error as error:
        print(f"rlstore: {error}", file=sys.stderr)
        return 1
    return 0


def _describe(path: str) -> str:
    """This takes no lock, so that it can look at a folder which is in use."""
    target = as_path("PATH", path)
    with closing(Folder(target)) as folder, disk_errors("read", target):
        manifest = folder.read_manifest()
        while True:
            try:
                return _summary(folder, manifest)
            except DiskError:  # a writer may have replaced the files meanwhile
                if manifest == (manifest := folder.read_manifest()):
                    raise


def _summary(folder: Folder, manifest: Manifest) -> str:
    checkpoint.check_files(folder, manifest)
    with malformed(str(folder.path / NAME)):
        is_workspace = manifest.kind == "workspace"
        title, lines = _workspace(manifest) if is_workspace else _buffer(folder, manifest)
        total = sum(record.nbytes for record in manifest.arrays.values())
        return f"{as_text(title, lines)}\n{len(manifest.arrays)} arrays, {total:,} bytes"


def _verify(source: checkpoint.Checkpoint) -> str:
    if source.kind == LIVE:
        return "The sizes of the files are right. A scratch_dir has no checksums."
    for name in source.names():
        source.verify(name)
    return "Every checksum matches."


def _buffer(folder: Folder, manifest: Manifest) -> tuple[str, list[Line]]:
    what = "A scratch_dir" if manifest.kind == LIVE else "A buffer"
    if manifest.kind == LIVE and not manifest.content:
        return f"{what} that was never written to", []
    storage, sampler = manifest.content["storage"], manifest.content.get("sampler")
    with folder.open_array(manifest.arrays["ring"]) as file:
        first, stop = np.frombuffer(file.read(16), np.int64).tolist()
    count = max(stop - first, 0)
    if (record := manifest.arrays.get("numbers")) is not None:
        with folder.open_array(record) as file:
            numbers = np.fromfile(file, np.int64)
        count = int(np.count_nonzero((numbers > first) & (numbers <= stop)))
    title = f"{what} with {count:,} items: {storage['type']}({storage['max_size']})"
    if sampler:
        arguments = ", ".join(f"{name}={value!r}" for name, value in sampler["arguments"].items())
        title += f", {sampler['type']}({arguments})"
    entries = storage["entries"] or ()
    late = Late([tuple(key) for key in storage.get("late", ())])
    names = iter(late.columns(tuple(entry["key"]) for entry in entries for _ in entry["parts"]))
    lines = [
        _line(entry, entry["shape"], [next(names) for _ in entry["parts"]], manifest)
        for entry in entries
    ]
    return _printable(title), lines


def _workspace(manifest: Manifest) -> tuple[str, list[Line]]:
    variables, lines, steps = manifest.content["variables"], [], 0
    for i, variable in enumerate(variables):
        kind, shape = variable["kind"], list[int | None](manifest.arrays[f"{i}.values"].shape)
        shape = shape[2:] if kind == "dense" else shape[1:]
        sparse_dim = manifest.arrays[f"{i}.shapes"].shape[1] if kind == "sparse" else 0
        for dim in variable["dims"] or range(min(sparse_dim, 64)):
            shape.insert(dim, None)
        steps = max(steps, manifest.arrays[f"{i}.marks"].shape[0])
        lines.append(_line(variable, shape, [str(i)], manifest))
    batch = variables[0]["batch"] if variables else 0
    return _printable(f"A workspace of {steps:,} steps, with batch size {batch}"), lines


def _line(entry: Json, shape: list[int | None], prefixes: list[str], manifest: Manifest) -> Line:
    arrays = [array for name, array in manifest.arrays.items() if name.split(".")[0] in prefixes]
    size = str(tuple(shape)).replace("None", "*") + (" sparse" if entry["kind"] == "sparse" else "")
    dtype = {"text": "str", "object": "object"}.get(entry["kind"]) or _printable(entry["dtype"])
    return Line(tuple(entry["key"]), dtype, size, sum(array.nbytes for array in arrays))


def _printable(text: str) -> str:
    """A folder may come from anyone, and mustn't send control codes to the terminal."""
    return text if text.isprintable() else ascii(text)
