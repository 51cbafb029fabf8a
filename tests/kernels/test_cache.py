"""No state of the cache of compiled loops gives a wrong result or a crash."""

import errno
import itertools
import os
import resource
import runpy
import shutil
import signal
import tempfile
from pathlib import Path

import numba
import numpy as np
import pytest

from rlstore.kernels import jit
from tests.support import in_fork, python

LOOP = """
import runpy
from pathlib import Path

from rlstore.kernels.jit import compiled

FACTOR = runpy.run_path(str(Path(__file__).with_name("factor.py")))["FACTOR"]

@compiled
def scaled(values):
    return FACTOR * values[1]
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    (folder := tmp_path / "package").mkdir()
    (folder / "loop.py").write_text(LOOP)
    (folder / "factor.py").write_text("FACTOR = 2")
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    return folder


def call(package, dtype=np.float32, expected=6):
    """Check the loop as a new process would get it, and return whether it came from the cache."""
    jit._origin.cache_clear()
    loop = runpy.run_path(str(package / "loop.py"), run_name=__name__)["scaled"]
    assert loop(np.array([1, 3], dtype)) == expected
    return bool(loop.stats.cache_hits)


def entries(package):
    return sorted(path for path in (package.parent / "cache").rglob("*") if path.is_file())


def test_each_dtype_is_compiled_once(package):
    hits = [call(package, dtype) for dtype in [np.float32, np.float64] * 2]
    assert hits == [False, False, True, True]


AFTER_A_CACHED_LOOP = """
import os, runpy, sys
os.environ["NUMBA_CACHE_DIR"] = "cache"
import numpy as np
loop = runpy.run_path(os.path.abspath("package/loop.py"), run_name="__main__")["scaled"]
for dtype in (np.float32, np.int64):
    print(loop(np.array([1, 3], dtype)), "numba.np.arraymath" in sys.modules)
"""


def test_numbas_compiler_is_loaded_only_to_compile(package):
    loop = runpy.run_path(str(package / "loop.py"), run_name="__main__")["scaled"]
    loop(np.ones(2, np.float32))
    printed = python("-c", AFTER_A_CACHED_LOOP, cwd=package.parent)
    assert printed.splitlines() == ["6.0 False", "6 True"]


def test_two_writers_in_every_order(package, monkeypatch):
    """Each compiles before it can see a file of the other's, and then their files appear."""
    dtypes, written = (np.float32, np.float64), []

    def hold_back(source, target):
        written[-1].append((Path(target), Path(source).read_bytes()))
        os.unlink(source)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", hold_back)
        for dtype in dtypes:
            written.append([])
            call(package, dtype)
    assert all(written) and not entries(package)
    turns = [writer for writer, files in enumerate(written) for _ in files]
    for order in set(itertools.permutations(turns)):
        pending = [iter(files) for files in written]
        for writer in order:
            target, content = next(pending[writer])
            target.write_bytes(content)
        in_fork(lambda: [call(package, dtype) for dtype in dtypes])
        assert all(call(package, dtype) for dtype in dtypes)


def flipped(content):
    at = content.index(b"scaled")
    return content[:at] + b"S" + content[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [lambda content: b"", lambda content: content[:-9], lambda c: bytes(len(c)), flipped],
    ids=["emptied", "truncated", "zeroed", "altered"],
)
def test_a_damaged_entry_is_replaced(package, damage):
    call(package)
    (entry,) = entries(package)
    entry.write_bytes(damage(entry.read_bytes()))
    assert [call(package), call(package)] == [False, True]


def test_an_entry_under_another_name_isnt_run(package):
    call(package, np.float32), call(package, np.float64)
    shutil.copy(*entries(package))
    assert sorted([call(package, np.float32), call(package, np.float64)]) == [False, True]


def test_an_entry_that_cant_be_read_or_replaced(package):
    call(package)
    (entry,) = entries(package)
    entry.unlink()
    entry.mkdir()
    assert not call(package)
    assert not entries(package)


def test_a_change_to_another_file_of_the_package_is_seen(package):
    """Also with the same size and time, as in an image whose files all have one date."""
    call(package)
    before = (package / "factor.py").stat()
    (package / "factor.py").write_text("FACTOR = 5")
    os.utime(package / "factor.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [call(package, expected=15), call(package, expected=15)] == [False, True]
    assert len(entries(package)) == 1


def test_another_compilers_entry_isnt_run(package, monkeypatch):
    call(package)
    monkeypatch.setattr(numba, "__version__", "99.0")
    assert not call(package)


def test_a_full_disk(package):
    def with_little_room():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        call(package)

    in_fork(with_little_room)
    assert not entries(package)
    assert [call(package), call(package)] == [False, True]


def test_an_install_in_which_nothing_is_writable(package, monkeypatch):
    def read_only(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(os, "makedirs", read_only)
    monkeypatch.setattr(tempfile, "TemporaryFile", read_only)
    assert [call(package), call(package)] == [False, False]
